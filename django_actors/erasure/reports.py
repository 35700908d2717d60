"""Removing from stored reports what they repeat of work that has been erased."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from django_actors.codec import dumps
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import lock_all
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Message
from django_actors.records import MessageStatus, Origin
from django_actors.reports import emptied, emptied_outcome

#: Leaves out the messages that an earlier erasure has marked, and that have yet to run.
LEFT_TO_ERASE = Q(erased_arguments=None) | Q(finished_at__isnull=False)

#: Each may hold megabytes.
_AT_ONCE = 20
_COLUMNS = (
    "pk",
    "status",
    "finished_at",
    "arguments",
    "erased_arguments",
    "carried",
    "error",
    "rejection",
)


def reports_on(db: Database, subjects: Sequence[UUID] | QuerySet[Any, Any]) -> QuerySet[Message]:
    """Return the reports on the deliveries or messages that have these ids."""
    return Message.objects.on(db).filter(sent_by__in=subjects, origin=Origin.REPORT)


def empty_reports_on(retrier: Retrier, subjects: Sequence[UUID]) -> None:
    """Empty the reports on deliveries or messages, which are locked so that none can be added."""
    ids = list(reports_on(retrier.db, subjects).values_list("pk", flat=True))
    lock_all(retrier.db.retrier(0), Message, ids)
    empty_reports(retrier, ids)


def empty_reports(retrier: Retrier, ids: Sequence[int]) -> int:
    """Empty locked reports, and return how many changed. Their actors need not be held."""
    mailboxes, count = MessageStore(retrier.db), 0
    for start in range(0, len(ids), _AT_ONCE):
        rows = Message.objects.on(retrier.db).filter(pk__in=ids[start : start + _AT_ONCE])
        for row in rows.filter(LEFT_TO_ERASE).values(*_COLUMNS):
            (name, report), *bound = row["arguments"].items()
            finished, unbound = row["finished_at"] is not None, {name: emptied(report)}
            can_be_retried = row["status"] == MessageStatus.DEAD and not (
                bound or row["carried"] or row["erased_arguments"]
            )
            left = {
                "arguments": unbound if finished else {**unbound, **dict(bound)},
                "erased_arguments": None if can_be_retried else unbound,
                # The report's own outcome may repeat what it was told.
                **emptied_outcome(row),
            }
            texts = {column: value and dumps(value) for column, value in left.items()}
            mailboxes.erase(row["pk"], texts, finished=finished)
            count += 1
    return count
