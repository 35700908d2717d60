"""Claims deliveries, has each channel's own threads send them, and acks what comes back."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.lanes import Due, Lane
from django_actors.db.rows import DELIVERY
from django_actors.logs import worker_logger as logger
from django_actors.records import ClaimedDelivery, Retry
from django_actors.registry import Channel
from django_actors.services.deliveries import claim
from django_actors.services.deliveries.send import (
    Send,
    ack_many,
    claim_on,
    extend,
    lanes_of,
    release,
)
from django_actors.timing import clock
from django_actors.worker.crew import Crew, tidy_connections
from django_actors.worker.loop import Loop
from django_actors.worker.pool import Pool

MOST_AHEAD = 1000
MOST_DIGESTS = 20
#: A claimed delivery that no thread has started on by then is given back, for others to send.
LONGEST_QUEUE_WAIT = 1.0
_BUSY_PAUSE = 0.02
#: Hints and turns can wake the loop thousands of times a second. It asks no more often than this.
_SHORTEST_POLL = 0.02


class SendLoop(Loop):
    name = "deliveries"
    table = DELIVERY

    def __init__(self, crew: Crew, channels: Sequence[Channel]) -> None:
        super().__init__(crew)
        self.pools: dict[Channel, Pool[Send]] = {
            channel: Pool(
                crew,
                f"channel-{channel.name}",
                self._send,
                size=channel.concurrency,
                most_ahead=MOST_AHEAD,
                keep_connections=1,
                on_idle=self.woken.set,
            )
            for channel in channels
        }
        self.lanes = lanes_of(channels)
        self.due: list[Lane] = []
        self.finished: deque[Send] = deque()
        self.unstarted: list[Send] = []
        #: Sends that passed their time-out. They are acked, but their threads cannot be stopped.
        self.abandoned: set[Send] = set()
        #: The one running send that may be killing workers, and the lanes where others wait.
        self.suspect: Send | None = None
        self.held_back: set[Lane] = set()
        self.polled_at = self.extended_at = 0.0
        self.next_poll = 0.0
        self.on_ack: Callable[[], None] = lambda: None
        crew.at_work.append(self._is_sending)

    def wake(self) -> None:
        if self.next_poll:
            self.next_poll = 0
            super().wake()

    def step(self, db: Database) -> float | None:
        began, halting = self.crew.endings, self.crew.stopping
        self._abandon_overdue(db)
        self._give_back(db, 0 if halting else LONGEST_QUEUE_WAIT)
        busy = self._held()
        self._ack_finished(db)
        self._extend(db, busy)
        if self.suspect not in busy:
            self.suspect, self.held_back = None, set()
        if not halting:
            return self._claim(db, began, busy=bool(busy))
        if busy:
            return _BUSY_PAUSE
        for pool in self.pools.values():
            pool.close()
        return None

    def _is_sending(self) -> bool:
        pools = self.pools.items()
        return any(len(p.running_for(0)) > len(p.running_for(c.timeout)) for c, p in pools)

    def _held(self) -> list[Send]:
        sends = [send for pool in self.pools.values() for send in pool.jobs()]
        self.abandoned &= {*sends, *self.finished.copy()}
        return [send for send in sends if send not in self.abandoned]

    def _send(self, send: Send) -> None:
        send.run()
        self.finished.append(send)
        tidy_connections()

    def _ack_finished(self, db: Database) -> None:
        finished = list(self.finished.copy())
        if not finished:
            return
        pairs = [pair for send in finished if send not in self.abandoned for pair in send.acks()]
        for claimed in ack_many(db, pairs):
            logger.warning("The claim on delivery %s was lost before its ack.", claimed.delivery_id)
        for _ in finished:
            self.finished.popleft()
        self.crew.work_ended()
        self.on_ack()

    def _abandon_overdue(self, db: Database) -> None:
        for channel, pool in self.pools.items():
            for send in pool.running_for(channel.timeout):
                if send not in self.abandoned:
                    verdict = Retry(f"The send did not end within {channel.timeout:g} s.")
                    ack_many(db, [(record, verdict) for record in send.records])
                    self.abandoned.add(send)
                    self.crew.work_ended()
            if len(pool.running_for(channel.timeout + settings.TURN_TIMEOUT)) == pool.size:
                self.crew.stop(f"Every thread of the channel {channel.name!r} is stuck in a send.")

    def _give_back(self, db: Database, waited: float) -> None:
        for pool in self.pools.values():
            self.unstarted += pool.withdraw(waited)
        if self.unstarted:
            release(db, _records(self.unstarted))
            self.unstarted = []

    def _extend(self, db: Database, held: list[Send]) -> None:
        now = time.monotonic()
        if held and now - self.extended_at < settings.CLAIM_TTL / 3:
            return
        if held:
            extend(db, _records(held), clock.duration(settings.CLAIM_TTL, "CLAIM_TTL"))
        self.extended_at = now

    def _claim(self, db: Database, began: int, *, busy: bool) -> float:
        now = time.monotonic()
        next_poll = max(self.next_poll, self.polled_at + _SHORTEST_POLL)
        if now >= next_poll:
            self.polled_at, self.next_poll = now, now + self.longer_pause()
            self.due = Due(db, clock.now()).lanes(self.lanes)
            next_poll = self.next_poll
            self.idle_since = None if busy or self.due else began
        if not self.due:
            pause = max(0, next_poll - now)
            return min(pause, _BUSY_PAUSE) if busy else pause
        for channel, pool in self.pools.items():
            # Singles and digests take turns to go first, so that neither starves the other.
            for lane in [lane for lane in self.due if lane.channel == channel.name]:
                self._fill(db, channel, pool, lane)
        return _BUSY_PAUSE

    def _fill(self, db: Database, channel: Channel, pool: Pool[Send], lane: Lane) -> None:
        room = min(pool.room(), MOST_DIGESTS) if lane.digested else pool.room()
        if room < max(1, pool.queued) or lane in self.held_back:
            return
        claimed = claim_on(db, lane, self.crew.name, room, settings.CLAIM_TTL).once()
        sends = Send.for_each(channel, claimed)
        pool.add(self._with_one_suspect_at_most(db, sends, lane))
        self.due.remove(lane)
        self.lanes.append(self.lanes.pop(self.lanes.index(lane)))
        if len(sends) == room:
            self.due.append(lane)
        if not sends:
            # The claim may have ended expired rows, and so enqueued reports.
            self.crew.work_ended()
        else:
            self.wake()

    def _with_one_suspect_at_most(self, db: Database, sends: list[Send], lane: Lane) -> list[Send]:
        """Sends that crash together are claimed together again, and would all end dead."""
        # Should the database fail here, the next step gives all of them back.
        self.unstarted = sends
        ids = claim.suspects(db, _records(sends))
        suspects = [send for send in sends if any(record.id in ids for record in send.records)]
        if suspects and not self.suspect:
            self.suspect = suspects.pop(0)
        if suspects:
            release(db, _records(suspects))
            self.held_back.add(lane)
        self.unstarted = []
        return [send for send in sends if send not in suspects]


def _records(sends: Sequence[Send]) -> list[ClaimedDelivery]:
    return [record for send in sends for record in send.records]
