"""Finds actors with mail, marks them, and has a pool of threads run their mailboxes."""

import math
import time
from collections import deque
from collections.abc import Collection
from contextlib import nullcontext
from functools import partial

from django.db import Error

from django_actors import registry
from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.db.connection_state import close_old_connections
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox import start_markers
from django_actors.mailbox.batch import Progress
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.start_markers import Mark
from django_actors.mailbox.store import polls
from django_actors.mailbox.timers import wake_due
from django_actors.mailbox.worker_batch import MarkLost, Overrun, Visit, WorkerRunner
from django_actors.timing import clock
from django_actors.worker.contended_actors import Lines
from django_actors.worker.forks import Forks
from django_actors.worker.isolated_reruns import Trials
from django_actors.worker.loop import LONGEST_RECONNECT_WAIT, Loop
from django_actors.worker.pool import Pool
from django_actors.worker.sends import SendLoop
from django_actors.worker.thread_group import ThreadGroup, limit_name, worker_database

MOST_AHEAD = 200
#: A marked actor that no thread has started on by then is given back, for others to run.
LONGEST_QUEUE_WAIT = 0.25
#: How long to pass over an actor whose next message this process has no code for.
UNRUNNABLE_WAIT = 10.0
#: After an outage, how long other workers get to come back for their marks.
TRUST_AFTER_OUTAGE = 4 * LONGEST_RECONNECT_WAIT
_BUSY_PAUSE = 0.05
#: Nothing says when someone else lets go of an actor.
_CONTENDED_PAUSE = 0.1


class TurnLoop(Loop):
    name = "messages"
    table = MESSAGE

    def __init__(
        self,
        group: ThreadGroup,
        actor_types: Collection[str],
        threads: int,
        sends: SendLoop | None,
        forks: Forks | None,
    ) -> None:
        super().__init__(group)
        self.sends = sends
        if sends:
            sends.on_ack = self.wake
        self.pool: Pool[Mark] = Pool(
            group,
            "turns",
            self._run_mailbox,
            size=threads,
            most_ahead=MOST_AHEAD,
            keep_connections=settings.TURN_TIMEOUT / 2,
            on_idle=self.wake,
        )
        self.trials = Trials(group, threads, forks, self._after_trial, self.wake)
        self.lines = Lines(group, threads, self.pool.add)
        group.at_work.append(self._can_finish)
        self.rotation = ActorScheduler(actor_types)
        #: Marked, and to be given back.
        self.unstarted: deque[Address] = deque()
        self.unknown_types: set[str] = set()
        self.unrunnable: dict[Address, float] = {}
        #: Others had them. They are passed over until the rest has been seen, or other work begun.
        self.contended: set[Address] = set()
        self.retry_contended = 0.0
        self.hinted = True
        self.next_outlook = 0.0
        self.next_due = math.inf
        self.locked_pause = _BUSY_PAUSE
        self.busy_until = self.trusting_until = 0.0

    def wake(self) -> None:
        self.hinted = True
        super().wake()

    def reconnecting(self) -> None:
        """An outage ages every mark, but is no crash. Ours are taken back before others judge."""
        self.trusting_until = time.monotonic() + TRUST_AFTER_OUTAGE
        self.unstarted.extend(
            {mark.address for mark in self.pool.jobs()} - {*self.unstarted.copy()}
        )

    def _can_finish(self) -> bool:
        return self.pool.can_finish() or self.trials.pool.can_finish()

    def step(self, db: Database) -> float | None:
        stopping = self.group.stopping
        withdrawn = [m.address for m in self.pool.withdraw(0 if stopping else LONGEST_QUEUE_WAIT)]
        self.unstarted.extend(withdrawn)
        self.rotation.give_back(withdrawn)
        running = self._can_finish() if stopping else len(self.pool) + len(self.trials.pool)
        # Trouble here must not end the loop while a turn runs, which on SQLite has the write lock.
        with db.retrier().ignoring_transient_errors() if running else nullcontext():
            self._give_back(db)
            self.trials.tidy(db)
        if not stopping:
            return self._look(db)
        if running:
            return _BUSY_PAUSE
        if self.unstarted:
            raise Busy("Some actors that this worker has marked are locked.")
        return None

    def close(self) -> None:
        for pool in self.pool, self.trials, self.lines.pool:
            pool.close()

    def _give_back(self, db: Database) -> None:
        if addresses := list(self.unstarted.copy()):
            locked_elsewhere = start_markers.release(
                db, list(dict.fromkeys(addresses)), self.group.name
            )
            for _ in addresses:
                self.unstarted.popleft()
            self.unstarted.extend(locked_elsewhere)

    def _look(self, db: Database) -> float:
        began, room = self.group.endings, self.pool.room()
        is_time = time.monotonic() >= min(self.next_outlook, self.next_due)
        if room < max(1, self.pool.queued):
            self.idle_since = None
            self.hinted |= is_time and self._outlook(db)
            return _BUSY_PAUSE
        ready, self.hinted = self.hinted, False
        running = {mark.address for mark in self.pool.jobs()}
        aside = {*self.trials.pool.jobs(), *self.unstarted.copy()}
        if is_time or not ready or self.group.burst:
            ready |= self._outlook(db)
        skip = aside | self.contended | self.unrunnable.copy().keys()
        idle_threads = self.pool.size - len(running)
        found = self.rotation.step(db, room, skip, running, idle_threads) if ready else []
        self._name_unknown_types()
        if found:
            self.idle_since = None
            if self._reserve(db, found) or len(found) == room:
                self.hinted = True
                return 0
        now = time.monotonic()
        unfinished = found or running or aside or self.contended or now < self.busy_until
        self.idle_since = None if unfinished else began
        # Mail that this worker cannot run costs a second query in every round.
        pause = min(self.longer_pause(2 if ready and not found else 1), max(0, self.next_due - now))
        if self.contended:
            pause = min(pause, _CONTENDED_PAUSE)
            self.contended.clear()
        return min(pause, _BUSY_PAUSE) if self.pool.queued else pause

    def _name_unknown_types(self) -> None:
        for name in self.rotation.seen - self.unknown_types - registry.actor_types.keys():
            self.unknown_types.add(name)
            logger.warning(
                "Messages for the actor type %r are left for another process: this one has not "
                "imported such a class. Define it, or import it, in an installed app's actors.py.",
                name,
            )

    def _reserve(self, db: Database, found: list[Address]) -> bool:
        """Start on those that can be had. True if some could not, so that there is room left."""
        now = time.monotonic()
        stale_after = math.inf if now < self.trusting_until else start_markers.STALE_AFTER
        try:
            reservation = start_markers.reserve(db, found, self.group.name, stale_after)
        except Error:
            # With row locks, one of these actors may be the cause, and must not hold up the rest.
            if db.has_single_writer:
                self.rotation.give_back(found)
            raise
        self.pool.add(reservation.marks)
        if reservation.marks and now > self.retry_contended:
            self.contended.clear()
            self.retry_contended = now + _BUSY_PAUSE
        self.contended.update(reservation.contended)
        self.lines.refused(db, reservation.contended)
        return bool(reservation.contended)

    def _outlook(self, db: Database) -> bool:
        """Wake what has come due, and say whether any message is ready."""
        now = time.monotonic()
        for address, until in self.unrunnable.copy().items():
            if until < now:
                del self.unrunnable[address]
        ready, due_at = polls.mail_outlook(db)
        wait = (due_at - clock.for_waking(clock.now())).total_seconds() if due_at else math.inf
        self.next_outlook, self.next_due = now + settings.POLL_INTERVAL, now + wait
        pause, self.locked_pause = self.locked_pause, _BUSY_PAUSE
        if wait > 0:
            return ready
        if wake_due(db):
            self.group.work_ended()
            return True
        # What is due is locked, by a transaction that moves or cancels it.
        self.next_due = now + pause
        self.busy_until = max(self.busy_until, self.next_due + _BUSY_PAUSE)
        self.locked_pause = min(2 * pause, settings.POLL_INTERVAL)
        return ready

    def _run_mailbox(self, mark: Mark) -> None:
        db = worker_database(patient=True)
        runner = WorkerRunner(db, mark, self.group.name)
        visit = self._visit(runner)
        while visit.progress is Progress.MORE and runner.sorting_out:
            visit = self._visit(runner)
        if visit.ran and runner.renewed:
            self._go_on(runner.renewed)
        # A thread that stood in line may have marked the actor between two of its trials.
        elif visit.progress is Progress.SUSPECT and mark.address not in self.trials.pool.jobs():
            self.trials.pool.add([mark.address])
        with self.group.watching("A turn thread"):
            close_old_connections()
            db.yield_write_lock()

    def _go_on(self, mark: Mark) -> None:
        # A free thread would start on it before `step` could withdraw it.
        if self.group.stopping:
            self.unstarted.append(mark.address)
        else:
            self.pool.add([mark])

    def _visit(self, runner: WorkerRunner) -> Visit:
        what = f"A turn of {runner.address}"
        try:
            while True:
                with self.group.watching(what), runner.retrier.ignoring_transient_errors():
                    # The wait for a connection, behind a pool or a pooler, is not the turn's time.
                    runner.on_lock = partial(self.group.turn_begins, what)
                    began = time.monotonic()
                    visit = runner.visit()
                    self.rotation.costs.record(runner.address.actor_type, time.monotonic() - began)
                    break
                if not runner.retrier.pause(runner.db.longest_pause):
                    self.unstarted.append(runner.address)
                    return Visit()
        except MarkLost:
            return Visit()
        except Overrun as turn:
            limit = limit_name(runner.allowed.seconds)
            self.group.stop(f"The turn {turn} overran {limit}, and was rolled back.")
            return Visit()
        self._note(runner.address, visit)
        return visit

    def _after_trial(self, address: Address, visit: Visit) -> None:
        if not visit.ran:
            self.unstarted.append(address)
        self._note(address, visit)

    def _note(self, address: Address, visit: Visit) -> None:
        if visit.progress is Progress.UNRUNNABLE:
            logger.warning("%s is left for another process: %s.", address, visit.held_up_by)
            wait = math.inf if self.group.burst else UNRUNNABLE_WAIT
            self.unrunnable[address] = time.monotonic() + wait
        if not visit.ran:
            return
        if visit.retry_at:
            self.next_outlook = 0
            if visit.conflicted:
                # Not the message's fault, so even a burst waits to try it again.
                wait = (visit.retry_at - clock.for_waking(clock.now())).total_seconds()
                self.busy_until = max(self.busy_until, time.monotonic() + wait + _BUSY_PAUSE)
        self.group.work_ended()
        if self.sends and visit.used_connection:
            self.sends.wake()
