from collections.abc import Collection

from django_actors.db.database import Database
from django_actors.db.ranges import IS_DEAD, Range, count_each, stored_names
from django_actors.db.tables import INSTANCE, MESSAGE


def messages(status: str, actor_type: str) -> Range:
    where = "status = %s AND actor_type = %s AND queued_at IS NOT NULL"
    return Range(MESSAGE, "queued_at", where, (status, actor_type))


def dead_by_actor_type(db: Database, cap: int) -> dict[str, int]:
    source = db.by_index(MESSAGE, "actors_message_dead")
    return count_each(db, Range(source, "actor_type", IS_DEAD), cap)


def message_types(db: Database, known: Collection[str]) -> list[str]:
    """The known actor types, and any other that has unfinished messages."""
    ranges = [
        Range(MESSAGE, "actor_type", "status = %s AND queued_at IS NOT NULL", (status,))
        for status in ("pending", "scheduled")
    ]
    return stored_names(db, ranges, known)


def instance_types(db: Database, known: Collection[str]) -> list[str]:
    return stored_names(db, [Range(INSTANCE, "actor_type", "1 = 1")], known)
