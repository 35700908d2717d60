"""Choosing dead work to put back."""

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

BATCH = 200

Work = Message | Delivery


def with_id(db: Database, id_: UUID) -> Work | None:
    return (
        Message.objects.on(db).filter(request_id=id_).first()
        or Delivery.objects.on(db).filter(delivery_id=id_).first()
    )


def dead(
    db: Database, filters: Mapping[type[Work], Mapping[str, str]], since: timedelta | None = None
) -> Iterator[Work]:
    """In the order sent. It leaves out calls, whose callers were told that they failed."""
    # Up to now, so that what dies again meanwhile is not retried again.
    now = clock.now(db)
    kinds: dict[type[Work], QuerySet[Any]] = {
        Message: Message.objects.on(db)
        .filter(is_call=False, erased_arguments=None)
        .defer("arguments"),
        Delivery: Delivery.objects.on(db).defer("payload"),
    }
    for model, columns in filters.items():
        rows = kinds[model].filter(**columns, status=MessageStatus.DEAD, finished_at__lte=now)
        if since is not None:
            rows = rows.filter(finished_at__gte=now - since)
        ids = list(rows.order_by("pk").values_list("pk", flat=True))
        for start in range(0, len(ids), BATCH):
            yield from rows.filter(pk__in=ids[start : start + BATCH]).order_by("pk")


def groups(db: Database, rows: Iterable[Work]) -> Iterator[Sequence[Work]]:
    """What goes back together: one row, or the dead rows of one digest."""
    digests = set()
    for row in rows:
        if isinstance(row, Message) or row.digest_id is None:
            yield [row]
        elif row.digest_id not in digests:
            digests.add(row.digest_id)
            yield retried_with(db, row) or [row]


def put_back(db: Database, row: Work) -> bool:
    if isinstance(row, Message):
        return retry_message(db, row)
    return bool(retry_delivery(db, row.delivery_id))
