"""What a claim does first for the deliveries that are set aside: sort them, and wake them.

An enqueue cannot tell whether it is the first with its order key, short of locking rows that acks
need until the sender's transaction ends. So claims find out, one at a time, behind the gate.
"""

from collections import defaultdict
from datetime import datetime

from django_actors.db import Database, convoys, tracks
from django_actors.db.database import Rows
from django_actors.db.fields import read_time
from django_actors.db.lanes import Lane
from django_actors.db.rows import DELIVERY
from django_actors.models.outbox import Outbox
from django_actors.records import DeliveryStatus

_PAGE = 250
_PAGES = 4
_MOST_WOKEN = 1000


def sort(db: Database, lane: Lane) -> bool:
    """Have some unsorted rows lead or be held. True if it got on, and there may be more."""
    low, more = tracks.HELD + 1, False
    for _ in range(_PAGES):
        rows = tracks.page(db, lane, (low, tracks.LAST), "id, convoy, track", _PAGE)
        got_on = bool(rows) and _sort(db, rows)
        if len(rows) < _PAGE:
            break
        # Past the rest of that key, so that a long one delays no other.
        low, more = rows[-1][2] + 1, more or got_on
    return more


def _sort(db: Database, rows: Rows) -> bool:
    unsorted = defaultdict(list)
    for id_, convoy, _ in rows:
        unsorted[convoy].append(id_)
    fronts = convoys.fronts(db, unsorted)
    ids = {row[0] for row in rows} | {id_ for front in fronts.values() for id_ in front if id_}
    found = db.lock(DELIVERY, [*ids], "id, convoy, status", ("convoy IS NOT NULL", ()), wait=False)
    leaders = {id_: status for id_, convoy, status in found if convoys.leads(convoy)}
    followers = {id_ for id_, convoy, _ in found if not convoys.leads(convoy)}
    leading, held = list[int](), list[int]()
    for convoy, (leader, first) in fronts.items():
        # Only under the leader's lock is its end sure to see those that are held for it.
        if first is None or (leader and leader not in leaders):
            continue
        # An earlier one turns up if it is retried, or if its transaction committed late.
        if leader is None or (first < leader and leaders[leader] == DeliveryStatus.PENDING):
            if first not in followers:
                continue
            followers.remove(first)
            leading.append(first)
            held += [leader] if leader else []
        held += followers.intersection(unsorted[convoy])
    outbox = Outbox(db)
    outbox.hold_back(held)
    outbox.lead(leading)
    return bool(held or leading)


def wake(db: Database, lane: Lane, now: datetime) -> bool:
    """Put some sleeping rows that are due on their tracks. True if there may be more."""
    asleep = tracks.ASLEEP, tracks.ASLEEP
    for limit in 1, _MOST_WOKEN:
        rows = tracks.page(db, lane, asleep, "id, next_attempt_at", limit)
        if not (due := [id_ for id_, due_at in rows if read_time(due_at) <= now]):
            return False
    still = f"status = 'pending' AND track = {tracks.ASLEEP:d}", ()
    locked = db.lock(DELIVERY, due, "id, priority, fairness_key", still, wait=False)
    Outbox(db).wake({id_: tracks.of(priority, key) for id_, priority, key in locked})
    return len(due) == _MOST_WOKEN and bool(locked)
