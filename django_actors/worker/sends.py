"""The worker's thread for deliveries: it polls for due work, and claims it as channels have room.

One thread serves all the channels of one database. It hands each claimed send to the channel's pool
in `channel_pools`. On every step it has `acks` store verdicts, and `in_flight` extend and give back
claims. A "queue" is one channel's single deliveries or its digests. A "poll" is a read that
finds the queues with due rows. Times are in seconds, and moments are `time.monotonic()`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from django_actors.conf import MIB, settings
from django_actors.db import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.claim import claim, claim_ttl
from django_actors.deliveries.claim_request import ClaimRequest, ClaimResult
from django_actors.deliveries.claimed_records import group_by_send
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import START_WITHIN, Send
from django_actors.deliveries.store.queues import (
    DeliveryQueue,
    Due,
    queues_to_expire,
    queues_to_send,
)
from django_actors.deliveries.verdicts import Unsent
from django_actors.registry import Channel
from django_actors.timing import clock
from django_actors.worker.acks import Acks, may_unblock_another
from django_actors.worker.channel_pools import MAX_CLAIMED_AHEAD, ChannelPools
from django_actors.worker.in_flight import InFlight
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

#: The most digests in one claim. Each costs several statements.
MAX_DIGESTS = 20
#: The most stored bytes that a worker claims for one channel beyond the sends that start at once.
MAX_BYTES_AHEAD = 16 * MIB
#: Rows that a rate delays for longer do not count as due, so `--burst` does not wait for them.
LONGEST_RATE_WAIT = 5.0
#: The longest pause between steps while sends are running.
_BUSY_PAUSE = 0.02
#: The shortest time between regular polls, and between polls that follow a wake-up. Notifications
#: and turns can wake the loop far more often.
_SHORTEST_POLL_INTERVAL = 0.02
#: After claims that served several calls of `expect_deliveries` at once, the next such claims wait
#: this long for each further call, and at most `_SHORTEST_POLL_INTERVAL`. So commits that come one
#: after the other get a claim each, and a flood of commits shares few claims.
_PAUSE_FOR_EACH_EXPECTATION = 0.002
#: From one poll to the next is at least this many times the poll's duration, up to `POLL_INTERVAL`.
#: Polls are slow while another transaction holds an old snapshot (see `deliveries.resuming`).
_POLL_REST_FACTOR = 4
#: The longest time between polls while the loop works through a backlog.
_BACKLOG_POLL_INTERVAL = 0.1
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

    def end_empty_pause(self) -> None:
        """End a pause for empty claims, because a delivery may have come or been unblocked."""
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
        self.pools = ChannelPools(group, channels, self.woken.set)
        self.in_flight = InFlight(group, self.pools)
        self.acks = Acks(group, self.pools, self._after_acks, self.woken.set)
        self.fairness = FairnessState(in_worker=True)
        self.queues, self.expiring_queues = queues_to_send(channels), queues_to_expire(channels)
        by_name = {channel.name: channel for channel in channels}
        self.states = {
            queue: QueueState(by_name[queue.channel])
            for queue in self.queues + self.expiring_queues
        }
        #: The queues to claim from: what the last poll found, less the queues since found empty.
        self.due: list[DeliveryQueue] = []
        #: When the next regular poll is due. `wake` sets it to 0, which asks for a poll at once.
        self.next_poll = 0.0
        #: When the loop last polled, and when it last did so because it was woken.
        self.polled_at = self.polled_after_wake_at = 0.0
        #: No poll is made before this moment, however much the loop is woken.
        self.no_poll_before = 0.0
        #: When a poll next includes `expiring_queues`.
        self.next_expiry = 0.0
        #: For `--burst`, which may exit only if no work has ended since a poll that found nothing:
        #: the group's `ended_work_count` before the last poll. None if this loop has been busy
        #: since. Once no queue is due, it is copied to `Loop.idle_at_count`.
        self.endings_at_poll: int | None = None
        #: The arguments of the calls of `expect_deliveries` that the loop has yet to act on, and
        #: the moment before which it will not.
        self._expected: deque[Collection[str]] = deque()
        self._expected_not_before = 0.0
        #: Called after deliveries have ended, whose sends or reports may have enqueued messages.
        self.on_ack: Callable[[], None] = lambda: None

    def start(self) -> None:
        super().start()
        self.group.start("claims", self.in_flight.extend_claims_if_loop_is_late, awaited=False)

    def expect_work(self) -> None:
        self.next_poll = 0

    def expect_deliveries(self, channels: Collection[str]) -> None:
        """Claim from these channels with no poll, since a commit has just enqueued on them.

        Any thread may call this.
        """
        self._expected.append(channels)
        self.woken.set()

    def step(self, db: Database) -> float | None:
        """Look after the current claims, and then claim more unless the worker is stopping."""
        ended_work_count, is_stopping = self.group.ended_work_count, self.group.stopping
        in_flight = self.in_flight
        in_flight.check_timeouts(db)
        # This is read before the acks, so that a send that ends in between counts as running.
        is_busy = in_flight.is_busy()
        if in_flight.give_back_unstarted(db, 0 if is_stopping else START_WITHIN):
            self.wake()
        has_backlog = any(self.states[queue].is_behind for queue in self.due)
        self.acks.ack_finished(db, has_backlog=has_backlog, is_busy=is_busy)
        is_busy |= bool(self.pools.finished)
        in_flight.extend_claims(db, is_busy=is_busy)
        in_flight.poll_interrupts(db)
        if is_stopping:
            return _BUSY_PAUSE if is_busy else None
        if self.acks.are_late:
            return _BUSY_PAUSE
        return self._poll_and_claim(db, ended_work_count, is_busy=is_busy)

    def close(self) -> None:
        self.in_flight.has_closed.set()
        self.acks.second_thread.close()
        self.pools.close()

    def _after_acks(self, acked: Sequence[Send]) -> None:
        """Pause the queues whose sends could not start, and return to queues that may be freed."""
        self.group.work_ended()
        self.on_ack()
        for send in acked:
            first, verdict = send.records[0], send.verdict
            # A verdict with a reason has a growing wait of its own, and must not hold up the
            # queue's other tasks.
            is_unsent = isinstance(verdict, Unsent) and not verdict.reason
            may_unblock = may_unblock_another(send)
            if not (is_unsent or may_unblock):
                continue
            queue = DeliveryQueue(first.channel, first.digest_id is not None)
            if is_unsent:
                self.states[queue].pause(_UNSENT_PAUSE)
            if may_unblock:
                if queue not in self.due:
                    self.due.append(queue)
                self.states[queue].end_empty_pause()
                self.fairness.resume_points(self.group.alias, queue).forget()

    def _poll_and_claim(self, db: Database, ended_work_count: int, *, is_busy: bool) -> float:
        """Poll if it is time, claim from each due queue, and return the pause to take next."""
        now = time.monotonic()
        if now >= self._earliest_poll():
            self._poll(db, now)
            self.endings_at_poll = ended_work_count
        unpolled = self._take_expected(now)
        self.due += unpolled
        if self.due:
            self.idle_at_count = None
        for queue in self.due.copy():
            found_rows = self._claim_from(db, queue, self.states[queue])
            is_busy |= found_rows
            if queue in unpolled and not found_rows and queue not in self.due:
                self._expected_in_vain(queue)
        if is_busy:
            self.endings_at_poll = None
        self.idle_at_count = None if self.due else self.endings_at_poll

        now = time.monotonic()
        waits = [self.states[queue].not_before - now for queue in self.due]
        # A due queue that has no pause of its own is tried again after `_BUSY_PAUSE`, or sooner if
        # its pool runs out of work and wakes the loop.
        pauses = [wait if wait > -_BUSY_PAUSE else _BUSY_PAUSE for wait in waits]
        pauses.append(self._earliest_poll() - now)
        if self._expected:
            pauses.append(self._expected_not_before - now)
        return max(0, min(*pauses, _BUSY_PAUSE if is_busy else math.inf))

    def _take_expected(self, now: float) -> list[DeliveryQueue]:
        """Act on `expect_deliveries`, if it is time. Return the queues to add to `due`."""
        if not self._expected or now < self._expected_not_before:
            return []
        calls = [self._expected.popleft() for _ in range(len(self._expected))]
        pause = (len(calls) - 1) * _PAUSE_FOR_EACH_EXPECTATION
        self._expected_not_before = now + min(pause, _SHORTEST_POLL_INTERVAL)
        named = (DeliveryQueue(name, digested=False) for name in sorted(set().union(*calls)))
        queues = [queue for queue in named if queue in self.states]
        for queue in queues:
            self.states[queue].end_empty_pause()
        return [queue for queue in queues if queue not in self.due]

    def _expected_in_vain(self, queue: DeliveryQueue) -> None:
        """Go back to polling for a moment: the new rows are not due, are digests, or were taken."""
        self.states[queue].end_empty_pause()
        self._expected_not_before = time.monotonic() + _SHORTEST_POLL_INTERVAL
        self.wake()

    def _earliest_poll(self) -> float:
        wanted = self.next_poll or self.polled_after_wake_at + _SHORTEST_POLL_INTERVAL
        return max(wanted, self.no_poll_before)

    def _poll(self, db: Database, now: float) -> None:
        self.polled_at = now
        if not self.next_poll:
            self.polled_after_wake_at = now
        self.next_poll = now + max(self.next_poll_pause(), _SHORTEST_POLL_INTERVAL)
        queues = self.queues
        if now >= self.next_expiry:
            self.next_expiry, queues = now + _EXPIRY_INTERVAL, queues + self.expiring_queues
        # A queue with a backlog stays due until a claim comes short.
        behind = {queue for queue in self.due if self.states[queue].is_behind}
        others = [queue for queue in queues if queue not in behind]
        found = behind.union(Due(db, clock.now(db)).queues_with_due_rows(others))
        self.due = [queue for queue in queues if queue in found]
        rest = min(_POLL_REST_FACTOR * (time.monotonic() - now), settings.POLL_INTERVAL)
        self.no_poll_before = now + rest
        for queue in self.states.keys() - self.due:
            state = self.states[queue]
            if state.empty_claims:
                # The rows that the claim did not get are gone, so they were not merely blocked.
                self.lost_race()
            state.is_behind, state.empty_claims = False, 0

    def _claim_from(self, db: Database, queue: DeliveryQueue, state: QueueState) -> bool:
        """Claim what the pool has room for. Return True if any row was claimed or ended."""
        pool, asked_at = self.pools.by_channel[state.channel], time.monotonic()
        if asked_at < state.not_before:
            return False
        state.not_before = 0
        free_slots = pool.free_slots(is_behind=state.is_behind)
        room = min(free_slots, MAX_DIGESTS if queue.digested else MAX_CLAIMED_AHEAD)
        # A claim is worth its statements only if the pool has room for as many sends as are still
        # queued. A channel's two queues meet the same test, so that they take turns.
        has_slots = free_slots >= min(max(1, pool.queued), MAX_CLAIMED_AHEAD)
        free_bytes = MAX_BYTES_AHEAD - sum(send.size for send in pool.queued_jobs())
        if not has_slots or free_bytes < MAX_BYTES_AHEAD / 2:
            if not state.has_more_ordering:
                return False
            room = 0
        request = ClaimRequest(
            node_id=self.group.name,
            limit=room,
            ttl=claim_ttl(settings.CLAIM_TTL),
            channels=[queue.channel],
            fairness=self.fairness,
            max_bytes=max(0, free_bytes),
            min_sends=max(0, pool.size - len(pool)),
            digests=queue.digested,
            only_expired=queue.only_expired,
            is_channel_idle=not (len(pool) or pool.throughput.recent()),
        )
        result = claim(db, request)
        start_by = state.latest_start(asked_at) if result.claimed else 0
        rate_slack = min((r.latest_start for r in state.channel.limits.rates), default=math.inf)
        sends = [
            Send(
                state.channel,
                records,
                start_by,
                rate_allows_until=max(start_by, asked_at + rate_slack),
                confirmed_at=asked_at,
                size=sum(result.sizes[record.id] for record in records),
                host=self.pools,
            )
            for records in group_by_send(result.claimed)
        ]
        pool.add(sends)

        is_full = len(sends) == room or result.is_out_of_bytes
        if room:
            state.is_behind = is_full
        if not is_full:
            self.fairness.resume_points(db.alias, queue).forget()
        self._plan_next_claim(queue, result, asked_at, is_full=is_full)
        if result.ended:
            # Ending rows may have enqueued reports, or unblocked the rows behind them.
            self.group.work_ended()
            self.on_ack()
            self.next_expiry = 0
        if is_full and not result.ended:
            # This queue stays due with no poll. Other queues are still looked at fairly often.
            self.next_poll = min(self.next_poll, self.polled_at + _BACKLOG_POLL_INTERVAL)
        elif sends or result.ended:
            # More work may follow. A poll at once would only hold up the ack of a quick send.
            self.polled_after_wake_at = asked_at if sends else self.polled_after_wake_at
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
