"""The statements with which workers look for messages to run. Each reads one index.

The column `ready` decides whether workers see a message. It is NULL for a message that is finished,
scheduled, waiting for a retry, or is behind a message that waits for a retry. Otherwise it holds
the message's *rank*, which is `1 - priority`. So the index on (ready, actor_type, actor_id) lists
the highest priority first, and a message with the default priority has the value 1.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import SQL, Preparable, Rows
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import MAX_PRIORITY
from django_actors.mailbox.store.dialects import dialect

_INDEX_ORDER = "ORDER BY ready, actor_type, actor_id"
_NEXT_DUE = f"SELECT due_at FROM {MESSAGE} WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1"


def rank_of(priority: int) -> int:
    return 1 - priority


#: `rank_of` for the row that an UPDATE changes. Release 0.2 stored the priority 0 as NULL.
OWN_RANK = SQL("1 - COALESCE(priority, 0)")
ALL_RANKS = range(rank_of(MAX_PRIORITY), rank_of(-MAX_PRIORITY) + 1)


class IndexEntry(NamedTuple):
    """An entry in the index of ready messages."""

    rank: int
    actor_type: str
    actor_id: str


def ready_after(db: Database, entry: IndexEntry, limit: int) -> Rows:
    """Return the index entries after `entry`. Each row also has its message's `queued_at`."""
    later, params = dialect(db).ready_after(*entry)
    sql = (
        f"SELECT ready, actor_type, actor_id, queued_at FROM {dialect(db).READY_MESSAGES} "
        f"WHERE {later} {_INDEX_ORDER} {db.limit_clause(limit)}"
    )
    return db.rows(Preparable(sql), params)


def first_rank_between(db: Database, after: int, before: int) -> int | None:
    """Return the first rank that has a ready message and lies strictly between the two ranks."""
    ranks = _column(db, "ready", "ready > %s AND ready < %s", [after, before], 1)
    return ranks[0] if ranks else None


def types_between(db: Database, rank: int, after: str, before: str, limit: int) -> list[str]:
    """Return the actor type of each index entry at this rank, strictly between the two names."""
    # The subqueries hide the names from PostgreSQL's planner. If it expected few messages between
    # them, it might read the index of mailboxes, which also holds the finished messages.
    between = "ready = %s AND actor_type > (SELECT %s) AND actor_type < (SELECT %s)"
    return _column(db, "actor_type", between, [rank, after, before], limit)


def _column(db: Database, name: str, where: str, params: Sequence[Any], limit: int) -> list[Any]:
    sql = (
        f"SELECT {name} FROM {dialect(db).READY_MESSAGES} WHERE ready IS NOT NULL AND {where} "
        f"{_INDEX_ORDER} {db.limit_clause(limit)}"
    )
    return [value for (value,) in db.rows(Preparable(sql), params)]


def last_ready(db: Database, rank: int, actor_type: str) -> str:
    """Return the highest id among the actors of one type that have a message at this rank."""
    rows = db.rows(
        f"SELECT actor_id FROM {dialect(db).READY_MESSAGES} WHERE ready = %s AND actor_type = %s "
        f"ORDER BY actor_id DESC {db.limit_clause(1)}",
        [rank, actor_type],
    )
    return rows[0][0] if rows else ""


def ready_and_next_due(db: Database) -> tuple[bool, datetime | None]:
    """Return whether any message is ready, and the earliest due time of any message."""
    first_rank = f"SELECT ready FROM {MESSAGE} WHERE ready IS NOT NULL {_INDEX_ORDER} LIMIT 1"
    [(rank, due_at)] = db.rows(f"SELECT ({first_rank}), ({_NEXT_DUE})")
    return rank is not None, read_time(due_at) if due_at else None


def next_due(db: Database) -> datetime | None:
    """Return the earliest due time of any message."""
    rows = db.rows(_NEXT_DUE)
    return read_time(rows[0][0]) if rows else None
