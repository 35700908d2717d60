"""The worker's thread for deliveries: it polls for due work, and claims it as channels have room.

One thread serves all the channels of one database. It hands each claimed send to the channel's pool
in `in_flight`, and on every step has that module ack, extend and give back claims. A "queue" is one
channel's single deliveries or its digests. A "poll" is one statement that finds the queues with due
rows. All times here are in seconds, and moments are readings of `time.monotonic()`.

A "suspect" is a send whose claims have expired several times in a row, so that it may be what
crashes workers. A process runs only one suspect at a time, to tell the culprit from the sends that
merely died with it.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.ack import Unsent, release
from django_actors.deliveries.claim import ClaimRequest, ClaimResult, claim, claim_ttl
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import START_WITHIN, Send, group_by_send
from django_actors.deliveries.store.queues import (
    DeliveryQueue,
    Due,
    queues_to_expire,
    queues_to_send,
)
from django_actors.deliveries.store.transitions import Records
from django_actors.models import Delivery
from django_actors.registry import Channel
from django_actors.timing import clock
from django_actors.worker.in_flight import MAX_CLAIMED_AHEAD, InFlight, records_of
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

#: The most digests in one claim. Each costs several statements.
MAX_DIGESTS = 20
#: A delivery is a suspect once this many of its claims in a row have expired.
SUSPECT_AFTER = 3
#: Rows that a rate delays for longer do not count as due, so `--burst` does not wait for them.
LONGEST_RATE_WAIT = 5.0
#: The longest pause between steps while sends are running.
_BUSY_PAUSE = 0.02
#: The shortest time between polls. Notifications and turns can wake the loop far more often.
_SHORTEST_POLL_INTERVAL = 0.02
#: The time between looks for expired digests on channels whose digests this worker cannot send.
_EXPIRY_INTERVAL = 1.0
#: The bounds of a pause for a rate. It is short, since work may come for a key that need not wait.
_SHORTEST_RATE_PAUSE, _LONGEST_RATE_PAUSE = 0.01, 0.25
#: However short a rate's period is, a send has this long to start after its claim.
_SHORTEST_START_LIMIT = 0.05
#: A queue pauses this long for each send that ended `Unsent`. The usual cause is an encryption key
#: that this worker lacks, and the pause leaves such deliveries to workers that have the key.
_UNSENT_PAUSE = 0.01
#: A poll reports rows that an order key or a limit blocks as due. So after `_MAX_EMPTY_CLAIMS`
#: claims in a row that got nothing, a queue pauses for `_EMPTY_CLAIM_PAUSE` between claims.
_MAX_EMPTY_CLAIMS, _EMPTY_CLAIM_PAUSE = 3, 0.15


@dataclass(slots=True)
class QueueState:
    """What the loop remembers of one queue from claim to claim."""

    channel: Channel
    #: No claim is made before this moment.
    not_before: float = 0
    #: True if rows wait to be made ready. That needs a claim, but no room in the pool.
    has_more_ordering: bool = False
    #: True if the last claim got all that it asked for, and the queue has been due ever since.
    is_behind: bool = False
    #: How many claims in a row have got nothing.
    empty_claims: int = 0
    claim_durations: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    def pause(self, seconds: float) -> None:
        """Put off the next claim by this much more."""
        self.not_before = max(self.not_before, time.monotonic()) + seconds

    def expect_work(self) -> None:
        """End a pause for empty claims, because an ack may have unblocked a delivery."""
        if self.empty_claims >= _MAX_EMPTY_CLAIMS:
            self.not_before = 0
        self.empty_claims = 0

    def latest_start(self, asked_at: float) -> float:
        """Return the latest start time for the sends of a claim that began at `asked_at`.

        A rate counts a send when it is claimed, so late starts could bunch up and exceed the rate.
        The usual claim latency is added, because a constant delay cannot cause a burst.
        """
        now = time.monotonic()
        allowed_delays = [rate.latest_start for rate in self.channel.limits.rates]
        if not allowed_delays:
            return now + START_WITHIN
        self.claim_durations.append(now - asked_at)
        allowed = max(min(*allowed_delays, START_WITHIN), _SHORTEST_START_LIMIT)
        return asked_at + min(self.claim_durations) + allowed


class SendLoop(Loop):
    """Claims, acks and extends the deliveries of the given channels on one database."""

    name = "deliveries"
    table = DELIVERY

    def __init__(self, group: ThreadGroup, channels: Sequence[Channel]) -> None:
        super().__init__(group)
        self.in_flight = InFlight(group, channels, self.woken.set)
        self.fairness = FairnessState(in_worker=True)
        self.queues, self.expiring_queues = queues_to_send(channels), queues_to_expire(channels)
        by_name = {channel.name: channel for channel in channels}
        self.states = {
            queue: QueueState(by_name[queue.channel])
            for queue in self.queues + self.expiring_queues
        }
        #: The queues to claim from: what the last poll found, less the queues since found empty.
        self.due: list[DeliveryQueue] = []
        #: The suspect that this loop is running.
        self.suspect: Send | None = None
        #: The queues that are not claimed from, because a suspect in each must wait for its turn.
        self.queues_with_suspects: set[DeliveryQueue] = set()
        self.polled_at = self.next_poll = self.next_expiry = 0.0
        #: The thread group's count of ended work before the last poll, or None if this loop has
        #: been busy since. It becomes `idle_at_count` once no queue is due.
        self.endings_at_poll: int | None = None
        #: Called after acks, which may have enqueued reports for the loop that runs turns.
        self.on_ack: Callable[[], None] = lambda: None

    def wake(self) -> None:
        """Poll as soon as possible. Repeated calls before that poll do nothing."""
        if self.next_poll:
            self.next_poll = 0
            super().wake()

    def step(self, db: Database) -> float | None:
        """Look after the current claims, and then claim more unless the worker is stopping."""
        ended_work_count, is_stopping, in_flight = (
            self.group.ended_work_count,
            self.group.stopping,
            self.in_flight,
        )
        in_flight.abandon_overdue(db)
        # These two are read before the acks, so that a send that ends in between counts as running.
        is_busy = in_flight.is_busy()
        has_suspect_ended = self.suspect and self.suspect not in in_flight.active_sends()
        if in_flight.give_back_unstarted(db, 0 if is_stopping else START_WITHIN):
            self.wake()
        if acked := in_flight.ack_finished(db):
            self._after_acks(acked)
        is_busy |= bool(in_flight.finished)
        in_flight.extend_claims(db, is_busy=is_busy)
        in_flight.poll_interrupts(db)
        if has_suspect_ended:
            self.suspect = None
            self.group.suspect_lock.release(self)
        if self.suspect:
            self.group.suspect_lock.hold(self)
        elif self.queues_with_suspects and self.group.suspect_lock.is_free:
            self.queues_with_suspects = set()
        if not is_stopping:
            return self._poll_and_claim(db, ended_work_count, is_busy=is_busy)
        return _BUSY_PAUSE if is_busy else None

    def close(self) -> None:
        for pool in self.in_flight.pools.values():
            pool.close()

    def _after_acks(self, acked: Sequence[Send]) -> None:
        """Pause the queues whose sends could not start, and return to queues that may be freed."""
        self.group.work_ended()
        self.on_ack()
        for send in acked:
            first, is_unsent = send.records[0], isinstance(send.verdict, Unsent)
            may_unblock_another = first.order_key or send.channel.limits.max_in_flight
            if not (is_unsent or may_unblock_another):
                continue
            queue = DeliveryQueue(first.channel, first.digest_id is not None)
            if is_unsent:
                self.states[queue].pause(_UNSENT_PAUSE)
            if may_unblock_another:
                if queue not in self.due:
                    self.due.append(queue)
                self.states[queue].expect_work()

    def _poll_and_claim(self, db: Database, ended_work_count: int, *, is_busy: bool) -> float:
        """Poll if it is time, claim from each due queue, and return the pause to take next."""
        now = time.monotonic()
        if now >= self._earliest_poll():
            self._poll(db, now)
            self.endings_at_poll = ended_work_count
        if self.due:
            self.idle_at_count = None
        for queue in self.due.copy():
            is_busy |= self._claim_from(db, queue, self.states[queue])
        if is_busy:
            self.endings_at_poll = None
        self.idle_at_count = None if self.due else self.endings_at_poll

        now = time.monotonic()
        waits = [self.states[queue].not_before - now for queue in self.due]
        # A due queue that has no pause of its own is tried again after `_BUSY_PAUSE`, or sooner if
        # its pool runs out of work and wakes the loop.
        pauses = [wait if wait > -_BUSY_PAUSE else _BUSY_PAUSE for wait in waits]
        pauses.append(self._earliest_poll() - now)
        return max(0, min(*pauses, _BUSY_PAUSE if is_busy else math.inf))

    def _earliest_poll(self) -> float:
        return max(self.next_poll, self.polled_at + _SHORTEST_POLL_INTERVAL)

    def _poll(self, db: Database, now: float) -> None:
        self.polled_at, self.next_poll, queues = now, now + self.next_poll_pause(), self.queues
        if now >= self.next_expiry:
            self.next_expiry, queues = now + _EXPIRY_INTERVAL, queues + self.expiring_queues
        self.due = Due(db, clock.now(db)).queues_with_due_rows(queues)
        for queue in self.states.keys() - self.due:
            self.states[queue].is_behind = False

    def _claim_from(self, db: Database, queue: DeliveryQueue, state: QueueState) -> bool:
        """Claim what the pool has room for. Return True if any row was claimed or ended."""
        pool, asked_at = self.in_flight.pools[state.channel], time.monotonic()
        if asked_at < state.not_before:
            return False
        state.not_before = 0
        largest_claim = MAX_DIGESTS if queue.digested else MAX_CLAIMED_AHEAD
        room = min(pool.free_slots(is_behind=state.is_behind), largest_claim)
        # A claim is worth its statements only if it can take as many sends as are still queued.
        smallest_claim = min(max(1, pool.queued), MAX_CLAIMED_AHEAD)
        if room < smallest_claim or queue in self.queues_with_suspects:
            if not state.has_more_ordering:
                return False
            room = 0
        request = ClaimRequest(
            node_id=self.group.name,
            limit=room,
            ttl=claim_ttl(settings.CLAIM_TTL),
            channels=[queue.channel],
            fairness=self.fairness,
            digests=queue.digested,
            only_expired=queue.only_expired,
            is_channel_idle=not (len(pool) or pool.throughput.recent()),
        )
        result = claim(db, request)
        start_by = state.latest_start(asked_at) if result.claimed else 0
        sends = [
            Send(state.channel, records, start_by, confirmed_at=asked_at)
            for records in group_by_send(result.claimed)
        ]
        pool.add(self._without_extra_suspects(db, sends, queue))

        is_full = len(sends) == room
        if room:
            state.is_behind = is_full
        self._plan_next_claim(queue, result, asked_at, is_full=is_full)
        if result.ended:
            # Ending rows may have enqueued reports, or unblocked the rows behind them.
            self.group.work_ended()
            self.next_expiry = 0
        if sends or result.ended:
            self.wake()
        return bool(sends or result.ended)

    def _plan_next_claim(
        self, queue: DeliveryQueue, result: ClaimResult, asked_at: float, *, is_full: bool
    ) -> None:
        """Decide from a claim's result whether the queue stays due, and how long it pauses."""
        state = self.states[queue]
        self.due.remove(queue)
        if queue in self.queues:
            # Moving to the end makes a channel's singles and digests take turns to go first, so
            # that neither can keep their shared pool full.
            self.queues.remove(queue)
            self.queues.append(queue)
        state.has_more_ordering = result.has_more_ordering
        wait = 0 if result.was_lock_busy else result.retry_after
        if is_full or result.has_more_ordering:
            self.due.append(queue)
        elif wait is not None and wait <= LONGEST_RATE_WAIT:
            pause = min(max(wait, _SHORTEST_RATE_PAUSE), _LONGEST_RATE_PAUSE)
            state.not_before = time.monotonic() + pause
            self.due.append(queue)
        was_empty = not (result.claimed or result.ended or queue in self.due)
        state.empty_claims = state.empty_claims + 1 if was_empty else 0
        if state.empty_claims >= _MAX_EMPTY_CLAIMS:
            state.not_before = asked_at + _EMPTY_CLAIM_PAUSE

    def _without_extra_suspects(
        self, db: Database, sends: list[Send], queue: DeliveryQueue
    ) -> list[Send]:
        """Return the sends to run, and give back all suspects but the one that may run now.

        Sends that crashed together are claimed together again. If they kept running together, all
        of them would end dead, and not only the send that causes the crash.
        """
        try:
            ids = _suspect_ids(db, records_of(sends))
            suspects = [send for send in sends if any(r.id in ids for r in send.records)]
            if suspects and not self.suspect and self.group.suspect_lock.hold(self):
                self.suspect = suspects.pop(0)
            if suspects:
                release(db, records_of(suspects))
                self.queues_with_suspects.add(queue)
        except BaseException:
            # The sends are claimed but will reach no pool, so the next step gives them back.
            self.in_flight.unstarted.extend(sends)
            raise
        return [send for send in sends if send not in suspects] if suspects else sends


def _suspect_ids(db: Database, records: Records) -> set[int]:
    """Return the primary keys of the claimed deliveries that are suspects."""
    # A lost claim counts no attempt, so most records are ruled out with no query.
    ids = [record.id for record in records if record.claim_count - record.attempts > SUSPECT_AFTER]
    if not ids:
        return set()
    rows = Delivery.objects.on(db).filter(pk__in=ids, lost_claims__gte=SUSPECT_AFTER)
    return set(rows.values_list("pk", flat=True))
