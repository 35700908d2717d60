"""Order groups: the number in the column `convoy`, and the statements that read and lock a group.

An order group is the unfinished deliveries (rows of the outbox) with one channel and order key.
They are sent one at a time, lowest id first. The delivery that may be sent is the group's head, and
the rest are its followers. A group has no head until its first follower is promoted: by a worker
that is looking for rows to send, or by the transaction that ends the previous head.

A group's number is a hash of the channel and key with the lowest bit set. Followers store that odd
number, and the head stores the even number just below it. So the head and the first follower are
neighbours in the index on (`convoy`, `id`). A finished delivery stores NULL. Existing rows hold
these numbers, so the way of computing them must never change.

A pending promotion (model `Vacancy`) notes that a group may have no head. A transaction that cannot
promote a follower without waiting for a lock leaves one, and `deliveries.ordering` acts on it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from django_actors.db.database import Database
from django_actors.db.statements import SQL
from django_actors.db.tables import DELIVERY, VACANCY
from django_actors.deliveries.store import positions
from django_actors.models.deliveries import Vacancy

#: For an UPDATE that makes a follower the head.
AS_HEAD = SQL("convoy - 1")
#: For an UPDATE that makes a head a follower again. A follower stays as it is.
AS_FOLLOWER = SQL("convoy | 1")

_GROUPS_PER_STATEMENT = 250
_IS_IN_A_GROUP = "convoy IS NOT NULL", ()


def number_of(channel: str, order_key: str) -> int:
    """Return the number of an order key's group, which is what its followers store."""
    return positions.hash_60_bits(f"{channel}\0{order_key}") | 1


def number_in(stored: int) -> int:
    """Return the group's number, given what its head or one of its followers stores."""
    return stored | 1


def stored_by_head(number: int) -> int:
    """Return what the head of the group with this number stores."""
    return number - 1


def is_head(stored: int) -> bool:
    return stored % 2 == 0


class Front(NamedTuple):
    """The ids of a group's head and of its first follower. The group may lack either."""

    head: int | None = None
    follower: int | None = None


def fronts(db: Database, numbers: Collection[int]) -> dict[int, Front]:
    """Read the front of each group, with no lock. One statement reads both ids of a group."""
    found, listed = dict.fromkeys(numbers, Front()), list(numbers)
    # `seeks_by_outer_row` is true if this database can use an index in a correlated subquery.
    read = _fronts_by_subqueries if db.seeks_by_outer_row else _fronts_by_union
    for start in range(0, len(listed), _GROUPS_PER_STATEMENT):
        found.update(read(db, listed[start : start + _GROUPS_PER_STATEMENT]))
    return found


def _select_first(db: Database, columns: str, low: object, high: object, limit: int) -> str:
    # With "=" in place of BETWEEN, a planner may walk the primary key instead of the index.
    return (
        f"SELECT {columns} FROM {db.by_index(DELIVERY, 'actors_delivery_convoy')} "
        f"WHERE convoy BETWEEN {low} AND {high} ORDER BY convoy, id LIMIT {limit:d}"
    )


def _fronts_by_subqueries(db: Database, numbers: Sequence[int]) -> dict[int, Front]:
    """Read fronts with two correlated subqueries, which are planned once for all the groups."""
    # `column1` is the database's name for the column of the VALUES list: the group's number.
    head = _select_first(db, "id", "column1 - 1", "column1 - 1", 1)
    follower = _select_first(db, "id", "column1", "column1", 1)
    listed = ", ".join(f"({number:d})" for number in numbers)
    rows = db.rows(f"SELECT column1, ({head}), ({follower}) FROM (VALUES {listed}) order_groups")
    return {number: Front(head_id, follower_id) for number, head_id, follower_id in rows}


def _fronts_by_union(db: Database, numbers: Sequence[int]) -> dict[int, Front]:
    """Read fronts with one SELECT for each group, joined by UNION ALL into one statement."""
    selects = (f"({_select_first(db, 'convoy, id', stored_by_head(n), n, 2)})" for n in numbers)
    heads, followers = dict[int, int](), dict[int, int]()
    for stored, id_ in sorted(db.rows(" UNION ALL ".join(selects))):
        # A group with no head returns two followers, and the lower id is the first.
        (heads if is_head(stored) else followers).setdefault(number_in(stored), id_)
    return {number: Front(heads.get(number), followers.get(number)) for number in numbers}


def lock_members(db: Database, ids: Sequence[int]) -> tuple[dict[int, str], set[int]]:
    """Lock the rows that are still in a group, skipping rows that are locked elsewhere.

    Return the status of each locked head by its id, and the ids of the locked followers.
    """
    rows = db.lock(DELIVERY, ids, "id, convoy, status", _IS_IN_A_GROUP, wait=False)
    heads = {id_: status for id_, stored, status in rows if is_head(stored)}
    return heads, {id_ for id_, stored, _status in rows if not is_head(stored)}


def lock_followers(db: Database, ids: Sequence[int]) -> list[int]:
    """Lock followers that are still in a group and not locked elsewhere, and return their ids."""
    return [id_ for (id_,) in db.lock(DELIVERY, ids, "id", _IS_IN_A_GROUP, wait=False)]


def add_pending_promotions(db: Database, channel_by_group: Mapping[int, str]) -> None:
    rows = [{"channel": channel, "convoy": number} for number, channel in channel_by_group.items()]
    db.insert_many(VACANCY, rows)


def pending_promotions(db: Database, channel: str, limit: int) -> dict[int, int]:
    """Return the group's number for some of a channel's pending promotions, by their ids."""
    rows = Vacancy.objects.on(db).filter(channel=channel).values_list("pk", "convoy")
    return dict(rows[:limit])


def delete_pending_promotions(db: Database, ids: Sequence[int]) -> None:
    db.delete(VACANCY, ids)
