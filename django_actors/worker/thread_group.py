"""What a worker's threads share: whether to stop, what has failed, and which threads are stuck.

All the threads that serve one database form a `ThreadGroup`, and every loop and pool is handed its
group. If one thread fails, the whole group stops. The groups of a process share a `ProcessState`.

Python cannot interrupt a thread, so the worker can only notice that a thread is stuck, and stop.
A thread does its queries and turns inside `with group.under_watchdog(...)`, which records a
deadline. The *watchdog*, on the main thread (`process.py`), keeps asking for `stuck_threads`.

A *job* is work that runs the project's code: a batch of an actor's turns, or a channel's send.
"""

import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django.db import connections

from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.db.connection_pools import leave_connection_pools
from django_actors.logs import worker_logger as logger
from django_actors.routing import RoutingScope, routed_to
from django_actors.worker.process_state import ProcessState

#: A thread that waits for the database counts as stuck after `TURN_TIMEOUT` plus this many seconds.
#: In a stopping worker, it counts as stuck this many seconds after the last turn has ended.
DATABASE_WAIT_MARGIN = 10.0
#: Seconds by which a turn may pass its time-out before it counts as stuck. A turn that returns
#: within them is simply rolled back.
WATCHDOG_SLACK = 1.0
#: Seconds for which a loop retries a query that meets a lock, before its step fails.
_LOOP_RETRY_TIMEOUT = 0.25


def new_worker_name() -> str:
    """Return a unique name for a worker, which it writes in its heartbeat and on work it takes."""
    return f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(4)}"


def turn_timeout_name(seconds: float) -> str:
    """Return the name of the option that gave a turn this time-out, for use in an error message."""
    return "TURN_TIMEOUT" if seconds == settings.TURN_TIMEOUT else "its turn_timeout"


@dataclass(slots=True)
class WatchedBlock:
    """A block of code that a thread is running under the watchdog. Times are `time.monotonic()`."""

    #: What the worker reports if the thread gets stuck in the block.
    failure_text: str
    #: The thread is stuck if it is still in the block at this time.
    deadline: float
    #: Since when the thread has been waiting for the database, or None while it runs a turn.
    waiting_since: float | None

    def turn_begins(self, what: str, seconds: float) -> None:
        """Record that the thread now runs the turn that `what` names, which may take that long."""
        timeout_name = turn_timeout_name(seconds)
        self.failure_text = f"{what} outlasted {timeout_name}, and a thread cannot be stopped."
        self.deadline, self.waiting_since = time.monotonic() + seconds + WATCHDOG_SLACK, None


class ThreadGroup:
    """The threads that serve the database `alias`, under the worker name `name`."""

    def __init__(self, alias: str, name: str, process: ProcessState) -> None:
        self.alias = alias
        self.name = name
        self.process = process
        self.burst = process.burst
        self.hard_timeout = process.hard_timeout
        #: Once this is true, the loops take no new work, and end when their jobs have.
        self.stopping = False
        #: A sentence about the first failure, or None if nothing has failed.
        self.failure: str | None = None
        #: Whether that failure is a job that does not return. Only ending the process stops it.
        self.has_stuck_job = False
        #: The threads that a stopping worker waits for. These are the loops' threads, and each loop
        #: in turn waits for the jobs in its pools.
        self.awaited_threads: list[threading.Thread] = []
        #: A loop that has jobs adds a function here, which names those that are still running.
        self.running_job_listers: list[Callable[[], list[str]]] = []
        #: The functions to call when another group replaces this one, which has failed.
        self.on_abandon: list[Callable[[], None]] = []
        self._all_threads: list[threading.Thread] = []
        self._stop_callbacks: list[Callable[[], None]] = []
        #: The innermost `under_watchdog` block of each thread that is in one.
        self._watched: dict[threading.Thread, WatchedBlock] = {}
        #: Infinity until the group stops. Then the time of the stop, or the last time since then
        #: that a turn was seen running.
        self._ready_to_exit_since = math.inf

    # Starting and stopping

    def start(
        self,
        name: str,
        target: Callable[[], None],
        *,
        awaited: bool = True,
        uses_connection_pool: bool = False,
    ) -> None:
        """Run `target` on a new daemon thread, with the library routed to the group's database.

        A stopping worker waits for the thread only if it is `awaited`. Only the threads for sends
        use Django's connection pool, so that sends which take all of it hold up nothing else.
        """

        def run() -> None:
            with self.stopping_if_it_raises(name), routed_to(self.alias, RoutingScope.LIBRARY):
                try:
                    if not uses_connection_pool:
                        leave_connection_pools()
                    target()
                finally:
                    connections.close_all()

        thread = threading.Thread(target=run, name=f"actors-{name}", daemon=True)
        thread.start()
        self._all_threads.append(thread)
        if awaited:
            self.awaited_threads.append(thread)

    @contextmanager
    def stopping_if_it_raises(self, thread_name: str) -> Iterator[None]:
        """Log an exception from the block, and stop the whole group.

        A worker that went on without one of its threads would look healthy and leave work undone.
        """
        try:
            yield
        except BaseException as error:
            logger.exception("The worker's %s thread failed.", thread_name)
            self.stop(f"Its {thread_name} thread raised {type(error).__name__}.")

    def on_stop(self, callback: Callable[[], None]) -> None:
        """Have `stop` call the callback, which should wake a sleeping thread."""
        self._stop_callbacks.append(callback)

    def stop(self, failure: str | None = None, *, by_stuck_job: bool = False) -> None:
        """Tell the threads to finish their work and end, without waiting for them.

        `failure` is a sentence about what went wrong, and `by_stuck_job` says that the cause is a
        job that does not return. Only the first failure is kept.
        """
        if by_stuck_job and not self.failure:
            self.has_stuck_job = True
        self.failure = self.failure or failure
        self._ready_to_exit_since = min(self._ready_to_exit_since, time.monotonic())
        self.stopping = True
        for callback in self._stop_callbacks:
            callback()

    @property
    def has_threads(self) -> bool:
        """True while any thread of the group is alive, even a stuck one."""
        return any(thread.is_alive() for thread in self._all_threads)

    def running_jobs(self) -> list[str]:
        """Return the words for each running job that a stopping worker waits for."""
        return [job for list_jobs in self.running_job_listers for job in list_jobs()]

    # Telling when a worker with `--burst` has run out of work

    @property
    def ended_work_count(self) -> int:
        """A number that changes at each `work_ended` in the process. `Loop.idle` relies on it."""
        return self.process.ended_work_count

    def work_ended(self) -> None:
        """Record that something has happened which may have made more work due."""
        self.process.ended_work_count = next(self.process.counter)

    # The watchdog

    @contextmanager
    def under_watchdog(self, who: str) -> Iterator[WatchedBlock]:
        """Have the watchdog stop the group if this thread stays in the block for too long.

        The thread counts as waiting for the database until it calls `turn_begins`. `who` names the
        thread in the failure's text. The time spent in a nested block does not count against the
        outer block.
        """
        thread = threading.current_thread()
        outer = self._watched.get(thread)
        started = time.monotonic()
        deadline = started + settings.TURN_TIMEOUT + DATABASE_WAIT_MARGIN
        block = WatchedBlock(f"{who}'s wait for the database got no answer.", deadline, started)
        self._watched[thread] = block
        try:
            yield block
        finally:
            self.hard_timeout.turn_ended()
            if outer:
                now = time.monotonic()
                extended = outer.deadline + now - started
                self._watched[thread] = WatchedBlock(outer.failure_text, extended, now)
            else:
                del self._watched[thread]

    def turn_begins(self, what: str, seconds: float) -> None:
        """Give this thread's `under_watchdog` block that long from now, for the turn `what`."""
        self._watched[threading.current_thread()].turn_begins(what, seconds)
        self.hard_timeout.turn_begins(seconds)

    def stuck_threads(self) -> dict[threading.Thread, WatchedBlock]:
        """Return each thread that is past its deadline, with the block that it is stuck in.

        A stopping worker should exit soon, so it gives a wait for the database only
        `DATABASE_WAIT_MARGIN` seconds.
        """
        now, watched = time.monotonic(), self._watched.copy()
        if self.stopping and any(
            block.waiting_since is None and now < block.deadline for block in watched.values()
        ):
            # Those seconds start when no turn is running. A running turn may hold the very lock,
            # or the pooler's very connection, that the other threads are waiting for.
            self._ready_to_exit_since = now
        stuck = {}
        for thread, block in watched.items():
            delays_exit_since = max(block.waiting_since or math.inf, self._ready_to_exit_since)
            if now > block.deadline or now > delays_exit_since + DATABASE_WAIT_MARGIN:
                stuck[thread] = block
        return stuck

    @property
    def is_database_unresponsive(self) -> bool:
        """True if some thread has been waiting for the database for unusually long.

        The limit is short enough to be reached before a job that waits for the same database
        counts as stuck. The watchdog can then blame the database instead of the job.
        """
        cutoff = time.monotonic() - min(settings.TURN_TIMEOUT, DATABASE_WAIT_MARGIN) / 2
        blocks = self._watched.copy().values()
        return any((block.waiting_since or math.inf) < cutoff for block in blocks)


def worker_database(*, long_retries: bool = False) -> Database:
    """Return this thread's `Database`, with a worker's time limits set on it.

    The server is told to end a transaction that stays idle for `TURN_TIMEOUT`, so that a frozen
    worker cannot keep its locks. A query that meets a lock is retried only briefly, because a loop
    has other work to do. A job passes `long_retries=True` to retry for `CALL_TIMEOUT` instead.
    """
    db = database()
    db.idle_timeout = settings.TURN_TIMEOUT
    db.retry_timeout = None if long_retries else _LOOP_RETRY_TIMEOUT
    return db
