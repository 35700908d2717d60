"""What the threads that serve one database share: when to stop, and who is stuck."""

import itertools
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
from django_actors.logs import worker_logger as logger
from django_actors.routing import RoutingScope, routed_to
from django_actors.worker.hard_timeout import HardTimeout
from django_actors.worker.suspect_lock import SuspectLock

#: A wait for the database may last this much longer than `TURN_TIMEOUT`, or than a stopping
#: worker's last turn, before the database counts as silent.
SILENCE_ALLOWANCE = 10.0
#: A turn that ends this little too late is rolled back, and need not be taken for stuck.
WATCHDOG_SLACK = 1.0


def limit_name(seconds: float) -> str:
    return "TURN_TIMEOUT" if seconds == settings.TURN_TIMEOUT else "its turn_timeout"


@dataclass(slots=True)
class Watch:
    """A thread is stuck if it is still in the watched block at `limit`."""

    complaint: str
    limit: float
    #: It only waits for the database, which a stopping worker has less patience for.
    waiting_since: float | None = None

    def allow(self, what: str, seconds: float) -> None:
        self.complaint = f"{what} outlasted {limit_name(seconds)}, and a thread cannot be stopped."
        self.limit, self.waiting_since = time.monotonic() + seconds + WATCHDOG_SLACK, None


def new_name() -> str:
    return f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(4)}"


class Shared:
    """What all the crews of a process have in common."""

    def __init__(self, burst: bool) -> None:
        self.burst = burst
        #: How often work has ended. Each time may have made more, on any database.
        self.endings = 0
        self.counter = itertools.count(1)
        self.hard_timeout = HardTimeout()
        self.suspect_lock = SuspectLock()


class ThreadGroup:
    def __init__(self, alias: str, name: str, shared: Shared) -> None:
        self.alias, self.name, self._shared = alias, name, shared
        self.burst, self.hard_timeout, self.suspect_lock = (
            shared.burst,
            shared.hard_timeout,
            shared.suspect_lock,
        )
        self.stopping = False
        self.failure: str | None = None
        #: The project's code keeps a thread, which only the end of the process can take from it.
        self.has_stuck_job = False
        self._all_threads: list[threading.Thread] = []
        #: Those that are waited for.
        self.threads: list[threading.Thread] = []
        self._on_stop: list[Callable[[], None]] = []
        #: Each says whether jobs are running that a stopping worker waits for.
        self.at_work: list[Callable[[], bool]] = []
        self._watched: dict[threading.Thread, Watch] = {}
        self._impatient_since = math.inf

    def start(self, name: str, target: Callable[[], None], *, awaited: bool = True) -> None:
        """Whatever a thread lets escape stops the crew, which never does part of its job."""

        def run() -> None:
            try:
                with routed_to(self.alias, RoutingScope.LIBRARY):
                    target()
            except BaseException as error:
                logger.exception("The worker's %s thread failed.", name)
                self.stop(f"Its {name} thread raised {type(error).__name__}.")
            finally:
                connections.close_all()

        thread = threading.Thread(target=run, name=f"actors-{name}", daemon=True)
        thread.start()
        self._all_threads.append(thread)
        if awaited:
            self.threads.append(thread)

    @property
    def has_threads(self) -> bool:
        return any(thread.is_alive() for thread in self._all_threads)

    @property
    def endings(self) -> int:
        return self._shared.endings

    def work_ended(self) -> None:
        self._shared.endings = next(self._shared.counter)

    def on_stop(self, wake: Callable[[], None]) -> None:
        self._on_stop.append(wake)

    def stop(self, failure: str | None = None, *, by_stuck_job: bool = False) -> None:
        self.has_stuck_job |= by_stuck_job and not self.failure
        self.failure = self.failure or failure
        self._impatient_since = min(self._impatient_since, time.monotonic())
        self.stopping = True
        for wake in self._on_stop:
            wake()

    def turn_begins(self, what: str, seconds: float) -> None:
        """From here on, the block that this thread is watched in has that long."""
        self._watched[threading.current_thread()].allow(what, seconds)
        self.hard_timeout.allow(seconds)

    @contextmanager
    def watching(self, who: str) -> Iterator[Watch]:
        """The watchdog stops the worker if this block outlasts its time. Inner blocks take over."""
        thread = threading.current_thread()
        outer = self._watched.get(thread)
        started = time.monotonic()
        limit = started + settings.TURN_TIMEOUT + SILENCE_ALLOWANCE
        watch = Watch(f"{who}'s wait for the database got no answer.", limit, started)
        self._watched[thread] = watch
        try:
            yield watch
        finally:
            self.hard_timeout.allow(0)
            if outer:
                now = time.monotonic()
                self._watched[thread] = Watch(outer.complaint, outer.limit + now - started, now)
            else:
                del self._watched[thread]

    def stuck(self) -> dict[threading.Thread, Watch]:
        now, watched = time.monotonic(), self._watched.copy()
        if self.stopping and any(not w.waiting_since and now < w.limit for w in watched.values()):
            # Behind a pool, a running turn may have the connection that the others wait for.
            self._impatient_since = now
        return {
            thread: watch
            for thread, watch in watched.items()
            if now > watch.limit
            or now > max(watch.waiting_since or math.inf, self._impatient_since) + SILENCE_ALLOWANCE
        }

    @property
    def is_silent(self) -> bool:
        """Whether some thread has long been waiting for the database."""
        since = time.monotonic() - min(settings.TURN_TIMEOUT, SILENCE_ALLOWANCE) / 2
        return any((w.waiting_since or math.inf) < since for w in self._watched.copy().values())

    @property
    def working(self) -> bool:
        return any(check() for check in self.at_work)


def worker_database(*, patient: bool = False) -> Database:
    db = database()
    db.idle_limit, db.patience = settings.TURN_TIMEOUT, None if patient else 0.25
    return db


def leave_connection_pool() -> None:
    """Give this thread a connection of its own, so that jobs which fill the pool cannot stop it."""
    connection = database().connection
    options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
