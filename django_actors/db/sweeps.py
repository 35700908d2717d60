"""Going through many rows, a few at a time."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from django.db.models import QuerySet

from django_actors.db.database import Database
from django_actors.db.retry import Busy, Retrier

#: Of the rows that share a transaction, which on SQLite everyone else waits for.
CHUNK = 100
_LOCKED_AT_ONCE = 500
#: However late the work is running, it waits this long for an ack or a prune.
_BRIEF_LOCK = 0.25


def chunks(db: Database, rows: QuerySet[Any], *index: str) -> Iterator[list[int]]:
    """Ids, newest first, so rows that come meanwhile are left out.

    `index` names a column that is NULL in all of them, and precedes the id in their index.
    """
    ids = rest = rows.order_by(*(f"-{name}" for name in (*index, "pk"))).values_list(
        "pk", flat=True
    )
    while chunk := db.retrying(partial(_first, rest)):
        yield chunk
        if len(chunk) < CHUNK:
            return
        rest = ids.filter(pk__lt=chunk[-1])
        db.yield_write_lock()


def _first(ids: QuerySet[Any, int]) -> list[int]:
    return list(ids[:CHUNK])


def sweep(db: Database, rows: QuerySet[Any], change: Callable[[Retrier, list[int]], int]) -> int:
    """Lock and `change` each chunk in a transaction of its own, and add up what that gives."""
    return sweep_chunks(db, rows.model, chunks(db, rows), change)


def sweep_chunks(
    db: Database,
    model: Any,
    found: Iterable[list[int]],
    change: Callable[[Retrier, list[int]], int],
) -> int:
    """Like `sweep`, for chunks of ids that no single queryset gives."""

    def once(retrier: Retrier, ids: list[int]) -> int:
        # A batch of turns may hold some of the rows and wait for the others, so give up soon.
        lock_all(db.retrier(0), model, ids)
        return change(retrier, ids)

    total = 0
    for ids in found:
        retrier = db.retrier()
        total += retrier.commit(partial(retrier.keeping_result(once), retrier, ids))
    return total


def locked_chunks(retrier: Retrier, rows: QuerySet[Any]) -> Iterator[list[int]]:
    """For one transaction: ids, until none is left or only a trickle.

    Using a chunk must take it out of `rows`. They are read in one go, since each further read
    would step over all that has been deleted.
    """
    while ids := array("q", rows.values_list("pk", flat=True).iterator()):
        for start in range(0, len(ids), _LOCKED_AT_ONCE):
            chunk = sorted(ids[start : start + _LOCKED_AT_ONCE])
            lock_all(retrier, rows.model, chunk)
            yield chunk
        if len(ids) < _LOCKED_AT_ONCE:
            return


def lock_all(retrier: Retrier, model: Any, ids: Sequence[int]) -> None:
    """Those that exist. It polls, since a wait for a row has no time-out and could deadlock."""
    db, patience = retrier.db, retrier.with_at_least(_BRIEF_LOCK)
    while True:
        locked = db.lock(model._meta.db_table, ids, "id", ("1 = 1", ()), wait=False)
        missed = model.objects.on(db).filter(pk__in=set(ids) - {id_ for (id_,) in locked})
        if not (ids := list(missed.values_list("pk", flat=True))):
            return
        if not patience.pause(db.longest_pause):
            raise Busy(f"A {model._meta.model_name} stayed locked by other work.")
