"""Read and lock many rows of a table, a few at a time.

Erasure, pruning, expiry, state migration and re-encryption all run beside live traffic. Each of
them must keep its statements and transactions short, above all on SQLite, where one write
transaction blocks every other. The functions here work on any model:

- `walk` reads rows page by page, without locks. `queryset_pages`, `id_chunks` and
  `rows_containing` are built on it.
- `lock_free` skips rows that another transaction has locked, and `lock_all` waits for them.
- `sweep` locks and changes each chunk of ids in a transaction of its own. `locked_chunks` is for a
  caller that needs all chunks in one transaction.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet

from django_actors.db.database import Database
from django_actors.db.inspection import inspector
from django_actors.db.retry import Busy, Retrier
from django_actors.db.statements import Rows, id_list

T = TypeVar("T")
#: Changes the locked rows that have the given ids, and returns how many rows it changed.
ChangeRows = Callable[[Database, Sequence[int]], int]

#: How many rows `sweep` changes in one transaction.
CHUNK = 100
#: How many rows `locked_chunks` locks and yields at once.
_LOCKED_AT_ONCE = 500
#: The least time, in seconds, that `lock_all` waits. That outlasts an ack or a batch of pruning.
_SHORTEST_LOCK_WAIT = 0.25
#: How many rows one statement of `rows_containing` searches.
_SEARCHED_AT_ONCE = 500
#: A batch of `rows_containing` is complete when it reaches either of these sizes.
_BATCH_ROWS, _BATCH_BYTES = 100, 1024 * 1024


# Reading


def walk(
    db: Database, read_page: Callable[[T | None], Sequence[T]], page_size: int
) -> Iterator[Sequence[T]]:
    """Yield pages of rows, until a page has fewer than `page_size` rows.

    `read_page` is called with the last row of the previous page, or with None at first, and returns
    the rows that follow. A read that meets a locked database or a lost connection is repeated.
    """
    last_row = None
    while page := db.retrying(partial(read_page, last_row)):
        yield page
        if len(page) < page_size:
            return
        last_row = page[-1]
        db.yield_write_lock()


def queryset_pages(
    db: Database,
    rows: QuerySet[Any],
    order_by: Sequence[str],
    page_size: int,
    *,
    null_column: str | None = None,
) -> Iterator[Sequence[Any]]:
    """Yield a queryset in pages of named tuples, which hold the `order_by` columns.

    The `order_by` columns must be unique together, and should follow the order of an index. If
    `rows` has an IS NULL filter on an earlier column of that index, name it in `null_column`.
    """
    columns = [name.removeprefix("-") for name in order_by]
    ordering = list(order_by)
    # PostgreSQL uses the index's order only if ORDER BY names the NULL column. MariaDB is the
    # opposite: it would then sort the rows.
    if null_column and not inspector(db).treats_is_null_as_equality:
        ordering.insert(0, f"-{null_column}" if order_by[0].startswith("-") else null_column)
    ordered = rows.order_by(*ordering).values_list(*columns, named=True)

    def read_page(last_row: Any) -> list[Any]:
        rest = ordered if last_row is None else ordered.filter(_sorts_after(order_by, last_row))
        return list(rest[:page_size])

    return walk(db, read_page, page_size)


def _sorts_after(order_by: Sequence[str], values: Sequence[Any]) -> Q:
    """Return the filter for the rows that come after a row with `values`, in this order.

    For two columns the filter is `a >= x AND (a > x OR b > y)`. The comparison in front lets the
    database start reading the index at `x`.
    """
    column, value = order_by[0].removeprefix("-"), values[0]
    lookup = "lt" if order_by[0].startswith("-") else "gt"
    later = Q((f"{column}__{lookup}", value))
    if len(order_by) == 1:
        return later
    equal_or_later = Q((f"{column}__{lookup}e", value))
    return equal_or_later & (later | _sorts_after(order_by[1:], values[1:]))


def id_chunks(
    db: Database, rows: QuerySet[Any], *, null_column: str | None = None
) -> Iterator[list[int]]:
    """Yield a queryset's ids in lists of `CHUNK`. `queryset_pages` explains `null_column`.

    The newest row comes first, so rows that are inserted meanwhile cannot prolong the walk.
    """
    for page in queryset_pages(db, rows, ["-pk"], CHUNK, null_column=null_column):
        yield [row.pk for row in page]


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Split `items` into lists of `size`, as `itertools.batched` does from Python 3.12."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def read_all(db: Database, rows: QuerySet[Any, Any]) -> list[Any]:
    """Evaluate a queryset, and try again if the database is locked or the connection is lost."""
    return db.retrying(lambda: list(rows.all()))


def read_raw(db: Database, model: type[Model], ids: Sequence[int], columns: Sequence[str]) -> Rows:
    """Return each row's id and `columns` as the driver returns them, so JSON stays text."""
    sql = (
        f"SELECT id, {', '.join(columns)} FROM {model._meta.db_table} WHERE id IN ({id_list(ids)})"
    )
    return db.retrying(partial(db.rows, sql))


def rows_containing(
    db: Database, model: type[Model], columns: Sequence[str], text: str
) -> Iterator[Rows]:
    """Search a whole table for `text` in any of `columns`, and yield batches of `read_raw` rows.

    The search locks nothing, and ends at the row that was the newest when it began. It may also
    yield rows that only hold a similar text.
    """
    table = model._meta.db_table
    # Each database has its own rule for a backslash in a LIKE pattern. So every character that is
    # not a letter or a digit becomes the wildcard "_".
    patterns = [f"%{re.sub(r'[^A-Za-z0-9]', '_', text)}%"] * len(columns)
    matches = " OR ".join(f"{name} LIKE %s" for name in columns)
    size = " + ".join(f"COALESCE({db.byte_length(name)}, 0)" for name in columns)
    # Rows that do not match are returned too, with the size 0. With the match in the WHERE clause,
    # one statement might have to read the whole table to fill its page.
    select_sizes = (
        f"SELECT id, CASE WHEN {matches} THEN {size} ELSE 0 END FROM {table} "
        f"WHERE id > %s ORDER BY id {db.limit_clause(_SEARCHED_AT_ONCE)}"
    )
    [(newest_id,)] = db.retrying(partial(db.rows, f"SELECT MAX(id) FROM {table}"))

    def read_sizes(last_row: tuple[Any, ...] | None) -> Rows:
        last_id = last_row[0] if last_row else 0
        return db.rows(select_sizes, [*patterns, last_id]) if last_id < (newest_id or 0) else []

    for sizes in walk(db, read_sizes, _SEARCHED_AT_ONCE):
        for ids in _batches_by_size(sizes):
            yield read_raw(db, model, ids, columns)


def _batches_by_size(sizes: Rows) -> Iterator[list[int]]:
    """Group `(id, size)` pairs into batches of ids, and leave out those with the size 0."""
    ids, total = [], 0
    for id_, size in sizes:
        if size:
            ids.append(id_)
            total += size
        if len(ids) == _BATCH_ROWS or total >= _BATCH_BYTES:
            yield ids
            ids, total = [], 0
    if ids:
        yield ids


# Locking. The caller must have a transaction open.


def lock_free_raw(
    db: Database, model: type[Model], ids: Sequence[int], columns: Sequence[str]
) -> Rows:
    """Lock the rows that no other transaction has locked, and return them as `read_raw` does."""
    selected = ", ".join(["id", *columns])
    return db.lock(model._meta.db_table, ids, selected, ("1 = 1", ()), wait=False)


def lock_free(db: Database, model: type[Model], ids: Sequence[int]) -> list[int]:
    """Lock the rows that no other transaction has locked, and return their ids."""
    return [id_ for (id_,) in lock_free_raw(db, model, ids, [])]


def lock_all(retrier: Retrier, model: Any, ids: Sequence[int]) -> None:
    """Lock each of the rows that still exists. Raise `Busy` if the retrier's time runs out first.

    This polls with SKIP LOCKED, because waiting for a row lock has no time-out and could deadlock.
    """
    db, deadline = retrier.db, retrier.with_at_least(_SHORTEST_LOCK_WAIT)
    while True:
        not_locked = set(ids).difference(lock_free(db, model, ids))
        ids = list(model.objects.on(db).filter(pk__in=not_locked).values_list("pk", flat=True))
        if not ids:
            return
        if not deadline.pause(db.longest_retry_pause):
            raise Busy(f"A {model._meta.model_name} stayed locked by other work.")


def lock_all_promptly(db: Database, model: Any, ids: Sequence[int]) -> None:
    """Like `lock_all`, but raise `Busy` after the shortest wait.

    Another transaction, such as a batch of turns, may hold some of the rows and be waiting for rows
    that the caller holds. `Busy` rolls the caller back, so that the other transaction can finish.
    """
    lock_all(db.retrier(0), model, ids)


def locked_chunks(retrier: Retrier, rows: QuerySet[Any]) -> Iterator[list[int]]:
    """Lock a queryset's rows in the caller's transaction, and yield their ids in chunks.

    The caller must delete or change each chunk, so that `rows` no longer matches it. All ids are
    read in one statement, because reading page by page would step over the deleted rows each time.
    The read is repeated for rows that were inserted meanwhile, until it finds less than a chunk.
    """
    while ids := array("q", rows.values_list("pk", flat=True).iterator()):
        for chunk in batched(ids, _LOCKED_AT_ONCE):
            chunk.sort()
            lock_all(retrier, rows.model, chunk)
            yield chunk
        if len(ids) < _LOCKED_AT_ONCE:
            return


# Changing


def sweep(db: Database, rows: QuerySet[Any], change: ChangeRows) -> int:
    """Lock and `change` a queryset's rows, with one transaction for each chunk.

    Return how many rows changed. Raise `ActorBusy` if a row stays locked for `CALL_TIMEOUT`.
    """
    return sweep_chunks(db, rows.model, id_chunks(db, rows), change)


def sweep_chunks(db: Database, model: Any, chunks: Iterable[list[int]], change: ChangeRows) -> int:
    """Like `sweep`, for chunks of ids that do not come from a single queryset."""

    def lock_and_change(ids: list[int]) -> int:
        lock_all_promptly(db, model, ids)
        return change(db, ids)

    total = 0
    for ids in chunks:
        retrier = db.retrier()
        total += retrier.commit(partial(retrier.keeping_result(lock_and_change), ids))
    return total
