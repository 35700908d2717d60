from collections.abc import Collection, Iterable

from django_actors.db.database import Database
from django_actors.db.ranges import IS_DEAD, Range, count_each, stored_names
from django_actors.db.tables import DELIVERY


def sent_to(db: Database, recipient: str) -> Range:
    """Return a recipient's deliveries, the newest first."""
    # A range, since for an equality a planner may read the whole table in the order of its ids.
    where = "recipient >= %s AND recipient < %s"
    source = db.by_index(DELIVERY, "actors_delivery_recipient")
    return Range(source, "recipient DESC, id DESC", where, (recipient, f"{recipient}\x01"))


def dead_by_channel(db: Database, cap: int) -> dict[str, int]:
    source = db.by_index(DELIVERY, "actors_delivery_dead")
    return count_each(db, Range(source, "channel", IS_DEAD), cap)


def dead_by_recipient(db: Database, channel: str, cap: int) -> dict[str, int]:
    """Count a task queue's dead tasks. Other channels may have too many recipients for this."""
    source = db.by_index(DELIVERY, "actors_delivery_dead")
    rows = Range(source, "recipient", f"{IS_DEAD} AND channel = %s", (channel,))
    return count_each(db, rows, cap)


def delivery_channels(db: Database, known: Collection[str]) -> list[str]:
    ranges = [
        Range(DELIVERY, "channel", "status = %s AND next_attempt_at IS NOT NULL", (status,))
        for status in ("pending", "in_flight")
    ]
    return stored_names(db, ranges, known)


def recipients_under(db: Database, packages: Iterable[str], known: Collection[str]) -> list[str]:
    """Return the known recipients, and any other that is a dotted path in one of the packages."""
    rows = Range(db.by_index(DELIVERY, "actors_delivery_recipient"), "recipient", "1 = 1")
    # The slash is the character after the full stop.
    return stored_names(db, [rows], known, [(f"{name}.", f"{name}/") for name in packages])
