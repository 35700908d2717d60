"""What a claim does first for the deliveries that are set aside: sort them, and wake them.

An enqueue cannot tell whether it is the first with its order key, short of locking rows that acks
need until the sender's transaction ends. So claims find out, one at a time, behind the gate.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.tables import DELIVERY, VACANCY
from django_actors.deliveries.store import order_groups, positions
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.deliveries.store.queues import DeliveryQueue
from django_actors.models.vacancy import Vacancy
from django_actors.records import DeliveryStatus

_PAGE = 250
_PAGES = 4
_FEW = 20
_MOST_WOKEN = 1000
_ASLEEP = positions.ASLEEP, positions.ASLEEP


class Aside(NamedTuple):
    has_vacancies: bool
    has_sleepers_due: bool
    #: Of the rows that compete.
    last_track: int | None


def look_aside(db: Database, lane: DeliveryQueue, now: datetime) -> Aside:
    questions = [
        (f"SELECT id FROM {VACANCY} WHERE channel = %s LIMIT 1", [lane.channel]),
        positions.selecting(db, lane, _ASLEEP, "next_attempt_at"),
        positions.selecting_last(db, lane, positions.ASLEEP - 1),
    ]
    vacancy, due_at, last = ranges.values(db, dict(enumerate(questions))).values()
    return Aside(bool(vacancy), bool(due_at) and read_time(due_at) <= now, last)


def sort(db: Database, lane: DeliveryQueue, *, at_leisure: bool) -> bool:
    """Have some unsorted rows lead or be held. True if it got on, and should go on at once.

    Holding back the rest of a long key is not urgent, so only a claim `at_leisure` does much of it.
    """
    low, more = positions.HELD + 1, False
    for _ in range(_PAGES):
        rows = positions.page(db, lane, (low, positions.LAST), "id, convoy, track", _PAGE)
        can_wait = not at_leisure and len(rows) == _PAGE and rows[0][1] == rows[-1][1]
        unsorted = defaultdict(list)
        for id_, convoy, _ in rows[: _FEW if can_wait else None]:
            unsorted[convoy].append(id_)
        got_on = bool(_settle(db, unsorted))
        if len(rows) < _PAGE:
            break
        # Past the rest of that key, so that a long one delays no other.
        low, more = rows[-1][2] + 1, more or (got_on and not can_wait)
    return more


def fill_vacancies(db: Database, channel: str) -> None:
    open_ = Vacancy.objects.on(db).filter(channel=channel).values_list("pk", "convoy")
    vacancies = dict(open_[:_PAGE])
    settled = _settle(db, {convoy: [] for convoy in vacancies.values()})
    db.delete(VACANCY, [id_ for id_, convoy in vacancies.items() if convoy in settled])


def _settle(db: Database, unsorted: Mapping[int, Sequence[int]]) -> set[int]:
    """Give each convoy its leader, and hold these rows of it back. Gives those that it could."""
    fronts = order_groups.fronts(db, unsorted)
    ids = {id_ for some in (*unsorted.values(), *fronts.values()) for id_ in some if id_}
    found = db.lock(DELIVERY, [*ids], "id, convoy, status", ("convoy IS NOT NULL", ()), wait=False)
    leaders = {id_: status for id_, convoy, status in found if order_groups.leads(convoy)}
    followers = {id_ for id_, convoy, _ in found if not order_groups.leads(convoy)}
    leading, held, settled = list[int](), list[int](), set[int]()
    for convoy, (leader, first) in fronts.items():
        # Only under the leader's lock is its end sure to see those that are held for it.
        if leader and leader not in leaders:
            continue
        # An earlier one turns up if it is retried, or if its transaction committed late.
        if first and (leader is None or first < leader):
            if first not in followers or (leader and leaders[leader] != DeliveryStatus.PENDING):
                continue
            followers.remove(first)
            leading.append(first)
            held += [leader] if leader else []
        held += followers.intersection(unsorted[convoy])
        if all(id_ in followers or id_ == first for id_ in unsorted[convoy]):
            settled.add(convoy)
    outbox = DeliveryStore(db)
    outbox.keep_leading([*leaders])
    outbox.hold_back(held)
    outbox.lead(leading)
    return settled


def wake(db: Database, lane: DeliveryQueue, now: datetime) -> bool:
    """Put some sleeping rows that are due on their tracks. True if there may be more."""
    rows = positions.page(db, lane, _ASLEEP, "id, next_attempt_at", _MOST_WOKEN)
    due = [id_ for id_, due_at in rows if read_time(due_at) <= now]
    still = f"status = 'pending' AND track = {positions.ASLEEP:d}", ()
    locked = db.lock(DELIVERY, due, "id, priority, fairness_key", still, wait=False)
    DeliveryStore(db).wake({id_: positions.of(priority, key) for id_, priority, key in locked})
    return len(due) == _MOST_WOKEN and bool(locked)
