"""The unfinished deliveries of one channel and order key. Only the one that leads may be sent.

They share an odd number, a hash of the two. The leader has the even number below it, so one step
into the index finds both the leader and the first that follows.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from django_actors.db.database import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store import positions

_PER_STATEMENT = 250


class Front(NamedTuple):
    leader: int | None = None
    follower: int | None = None


def of(channel: str, order_key: str) -> int:
    return positions.hashed(f"{channel}\0{order_key}") | 1


def leads(stored: int) -> bool:
    return not stored % 2


def fronts(db: Database, convoys: Collection[int]) -> dict[int, Front]:
    """The ids at the front of each, as they stand at one moment."""
    found, numbers = dict.fromkeys(convoys, Front()), list(convoys)
    read = _joined if db.seeks_by_outer_row else _one_by_one
    for start in range(0, len(numbers), _PER_STATEMENT):
        found.update(read(db, numbers[start : start + _PER_STATEMENT]))
    return found


def _first(db: Database, columns: str, low: object, high: object, limit: int) -> str:
    # Not "=", which would let a planner walk the primary key instead.
    rows = (
        f"{db.by_index(DELIVERY, 'actors_delivery_convoy')} WHERE convoy BETWEEN {low} AND {high}"
    )
    return f"SELECT {columns} FROM {rows} ORDER BY convoy, id LIMIT {limit:d}"


def _joined(db: Database, numbers: Sequence[int]) -> dict[int, Front]:
    ids = ", ".join(f"({_first(db, 'id', n, n, 1)})" for n in ("column1 - 1", "column1"))
    listed = ", ".join(f"({number:d})" for number in numbers)
    rows = db.rows(f"SELECT column1, {ids} FROM (VALUES {listed}) convoys")
    return {number: Front(*front) for number, *front in rows}


def _one_by_one(db: Database, numbers: Sequence[int]) -> dict[int, Front]:
    found: dict[int, Front] = {}
    parts = (f"({_first(db, 'convoy, id', number - 1, number, 2)})" for number in numbers)
    for stored, id_ in sorted(db.rows(" UNION ALL ".join(parts)), reverse=True):
        place = "leader" if leads(stored) else "follower"
        found[stored | 1] = found.get(stored | 1, Front())._replace(**{place: id_})
    return found
