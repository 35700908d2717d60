"""The unfinished deliveries of one channel and order key. Only the one that leads may be sent.

They share an odd number, a hash of the two. The leader has the even number below it, so one step
into the index finds both the leader and the first that follows.
"""

from collections.abc import Collection
from typing import NamedTuple

from django_actors.db import tracks
from django_actors.db.database import Database
from django_actors.db.rows import DELIVERY

#: SQLite allows 500 SELECTs in a UNION.
_PER_STATEMENT = 250


class Front(NamedTuple):
    leader: int | None = None
    follower: int | None = None


def of(channel: str, order_key: str) -> int:
    return tracks.hashed(f"{channel}\0{order_key}") | 1


def leads(stored: int) -> bool:
    return not stored % 2


def fronts(db: Database, convoys: Collection[int]) -> dict[int, Front]:
    """The ids at the front of each, as they stand at one moment."""
    found, numbers = dict.fromkeys(convoys, Front()), list(convoys)
    source = db.by_index(DELIVERY, "actors_delivery_convoy")
    for start in range(0, len(numbers), _PER_STATEMENT):
        parts = (
            f"SELECT * FROM (SELECT convoy, id FROM {source} "
            f"WHERE convoy BETWEEN {number - 1:d} AND {number:d} ORDER BY convoy, id LIMIT 2) front"
            for number in numbers[start : start + _PER_STATEMENT]
        )
        for stored, id_ in sorted(db.rows(" UNION ALL ".join(parts)), reverse=True):
            place = "leader" if leads(stored) else "follower"
            found[stored | 1] = found[stored | 1]._replace(**{place: id_})
    return found
