"""Finds actors with mail, marks them, and has a pool of threads run their mailboxes."""

import math
import time
from collections import deque
from contextlib import nullcontext
from functools import partial

from django_actors.conf import settings
from django_actors.db import Busy, Database, polls
from django_actors.db.rows import MESSAGE
from django_actors.identifiers import Address
from django_actors.services.messages import crashes
from django_actors.services.messages.crashes import MarkLost, Overrun, SuspectRunner, WorkerRunner
from django_actors.services.messages.rotation import Rotation
from django_actors.services.messages.run import Batch, Progress
from django_actors.services.messages.timers import wake_due
from django_actors.timing import clock
from django_actors.worker.crew import Crew, logger, tidy_connections, worker_database
from django_actors.worker.loop import Loop
from django_actors.worker.pool import Pool
from django_actors.worker.sends import SendLoop
from django_actors.worker.suspects import Suspects

MOST_AHEAD = 200
#: A marked actor that no thread has started on by then is given back, for others to run.
LONGEST_QUEUE_WAIT = 0.25
#: How long to pass over an actor whose next message this process has no code for.
UNRUNNABLE_WAIT = 10.0
_BUSY_PAUSE = 0.05
_WATCHDOG_SLACK = 1.0


class TurnLoop(Loop):
    name = "messages"
    table = MESSAGE

    def __init__(self, crew: Crew, threads: int, sends: SendLoop | None) -> None:
        super().__init__(crew)
        self.sends = sends
        if sends:
            sends.on_ack = self.wake
        self.pool: Pool[Address] = Pool(
            crew,
            "turns",
            self._run_mailbox,
            size=threads,
            most_ahead=MOST_AHEAD,
            keep_connections=settings.TURN_TIMEOUT / 2,
            on_idle=self.wake,
        )
        crew.at_work.append(self.pool.can_finish)
        self.rotation = Rotation()
        #: Marked, and to be given back.
        self.unstarted: deque[Address] = deque()
        self.suspects = Suspects()
        #: Suspects whose charge is still to be taken back.
        self.innocent: list[SuspectRunner] = []
        self.passed_over: dict[Address, float] = {}
        self.hinted = True
        self.next_outlook = 0.0
        self.next_due = math.inf
        self.locked_pause = _BUSY_PAUSE
        self.busy_until = 0.0
        self.round_began = 0
        self.round_found = self.round_contended = False

    def wake(self) -> None:
        self.hinted = True
        super().wake()

    def step(self, db: Database) -> float | None:
        stopping = self.crew.stopping
        self.crew.wants_solitude = self.suspects.want_solitude() and not stopping
        clearing = self.crew.wants_solitude and (not self.sends or self.sends.stands_still())
        self.unstarted.extend(self.pool.withdraw(0 if stopping or clearing else LONGEST_QUEUE_WAIT))
        running = self.pool.can_finish() if stopping else len(self.pool)
        # Trouble here must not end the loop while a turn runs, which on SQLite has the write lock.
        with db.tries().passing_over_trouble() if running else nullcontext():
            self._give_back(db)
            while self.innocent:
                self.innocent[-1].acquit()
                self.innocent.pop()
        if (stopping or clearing) and running:
            return _BUSY_PAUSE
        if stopping:
            if self.unstarted:
                raise Busy("Some actors that this worker has marked are locked.")
            self.pool.close()
            return None
        if clearing:
            self._run_suspect(db)
            return 0
        room = self.pool.room()
        if room < max(1, self.pool.queued):
            return _BUSY_PAUSE
        return self._look(db, room)

    def _give_back(self, db: Database) -> None:
        if addresses := list(self.unstarted.copy()):
            locked_elsewhere = crashes.release(db, addresses, self.crew.name)
            for _ in addresses:
                self.unstarted.popleft()
            self.unstarted.extend(locked_elsewhere)

    def _look(self, db: Database, room: int) -> float:
        if self.rotation.at_start:
            self.round_began = self.crew.endings
            self.round_found = self.round_contended = False
        hinted, self.hinted = self.hinted, False
        held = {*self.pool.jobs(), *self.suspects.queue.copy(), *self.unstarted.copy()}
        self.round_found |= bool(held)
        ready = hinted or not self.rotation.at_start
        if (
            not ready
            or self.crew.burst
            or time.monotonic() >= min(self.next_outlook, self.next_due)
        ):
            ready |= self._outlook(db)
        found = ready and self.rotation.step(db, room, lambda a: a in held or a in self.passed_over)
        if found:
            # The round has moved past them, and must not count as empty if this fails.
            contended, self.round_contended = self.round_contended, True
            reservation = crashes.reserve(db, found, self.crew.name)
            self.pool.add(reservation.marked)
            self.round_found |= bool(reservation.marked)
            self.round_contended = contended or reservation.contended
        if not self.rotation.at_start:
            return 0
        # Mail that this worker cannot run costs a second query in every round.
        return self._end_round(queries=2 if ready and not found else 1)

    def _outlook(self, db: Database) -> bool:
        """Wake what has come due, and say whether any message is ready."""
        now = time.monotonic()
        for address, until in self.passed_over.copy().items():
            if until < now:
                del self.passed_over[address]
        ready, due_at = polls.mail_outlook(db)
        wait = (due_at - clock.now()).total_seconds() if due_at else math.inf
        self.next_outlook, self.next_due = now + settings.POLL_INTERVAL, now + wait
        pause, self.locked_pause = self.locked_pause, _BUSY_PAUSE
        if wait > 0:
            return ready
        if wake_due(db):
            self.round_found = True
            return True
        # What is due belongs to locked actors.
        self.round_contended, self.next_due = True, now + pause
        self.locked_pause = min(2 * pause, settings.POLL_INTERVAL)
        return ready

    def _end_round(self, *, queries: int) -> float:
        now = time.monotonic()
        unfinished = self.round_found or self.round_contended or now < self.busy_until
        self.idle_since = None if unfinished else self.round_began
        pause = min(self.longer_pause(queries), max(0, self.next_due - now))
        return min(pause, _BUSY_PAUSE) if self.pool.queued or self.crew.wants_solitude else pause

    def _run_mailbox(self, address: Address) -> None:
        db = worker_database(patient=True)
        runner = WorkerRunner(db, address, self.crew.name)
        batch = self._commit(runner)
        while batch.moves and runner.sorting_out:
            batch = self._commit(runner)
        if batch.progress is Progress.SUSPECT:
            self.suspects.queue.append(address)
        with self.crew.watching("A turn thread"):
            tidy_connections()
            db.rest()

    def _run_suspect(self, db: Database) -> None:
        address = self.suspects.take()
        if not crashes.reserve(db, [address], self.crew.name).marked:
            return
        runner, batch = SuspectRunner(db, address, self.crew.name), Batch()
        try:
            db.retrying(runner.charge)
            batch = self._commit(runner)
        except MarkLost:
            return
        finally:
            if runner.charged and not batch.attempts and runner.allowed.remaining:
                # It neither died nor hung, yet no commit has taken its charge back.
                self.innocent.append(runner)
        if batch.progress is Progress.MORE and runner.charged:
            self.suspects.queue.appendleft(address)
        self.hinted = True

    def _commit(self, runner: WorkerRunner) -> Batch:
        what, limit = f"A turn of {runner.address}", settings.TURN_TIMEOUT + _WATCHDOG_SLACK
        try:
            while True:
                with self.crew.watching(what) as watch, runner.tries.passing_over_trouble():
                    # The wait for a connection, behind a pool or a pooler, is not the turn's time.
                    runner.on_lock = partial(watch.turn_begins, what, limit)
                    batch = runner.run_mailbox()
                    break
                if not runner.tries.pause(runner.db.longest_pause):
                    self.unstarted.append(runner.address)
                    return Batch()
        except MarkLost:
            return Batch()
        except Overrun as turn:
            self.crew.stop(f"The turn {turn} overran TURN_TIMEOUT, and was rolled back.")
            return Batch()
        self._note(runner, batch)
        return batch

    def _note(self, runner: WorkerRunner, batch: Batch) -> None:
        if batch.progress is Progress.UNRUNNABLE:
            logger.warning("%s is left for another process: %s.", runner.address, batch.held_up_by)
            wait = math.inf if self.crew.burst else UNRUNNABLE_WAIT
            self.passed_over[runner.address] = time.monotonic() + wait
        if not batch.attempts:
            return
        last = batch.attempts[-1]
        if last.retry_at:
            self.next_outlook = 0
            if last.conflicted:
                # Not the message's fault, so even a burst waits to try it again.
                wait = (last.retry_at - clock.now()).total_seconds()
                self.busy_until = max(self.busy_until, time.monotonic() + wait + _BUSY_PAUSE)
        self.crew.work_ended()
        if self.sends and runner.used_connection:
            self.sends.wake()
