"""Claims deliveries for each channel as it has room. `in_flight` sees them to their acks."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries import claim
from django_actors.deliveries.ack import Unsent, release
from django_actors.deliveries.claim import Claim, Claimer
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import START_WITHIN, Send, claim_on, expiring_lanes_of, lanes_of
from django_actors.deliveries.store.queues import DeliveryQueue, Due
from django_actors.registry import Channel
from django_actors.timing import clock
from django_actors.worker.in_flight import MOST_AHEAD, InFlight, records_of
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

MOST_DIGESTS = 20
#: What a rate holds back for longer is not counted as due, so a burst does not wait for it.
LONGEST_RATE_WAIT = 5.0
_BUSY_PAUSE = 0.02
#: Hints and turns can wake the loop thousands of times a second. It asks no more often than this.
_SHORTEST_POLL = 0.02
_EXPIRE_EVERY = 1.0
#: The bounds of a wait for a rate. Work may come for a key that need not wait.
_RATE_PAUSES = 0.01, 0.25
_SHORTEST_START_LIMIT = 0.05
#: A lane rests this long for each send that lacked a key, which leaves it to workers that have it.
_UNSENT_PAUSE = 0.01
#: A poll takes rows that are held back for due. Claims that keep finding none wait this long.
_FRUITLESS_PAUSE, _FRUITLESS_CLAIMS = 0.15, 3


@dataclass(slots=True)
class Feed:
    """What the loop knows of one lane."""

    channel: Channel
    not_before: float = 0
    #: Rows wait to be sorted or woken, which needs no room.
    has_more_aside: bool = False
    #: Its last claim was full, and it has been due ever since.
    is_behind: bool = False
    fruitless_claims: int = 0
    claims_took: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    def rest(self, seconds: float) -> None:
        self.not_before = max(self.not_before, time.monotonic()) + seconds

    def expect_work(self) -> None:
        if self.fruitless_claims >= _FRUITLESS_CLAIMS:
            self.not_before = 0
        self.fruitless_claims = 0

    def start_by(self, asked_at: float) -> float:
        """For the sends of a claim that has just ended. A delay that all share bunches none."""
        now, rates = time.monotonic(), [rate.latest_start for rate in self.channel.limits.rates]
        if not rates:
            return now + START_WITHIN
        self.claims_took.append(now - asked_at)
        allowed = max(min(*rates, START_WITHIN), _SHORTEST_START_LIMIT)
        return asked_at + min(self.claims_took) + allowed


class SendLoop(Loop):
    name = "deliveries"
    table = DELIVERY

    def __init__(self, group: ThreadGroup, channels: Sequence[Channel]) -> None:
        super().__init__(group)
        self.in_flight = InFlight(group, channels, self.woken.set)
        self.claimer = Claimer(defaultdict(partial(FairnessState, in_worker=True)))
        self.lanes, self.expiring = lanes_of(channels), expiring_lanes_of(channels)
        named = {channel.name: channel for channel in channels}
        self.feeds = {lane: Feed(named[lane.channel]) for lane in self.lanes + self.expiring}
        self.due: list[DeliveryQueue] = []
        #: The one running send that may be killing workers, and the lanes where others wait.
        self.suspect: Send | None = None
        self.held_back: set[DeliveryQueue] = set()
        self.polled_at = self.next_poll = self.next_expiry = 0.0
        #: What `idle_since` will be, if the lanes that the last poll found give nothing.
        self.quiet_since: int | None = None
        self.on_ack: Callable[[], None] = lambda: None

    def wake(self) -> None:
        if self.next_poll:
            self.next_poll = 0
            super().wake()

    def step(self, db: Database) -> float | None:
        began, halting, in_flight = self.group.endings, self.group.stopping, self.in_flight
        in_flight.abandon_overdue(db)
        busy = in_flight.is_busy()
        is_acquitted = self.suspect and self.suspect not in in_flight.held()
        if in_flight.give_back(db, 0 if halting else START_WITHIN):
            self.wake()
        if acked := in_flight.ack_finished(db):
            self._after(acked)
        busy |= bool(in_flight.finished)
        in_flight.keep_alive(db, busy=busy)
        in_flight.hear_interrupts(db)
        if is_acquitted:
            self.suspect = None
            self.group.suspect_lock.leave(self)
        if self.suspect:
            self.group.suspect_lock.hold(self)
        elif self.held_back and self.group.suspect_lock.is_free:
            self.held_back = set()
        if not halting:
            return self._claim(db, began, busy=busy)
        return _BUSY_PAUSE if busy else None

    def close(self) -> None:
        for pool in self.in_flight.pools.values():
            pool.close()

    def _after(self, acked: Sequence[Send]) -> None:
        self.group.work_ended()
        self.on_ack()
        for send in acked:
            first, is_unsent = send.records[0], isinstance(send.verdict, Unsent)
            may_free_another = first.order_key or send.channel.limits.max_in_flight
            if not (is_unsent or may_free_another):
                continue
            lane = DeliveryQueue(first.channel, first.digest_id is not None)
            if is_unsent:
                self.feeds[lane].rest(_UNSENT_PAUSE)
            if may_free_another:
                self.due += [lane] * (lane not in self.due)
                self.feeds[lane].expect_work()

    def _claim(self, db: Database, began: int, *, busy: bool) -> float:
        now = time.monotonic()
        if now >= max(self.next_poll, self.polled_at + _SHORTEST_POLL):
            self._poll(db, now)
            self.quiet_since = began
        if self.due:
            self.idle_since = None
        for lane in self.due.copy():
            busy |= self._fill(db, lane, self.feeds[lane])
        if busy:
            self.quiet_since = None
        self.idle_since = None if self.due else self.quiet_since
        now = time.monotonic()
        waits = [self.feeds[lane].not_before - now for lane in self.due]
        pauses = [wait if wait > -_BUSY_PAUSE else _BUSY_PAUSE for wait in waits]
        pauses.append(max(self.next_poll, self.polled_at + _SHORTEST_POLL) - now)
        return max(0, min(*pauses, _BUSY_PAUSE if busy else math.inf))

    def _poll(self, db: Database, now: float) -> None:
        self.polled_at, self.next_poll, lanes = now, now + self.longer_pause(), self.lanes
        if now >= self.next_expiry:
            self.next_expiry, lanes = now + _EXPIRE_EVERY, lanes + self.expiring
        self.due = Due(db, clock.now(db)).lanes(lanes)
        for lane in self.feeds.keys() - self.due:
            self.feeds[lane].is_behind = False

    def _fill(self, db: Database, lane: DeliveryQueue, feed: Feed) -> bool:
        """True if it got anywhere."""
        pool, asked_at = self.in_flight.pools[feed.channel], time.monotonic()
        if asked_at < feed.not_before:
            return False
        feed.not_before = 0
        most = MOST_DIGESTS if lane.digested else MOST_AHEAD
        room = min(pool.room(is_behind=feed.is_behind), most)
        if room < min(max(1, pool.queued), MOST_AHEAD) or lane in self.held_back:
            if not feed.has_more_aside:
                return False
            room = 0
        taking = claim_on(db, lane, self.group.name, room, settings.CLAIM_TTL, self.claimer)
        taking.at_leisure = not (len(pool) or pool.pace.recent())
        claimed = taking.once()
        sends = Send.for_each(
            feed.channel, claimed, feed.start_by(asked_at) if claimed else 0, asked_at
        )
        pool.add(self._with_one_suspect_at_most(db, sends, lane))
        self.due.remove(lane)
        if lane in self.lanes:
            # Singles and digests take turns to go first, so that neither starves the other.
            self.lanes.append(self.lanes.pop(self.lanes.index(lane)))
        is_full = len(sends) == room
        if room:
            feed.is_behind = is_full
        if self._is_left_with_more(feed, taking, is_full=is_full):
            self.due.append(lane)
        is_fruitless = not (sends or taking.ended or lane in self.due)
        feed.fruitless_claims = feed.fruitless_claims + 1 if is_fruitless else 0
        if feed.fruitless_claims >= _FRUITLESS_CLAIMS:
            feed.not_before = asked_at + _FRUITLESS_PAUSE
        if taking.ended:
            # That may have enqueued reports, or let others go.
            self.group.work_ended()
            self.next_expiry = 0
        if sends or taking.ended:
            self.wake()
        return bool(sends or taking.ended)

    def _is_left_with_more(self, feed: Feed, taken: Claim, *, is_full: bool) -> bool:
        feed.has_more_aside = taken.has_more_aside
        if is_full or taken.has_more_aside:
            return True
        wait = 0 if taken.shut_out else taken.wait
        if wait is None or wait > LONGEST_RATE_WAIT:
            return False
        feed.not_before = time.monotonic() + min(max(wait, _RATE_PAUSES[0]), _RATE_PAUSES[1])
        return True

    def _with_one_suspect_at_most(
        self, db: Database, sends: list[Send], lane: DeliveryQueue
    ) -> list[Send]:
        """Sends that crash together are claimed together again, and would all end dead."""
        try:
            ids = claim.suspects(db, records_of(sends))
            suspects = [send for send in sends if any(r.id in ids for r in send.records)]
            if suspects and not self.suspect and self.group.suspect_lock.hold(self):
                self.suspect = suspects.pop(0)
            if suspects:
                release(db, records_of(suspects))
                self.held_back.add(lane)
        except BaseException:
            self.in_flight.unstarted.extend(sends)
            raise
        return [send for send in sends if send not in suspects] if suspects else sends
