"""Create and start the loops with which a worker serves one database.

`WorkerProcess` (`process.py`) has one `DatabaseWorker` for each database. Two database workers
share no thread, so a slow or unreachable database delays no other. `worker/__init__.py` lists the
threads.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from django_actors.db import Database, database
from django_actors.db.listener import listen_for_notifications
from django_actors.logs import worker_logger as logger
from django_actors.operating.schema import refusal_of_worker
from django_actors.registry import Channel, schedules
from django_actors.worker.loop import Loop
from django_actors.worker.maintenance import MaintenanceLoop
from django_actors.worker.schedules import ScheduleLoop
from django_actors.worker.sends import SendLoop
from django_actors.worker.thread_group import ThreadGroup
from django_actors.worker.turns import TurnLoop


@dataclass(frozen=True, slots=True)
class WorkerOptions:
    """Which work a worker does, as the options of `actors_worker` chose."""

    #: How many actors may run at once on each database.
    threads: int
    #: The names of the actor types whose messages the worker runs. May be empty.
    actor_types: Sequence[str]
    #: The channels whose deliveries the worker sends. May be empty.
    channels: Sequence[Channel]


class DatabaseWorker:
    """The loops that serve one database. To stop them, call `group.stop()`; they cannot restart."""

    def __init__(self, group: ThreadGroup, options: WorkerOptions) -> None:
        self.group = group
        self.created_at = time.monotonic()
        self.has_started = False
        self._has_single_writer = database(group.alias).has_single_writer
        # Where one transaction writes at a time, as on SQLite, more turn threads would only wait.
        threads = 1 if self._has_single_writer else options.threads
        types, channels = options.actor_types, options.channels
        sends = SendLoop(group, channels) if channels else None
        turns = TurnLoop(group, set(types), threads, sends) if types else None
        #: The loops that look for messages and deliveries, and are woken when there are new ones.
        self._work_loops: list[Loop] = [loop for loop in (turns, sends) if loop]
        names = [channel.name for channel in channels]
        maintenance = MaintenanceLoop(group, types, names, self._work_loops)
        self._loops = [*self._work_loops, maintenance]
        if declared := schedules.runnable_schedules(group.alias):
            self._loops.append(ScheduleLoop(group, declared, self._work_loops))

    def start(self) -> None:
        """Start the threads. The caller has checked that the database is fit to work on."""
        self.has_started = True
        for loop in self._loops:
            loop.start()
        self.group.start("listener", self._listen, awaited=False)

    def check_database_and_start(self) -> None:
        """Start the threads once the database has passed its checks, or else stop the group.

        This returns at once. The checks run on a thread, because the database may be unreachable.
        """
        _StartupLoop(self).start()

    @property
    def is_running(self) -> bool:
        """True while there is a loop's thread to wait for: one that is alive and not stuck."""
        stuck = self.group.stuck_threads()
        return any(
            thread.is_alive() and thread not in stuck for thread in self.group.awaited_threads
        )

    @property
    def is_idle(self) -> bool:
        """True if no loop has anything left to do, so that a worker with `--burst` may exit."""
        return all(loop.idle for loop in self._loops)

    def stop_if_stuck(self) -> None:
        """Stop the group if a thread has passed its time limit. This is the watchdog's check."""
        group = self.group
        for block in group.stuck_threads().values():
            is_waiting = block.waiting_since or group.is_database_unresponsive
            # Only a database server can stop answering. A thread that waits for SQLite is really
            # waiting for a job that holds the write lock.
            blames_database = is_waiting and not self._has_single_writer
            group.stop(block.failure_text, by_stuck_job=not blames_database)

    def _listen(self) -> None:
        group = self.group
        listen_for_notifications(
            group.alias, self._notify_loop_of, lambda: group.stopping, logger, may_probe=True
        )

    def _notify_loop_of(self, table: str) -> None:
        for loop in self._work_loops:
            if loop.table == table:
                loop.notify()


class _StartupLoop(Loop):
    """Waits until the database answers, checks its migrations and settings, and starts the work.

    It takes a single step. Being a `Loop` has that step retried while the database is unreachable.
    """

    name = "startup"

    def __init__(self, worker: DatabaseWorker) -> None:
        super().__init__(worker.group)
        self.worker = worker

    def step(self, db: Database) -> None:
        if self.group.stopping:
            return
        if reason := refusal_of_worker(db):
            self.group.stop(reason)
        else:
            self.worker.start()

    def reconnecting(self) -> None:
        """With `--burst`, report an unreachable database instead of waiting for it."""
        if self.group.burst:
            self.group.stop(f"The database {self.group.alias!r} cannot be reached.")
