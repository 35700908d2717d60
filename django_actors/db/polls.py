"""What workers ask over and over. Each is one statement that only steps into indexes."""

from collections.abc import Sequence
from datetime import datetime

from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.rows import MESSAGE
from django_actors.identifiers import Address


def ready_actors(db: Database, after: Address, limit: int) -> Sequence[Address]:
    """The actor of each of the next ready messages, in the order of their addresses."""
    condition, params = db.after(after)
    rows = db.rows(
        f"SELECT actor_type, actor_id FROM {MESSAGE} WHERE ready = 1 AND {condition} "
        f"ORDER BY actor_type, actor_id LIMIT {limit:d}",
        params,
    )
    return [Address(*row) for row in rows]


def mail_outlook(db: Database) -> tuple[bool, datetime | None]:
    """Whether any message is ready, and the earliest due time."""
    [(ready, due_at)] = db.rows(
        f"SELECT (SELECT ready FROM {MESSAGE} WHERE ready = 1 "
        "ORDER BY actor_type, actor_id LIMIT 1), "
        f"(SELECT due_at FROM {MESSAGE} WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1)"
    )
    return bool(ready), read_time(due_at) if due_at else None
