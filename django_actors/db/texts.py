"""Going through a whole table for the rows that hold some text, in short statements."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from django_actors.db.database import Database
from django_actors.db.statements import Rows, id_list

PAGE = 500
BATCH_ROWS, BATCH_BYTES = 100, 1024 * 1024


def containing(db: Database, table: str, columns: Sequence[str], text: str) -> Iterator[Rows]:
    """Batches of the id and these columns, up to the row that is last by now. It locks nothing.

    It may give a few rows that hold only something like the text.
    """
    # Each database has its own rule for a backslash in a pattern.
    patterns = [f"%{re.sub(r'[^A-Za-z0-9]', '_', text)}%"] * len(columns)
    matches = " OR ".join(f"{name} LIKE %s" for name in columns)
    size = " + ".join(f"COALESCE({db.BYTE_LENGTH}({name}), 0)" for name in columns)
    sizes = (
        f"SELECT id, CASE WHEN {matches} THEN {size} ELSE 0 END FROM {table} "
        f"WHERE id > %s ORDER BY id {db.first_rows(PAGE)}"
    )
    [(last,)], after = db.retrying(partial(db.rows, f"SELECT MAX(id) FROM {table}")), 0
    while after < (last or 0) and (
        page := db.retrying(partial(db.rows, sizes, [*patterns, after]))
    ):
        after = page[-1][0]
        for ids in _batches(page):
            sql = f"SELECT id, {', '.join(columns)} FROM {table} WHERE id IN ({id_list(ids)})"
            yield db.retrying(partial(db.rows, sql))


def _batches(sizes: Rows) -> Iterator[list[int]]:
    ids, total = [], 0
    for id_, size in sizes:
        if size:
            ids.append(id_)
            total += size
        if len(ids) == BATCH_ROWS or total >= BATCH_BYTES:
            yield ids
            ids, total = [], 0
    if ids:
        yield ids
