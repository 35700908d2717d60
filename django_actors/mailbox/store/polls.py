"""What workers ask over and over. Each is one statement that follows an index."""

from datetime import datetime
from typing import NamedTuple

from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import Preparable, Rows
from django_actors.db.tables import MESSAGE

_IN_ORDER = "ORDER BY ready, actor_type, actor_id"


class Ready(NamedTuple):
    """An entry in the index of ready messages. A lower rank is a higher priority."""

    rank: int
    actor_type: str
    actor_id: str


def ready_after(db: Database, entry: Ready, limit: int) -> Rows:
    """Each row has the fields of a `Ready`, and when it was queued, unless 0.1 wrote it."""
    sql, params = db.ready_after(*entry)
    columns = "ready, actor_type, actor_id, queued_at"
    return db.rows(
        Preparable(f"SELECT {columns} FROM {sql} {_IN_ORDER} {db.first_rows(limit)}"), params
    )


def last_ready(db: Database, rank: int, actor_type: str) -> str:
    """The highest id among the ready actors of one rank and type."""
    rows = db.rows(
        f"SELECT actor_id FROM {db.READY_MAIL} WHERE ready = %s AND actor_type = %s "
        f"ORDER BY actor_id DESC {db.first_rows(1)}",
        [rank, actor_type],
    )
    return rows[0][0] if rows else ""


def mail_outlook(db: Database) -> tuple[bool, datetime | None]:
    """Whether any message is ready, and the earliest due time."""
    [(rank, due_at)] = db.rows(
        f"SELECT (SELECT ready FROM {MESSAGE} WHERE ready IS NOT NULL {_IN_ORDER} LIMIT 1), "
        f"(SELECT due_at FROM {MESSAGE} WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1)"
    )
    return rank is not None, read_time(due_at) if due_at else None
