"""What order keys hold back, read with no lock and at a bounded cost."""

from collections.abc import Iterable

from django_actors.db import ranges
from django_actors.db.database import Database
from django_actors.db.ranges import Range
from django_actors.db.tables import DELIVERY, VACANCY
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.queues import DeliveryQueue


def held(db: Database, channels: Iterable[str], cap: int) -> dict[str, dict[int, int]]:
    """For each channel, how many of its first held rows each convoy has."""
    queries = {}
    for name in channels:
        rows, params = positions.selecting(
            db, DeliveryQueue(name, False), (positions.HELD,) * 2, "convoy", cap
        )
        queries[name] = f"SELECT convoy, COUNT(*), 0 FROM ({rows}) capped GROUP BY convoy", params
    return {
        name: {int(convoy): count for convoy, (count, _id) in found.items() if convoy}
        for name, found in ranges.tallies(db, queries).items()
    }


def first_if_stalled(db: Database, channel: str, convoy: int, cap: int) -> int | None:
    """The id of its first row, if it has no leader and nothing that would bring it one.

    It is one statement, since a claim may be sorting. Among `cap` unsorted rows it cannot tell.
    """
    source = db.by_index(DELIVERY, "actors_delivery_convoy")
    front = Range(source, "convoy, id", "convoy BETWEEN %s AND %s", (convoy - 1, convoy))
    aside = positions.HELD + 1, positions.LAST
    unsorted, params = positions.selecting(db, DeliveryQueue(channel, False), aside, "convoy", cap)
    queries = {
        "place": front.select("convoy"),
        "first": front.select("id"),
        "unsorted": (f"SELECT COUNT(*) FROM ({unsorted}) capped", params),
        "vacancy": (f"SELECT id FROM {VACANCY} WHERE convoy = {convoy:d} LIMIT 1", ()),
        "own": (f"SELECT COUNT(*) FROM ({unsorted}) capped WHERE convoy = {convoy:d}", params),
    }
    found = ranges.values(db, queries)
    is_awaited = found["own"] or found["vacancy"]
    is_stalled = found["place"] == convoy and not is_awaited and found["unsorted"] < cap
    return found["first"] if is_stalled else None
