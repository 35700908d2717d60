"""The worker's loop for messages: it finds actors with pending messages, and has threads run them.

Each step of the loop wakes the messages that have come due, asks the scheduler for the next actors,
commits a *start marker* on each (see `mailbox.start_markers`), and queues them for a pool of
threads. `turn_runner.py` has what those threads do. If no thread has started an actor soon, the
loop removes the marker, so that another worker or a caller can run that actor.
"""

import math
import time
from collections.abc import Collection
from contextlib import nullcontext

from django.db import Error

from django_actors import registry
from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox import start_markers
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.store import polls
from django_actors.mailbox.timers import PAGE_SIZE, wake_due
from django_actors.mailbox.worker_batch import WorkerBatchResult
from django_actors.timing import clock
from django_actors.worker.contended_actors import ContendedActors
from django_actors.worker.loop import LONGEST_RECONNECT_WAIT, Loop
from django_actors.worker.sends import SendLoop
from django_actors.worker.thread_group import ThreadGroup
from django_actors.worker.turn_runner import TurnRunner

#: Seconds after which a marked actor that no thread has started is unmarked.
LONGEST_QUEUE_WAIT = 0.25
#: Seconds after a database outage in which other workers' old start markers do not count as
#: crashes.
GRACE_AFTER_OUTAGE = 4 * LONGEST_RECONNECT_WAIT
#: Seconds between steps while the threads have work.
_BUSY_PAUSE = 0.05
#: Seconds between tries at an actor that someone else has locked. Unlocking sends no notification.
_CONTENDED_PAUSE = 0.1
#: While messages are ready, waking a page of due messages is followed by this many times as long
#: without waking. Otherwise a backlog of due messages would take all of the loop's time.
_REST_AFTER_WAKING = 3


class TurnLoop(Loop):
    """Runs the messages of some actor types, on one database. All times are `time.monotonic()`."""

    name = "messages"
    table = MESSAGE

    def __init__(
        self,
        group: ThreadGroup,
        actor_types: Collection[str],
        threads: int,
        sends: SendLoop | None,
    ) -> None:
        super().__init__(group)
        # A turn may enqueue a delivery, and a send or its ack may enqueue a message. So this loop
        # and the loop for deliveries wake each other.
        self.sends = sends
        if sends:
            sends.on_ack = self.look_once
        self.scheduler = ActorScheduler(actor_types)
        runner = TurnRunner(group, threads, self.scheduler.costs, self._after_commit, self.wake)
        self.pool, self.reruns = runner.pool, runner.reruns
        self.to_unmark, self.unrunnable = runner.to_unmark, runner.unrunnable
        self.contended_actors = ContendedActors(group, threads, self.pool.add)
        group.running_job_listers.append(self._running_turns)
        #: The actor types that a warning has already named as not imported.
        self.unknown_types: set[str] = set()
        #: The actors that someone else had locked. They are skipped until the scheduler has no
        #: other actor or, from the time `retry_contended_at`, until another actor has been marked.
        self.contended: set[Address] = set()
        self.retry_contended_at = 0.0
        #: The actors of the last search from which this worker could mark none.
        self.last_lost: list[Address] = []
        #: True if a message is probably ready, so that the next step need not poll first.
        self.expects_work = True
        #: When to poll next in any case, and when the next scheduled or failed message is due.
        self.next_poll_at, self.next_due_at = 0.0, math.inf
        #: Until then no due message is woken while other messages are ready.
        self.resume_waking_at = 0.0
        #: Seconds to wait if the due messages are locked. It doubles while they stay locked.
        self.pause_while_locked = _BUSY_PAUSE
        #: While the last poll has found due messages to wake, and until the time `busy_until`, the
        #: loop does not count as idle, so that `--burst` does not exit.
        self.has_due_messages = False
        self.busy_until = 0.0
        self.outage_grace_until = 0.0

    def expect_work(self) -> None:
        self.expects_work = True

    def reconnecting(self) -> None:
        """Keep a database outage from looking like a crash, although it ages every start marker.

        This worker removes its own markers, and gives the other workers time to remove theirs.
        """
        self.outage_grace_until = time.monotonic() + GRACE_AFTER_OUTAGE
        marked = {marker.address for marker in self.pool.jobs()}
        self.to_unmark.extend(marked - {*self.to_unmark.copy()})

    def step(self, db: Database) -> float | None:
        stopping = self.group.stopping
        withdrawn = [m.address for m in self.pool.withdraw(0 if stopping else LONGEST_QUEUE_WAIT)]
        self.to_unmark.extend(withdrawn)
        self.scheduler.give_back(withdrawn)
        running = self._running_turns() if stopping else len(self.pool) + len(self.reruns.pool)
        # On SQLite a running turn has the write lock. The resulting errors must not end the loop.
        with db.retrier().ignoring_transient_errors() if running else nullcontext():
            self._unmark(db)
            self.reruns.undo_crash_counts(db)
        if not stopping:
            return self._find_work(db)
        if running:
            return _BUSY_PAUSE
        if self.to_unmark:
            raise Busy("Some actors that this worker has marked are locked.")
        return None

    def close(self) -> None:
        for pool in self.pool, self.reruns.pool, self.contended_actors.pool:
            pool.close()

    def _running_turns(self) -> list[str]:
        """Return the words for the turns that a stopping worker waits for, which are not stuck."""
        marked = [marker.address for marker in self.pool.unstuck_jobs()]
        return [f"A turn of {address}" for address in marked + self.reruns.pool.unstuck_jobs()]

    def _unmark(self, db: Database) -> None:
        # Other threads append meanwhile, and an error must lose no address. So this works on a
        # copy.
        if addresses := list(self.to_unmark.copy()):
            distinct = list(dict.fromkeys(addresses))
            still_marked = start_markers.unmark_actors(db, distinct, self.group.name)
            for _ in addresses:
                self.to_unmark.popleft()
            self.to_unmark.extend(still_marked)

    def _find_work(self, db: Database) -> float:
        """Mark and queue as many actors as the threads can soon start. Return the pause to make."""
        began, room = self.group.ended_work_count, self.pool.free_slots()
        is_poll_due = time.monotonic() >= min(self.next_poll_at, self.next_due_at)
        if room < max(1, self.pool.queued):
            # The threads have enough work. Due messages are still woken, for other workers.
            self.idle_at_count = None
            if is_poll_due and self._poll(db, has_ready=self.expects_work):
                self.expects_work = True
            return _BUSY_PAUSE
        has_ready = expected_work = self.expects_work
        self.expects_work = False
        in_pool = {marker.address for marker in self.pool.jobs()}
        marked_elsewhere = {*self.reruns.pool.jobs(), *self.to_unmark.copy()}
        if is_poll_due or not has_ready or self.group.burst:
            has_ready = self._poll(db, has_ready=has_ready)
        skip = marked_elsewhere | self.contended | self.unrunnable.copy().keys()
        idle_threads = self.pool.size - len(in_pool)
        found = (
            self.scheduler.next_actors(db, room, skip, in_pool, idle_threads) if has_ready else []
        )
        self._warn_of_unknown_types()
        if found:
            self.idle_at_count = None
            some_were_busy = self._mark_and_queue(db, found)
            # A search that found fewer actors than there are idle threads has left none out.
            if len(found) == room or (some_were_busy and len(found) >= idle_threads):
                self.expects_work = True
                return 0
        now = time.monotonic()
        has_actors = found or in_pool or marked_elsewhere or self.contended
        has_work = has_actors or self.has_due_messages or now < self.busy_until
        self.idle_at_count = None if has_work else began
        # Ready messages that this worker cannot run cost a second query in every step.
        queries = 2 if has_ready and not found else 1
        # Only a poll learns of new due times, so a notification must not put the next poll off.
        until = min(self.next_due_at, self.next_poll_at if expected_work else math.inf)
        pause = min(self.next_poll_pause(queries), max(0, until - now))
        if self.contended:
            pause = min(pause, _CONTENDED_PAUSE)
            self.contended.clear()
        return min(pause, _BUSY_PAUSE) if self.pool.queued else pause

    def _warn_of_unknown_types(self) -> None:
        for name in self.scheduler.seen_types - self.unknown_types - registry.actor_types.keys():
            self.unknown_types.add(name)
            logger.warning(
                "Messages for the actor type %r are left for another process: this one has not "
                "imported such a class. Define it, or import it, in an installed app's actors.py.",
                name,
            )

    def _mark_and_queue(self, db: Database, found: list[Address]) -> bool:
        """Mark the actors, and queue them for the threads. Return True if some were busy."""
        now = time.monotonic()
        stale_after = math.inf if now < self.outage_grace_until else start_markers.STALE_AFTER
        try:
            marking = start_markers.mark_actors(db, found, self.group.name, stale_after)
        except Error:
            # With one write lock, the error says nothing about these actors, which keep their
            # place. With row locks, one of them may be the cause, and must not hold up all other
            # actors.
            if db.has_single_writer:
                self.scheduler.give_back(found)
            raise
        self.pool.add(marking.markers)
        # An actor that stays locked is found again and again, and counts as one race.
        if not marking.markers and found != self.last_lost:
            self.last_lost = found
            self.lost_race()
        if marking.markers and now > self.retry_contended_at:
            self.contended.clear()
            self.retry_contended_at = now + _BUSY_PAUSE
        self.contended.update(marking.contended)
        self.contended_actors.record(db, marking.contended)
        return bool(marking.contended)

    def _poll(self, db: Database, *, has_ready: bool) -> bool:
        """Wake the messages that have come due, and return whether any message may be ready.

        If `has_ready` already says so, the database is not asked. That question reads the index
        from its start, where a busy worker leaves the entries of the messages that it has run.
        """
        now = time.monotonic()
        for address, until in self.unrunnable.copy().items():
            if until < now:
                del self.unrunnable[address]
        has_ready, due_at = (
            (True, polls.next_due(db)) if has_ready else polls.ready_and_next_due(db)
        )
        wait = (due_at - clock.due_cutoff(clock.now())).total_seconds() if due_at else math.inf
        self.next_poll_at, self.next_due_at = now + settings.POLL_INTERVAL, now + wait
        pause, self.pause_while_locked = self.pause_while_locked, _BUSY_PAUSE
        self.has_due_messages = wait <= 0
        if not self.has_due_messages:
            return has_ready
        if has_ready and now < self.resume_waking_at:
            self.next_due_at = self.resume_waking_at
            return True
        if woken := wake_due(db):
            rest = (time.monotonic() - now) * _REST_AFTER_WAKING * woken / PAGE_SIZE
            self.resume_waking_at = time.monotonic() + min(rest, settings.POLL_INTERVAL)
            self.group.work_ended()
            return True
        # The due messages are locked, by a transaction that is moving or cancelling them.
        self.next_due_at = now + pause
        self.pause_while_locked = min(2 * pause, settings.POLL_INTERVAL)
        return has_ready

    def _after_commit(self, result: WorkerBatchResult) -> None:
        """Tell both loops about any work that a batch has left. This runs on the batch's thread."""
        if result.retry_at:
            self.next_poll_at = 0
            if result.conflicted:
                # A deadlock is not the message's fault, so even `--burst` waits for the retry.
                wait = (result.retry_at - clock.due_cutoff(clock.now())).total_seconds()
                self.busy_until = max(self.busy_until, time.monotonic() + wait + _BUSY_PAUSE)
        self.group.work_ended()
        if self.sends and result.enqueued_on:
            self.sends.expect_deliveries(result.enqueued_on)
        if self.sends and result.ran_sql:
            self.sends.wake()
