import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect
from collections import deque
from contextlib import closing

from django.db import Error

from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.db.connection_state import close_old_connections
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.timing import clock
from django_actors.timing.backoff import backoff
from django_actors.worker.thread_group import ThreadGroup, leave_connection_pool, worker_database

LONGEST_RECONNECT_WAIT = 0.5
_COMPLAIN_EVERY = 10
SHORTEST_PAUSE = 0.004
_TRIES_WHILE_STOPPING = 5
_PAUSE_WHILE_CLOCK_SETTLES = 0.1


class Loop(ABC):
    """A thread that takes short steps, and outlives a database that is locked or away."""

    name: str
    #: The table whose hints wake it.
    table: str | None = None

    def __init__(self, group: ThreadGroup) -> None:
        self.group = group
        self.woken = threading.Event()
        #: The crew's `endings` before this loop last found nothing to do.
        self.idle_since: int | None = None
        self._pause = SHORTEST_PAUSE
        group.on_stop(self.woken.set)

    @property
    def idle(self) -> bool:
        """Nothing was due when it last looked, and no work has ended since."""
        return self.idle_since == self.group.endings

    def start(self) -> None:
        self.group.start(self.name, self._run)

    def wake(self) -> None:
        self._pause = SHORTEST_PAUSE
        self.woken.set()

    def longer_pause(self, queries: int = 1) -> float:
        """Work comes in runs, so look again soon at first, and then once a `POLL_INTERVAL`."""
        pause = min(self._pause, settings.POLL_INTERVAL * queries)
        self._pause = pause * 2
        return pause

    @abstractmethod
    def step(self, db: Database) -> float | None:
        """Give the seconds until the next step, or None when the loop has ended."""

    def close(self) -> None:  # noqa: B027
        """Called when the loop has ended, also if it failed."""

    def _run(self) -> None:
        leave_connection_pool()
        with closing(self):
            self._keep_stepping()

    def _keep_stepping(self) -> None:
        db, failures, tries_left = worker_database(), 0, _TRIES_WHILE_STOPPING
        while True:
            self.woken.clear()
            try:
                with self.group.watching(f"Its {self.name} loop"):
                    pause = self._step_unless_clock_jumped(db)
                    close_old_connections()
                    db.yield_write_lock()
            except (Busy, ActorBusy, Error) as error:
                if isinstance(error, Error) and not db.recover(error):
                    raise
                self.idle_since, failures = None, failures + 1
                # Running jobs are waited for, and on SQLite one of them may be what has the lock.
                tries_left -= self._in_a_hurry()
                if not tries_left:
                    return
                self._back_off(db, error, failures)
                continue
            if pause is None:
                return
            failures = 0
            self.woken.wait(pause)

    def _step_unless_clock_jumped(self, db: Database) -> float | None:
        if self.group.stopping or clock.is_settled(db):
            return self.step(db)
        self.idle_since = None
        return _PAUSE_WHILE_CLOCK_SETTLES

    def _in_a_hurry(self) -> bool:
        return self.group.stopping and not self.group.working

    def _back_off(self, db: Database, error: Exception, failures: int) -> None:
        if not db.is_lost_connection(error):
            time.sleep(db.longest_pause)
            return
        if failures % _COMPLAIN_EVERY == 2:
            logger.warning(
                "The %s loop cannot reach the database %r: %s", self.name, db.alias, error
            )
        until = time.monotonic() + backoff(failures, 0.05, LONGEST_RECONNECT_WAIT)
        time.sleep(0.02)
        while not self._in_a_hurry() and time.monotonic() < until:
            time.sleep(0.02)
        self.reconnecting()

    def reconnecting(self) -> None:  # noqa: B027
        """Called before each step that follows a lost connection."""


class Pace:
    """How many jobs have ended just now, which is how many more may be taken on in advance."""

    SECONDS = 0.1

    def __init__(self, most: int) -> None:
        self.ended: deque[float] = deque(maxlen=most)

    def record(self) -> None:
        self.ended.append(time.monotonic())

    def recent(self) -> int:
        return self._since(time.monotonic() - self.SECONDS)

    def latest(self) -> int:
        """What `recent` was as the last job ended."""
        return self._since(self.ended[-1] - self.SECONDS) if self.ended else 0

    def _since(self, moment: float) -> int:
        ended = self.ended.copy()
        return len(ended) - bisect(ended, moment)
