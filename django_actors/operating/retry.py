"""Select dead messages and deliveries for `actors_retry`, and retry them.

Work is *dead* when it has failed and will not be attempted again by itself. The retry itself
belongs to the `lifecycle` module of each engine.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.deliveries.lifecycle import retried_with, retry_delivery
from django_actors.mailbox.lifecycle import retry_message
from django_actors.models import Delivery, Message
from django_actors.records import MessageStatus
from django_actors.timing import clock

#: How many dead rows are loaded at a time.
BATCH = 200

Work = Message | Delivery


def find_by_public_id(db: Database, id_: UUID) -> Work | None:
    """Return the message with this request id, or else the delivery with this delivery id."""
    return (
        Message.objects.on(db).filter(request_id=id_).first()
        or Delivery.objects.on(db).filter(delivery_id=id_).first()
    )


def find_dead(
    db: Database, filters: Mapping[type[Work], Mapping[str, str]], since: timedelta | None = None
) -> Iterator[Work]:
    """Yield the dead rows that match the filters, in the order in which they were sent.

    `filters` has the models to search, each with the values that its columns must have. `since`
    keeps only the work that died at most that long ago.

    Calls are left out, because their callers were told that they failed. So are messages whose
    arguments have been erased.
    """
    # Work that dies after this moment is left out, so a row that fails again is not retried twice.
    now = clock.now(db)
    retriable: dict[type[Work], QuerySet[Any]] = {
        Message: Message.objects.on(db)
        .filter(is_call=False, erased_arguments=None)
        .defer("arguments"),
        Delivery: Delivery.objects.on(db).defer("payload", "progress"),
    }
    for model, columns in filters.items():
        rows = retriable[model].filter(**columns, status=MessageStatus.DEAD, finished_at__lte=now)
        if since is not None:
            rows = rows.filter(finished_at__gte=now - since)
        ids = list(rows.order_by("pk").values_list("pk", flat=True))
        for start in range(0, len(ids), BATCH):
            yield from rows.filter(pk__in=ids[start : start + BATCH]).order_by("pk")


def retried_together(db: Database, rows: Iterable[Work]) -> Iterator[Sequence[Work]]:
    """Yield the groups that one retry covers: a single row, or all dead rows of one digest."""
    digests = set()
    for row in rows:
        if isinstance(row, Message) or row.digest_id is None:
            yield [row]
        elif row.digest_id not in digests:
            digests.add(row.digest_id)
            yield retried_with(db, row) or [row]


def retry_row(db: Database, row: Work) -> bool:
    """Retry a dead row, with the rest of its digest. Return False if nothing was retried."""
    if isinstance(row, Message):
        return retry_message(db, row)
    return bool(retry_delivery(db, row.delivery_id))
