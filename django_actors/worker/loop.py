"""The base class of a worker's polling loops, such as those for messages and for deliveries.

A loop is a thread that calls its `step` method again and again, and sleeps in between. This module
has what all loops share: sleeping until woken, retrying while the database is locked or
unreachable, and running each step under the watchdog, which stops the worker if a step hangs (see
`thread_group.py`). `database_worker.py` creates the loops.
"""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import closing

from django.db import Error

from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.db.connection_state import clean_up_connections
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.timing import clock
from django_actors.timing.backoff import backoff
from django_actors.worker.thread_group import ThreadGroup, worker_database

#: The seconds between attempts to reconnect start at the first value, and double up to the second.
_FIRST_RECONNECT_WAIT, LONGEST_RECONNECT_WAIT = 0.05, 0.5
#: While a loop waits to reconnect, it checks after this many seconds whether it should end.
_STOP_CHECK_INTERVAL = 0.02
#: An unreachable database is logged once for this many failed steps in a row.
_FAILURES_PER_WARNING = 10
#: Seconds between polls just after a loop was woken.
_SHORTEST_POLL_PAUSE = 0.004
#: After losing this many races in a row, a loop acts on a notification that many seconds late.
#: The delay is longer than `NOTIFY_INTERVAL`, so that one look also serves the repeat.
RACES_BEFORE_DELAY, _NOTIFICATION_DELAY = 3, 0.05
#: When a stopping worker has no job left running, a loop gives up after this many failed steps.
_ATTEMPTS_WHILE_STOPPING = 5
#: Seconds between checks of whether the database's clock can be trusted again after a jump.
_PAUSE_WHILE_CLOCK_SETTLES = 0.1


class Loop(ABC):
    """A thread that repeats a short `step`, and survives a database that is locked or unreachable.

    Any other exception from `step` stops the whole thread group.
    """

    #: The thread's name, which also appears in logs and error messages.
    name: str
    #: A notification from the database that names this table calls `notify`.
    table: str | None = None

    def __init__(self, group: ThreadGroup) -> None:
        self.group = group
        #: Setting this event ends the sleep between two steps.
        self.woken = threading.Event()
        #: What `group.ended_work_count` was just before the loop last found nothing to do, or None
        #: if the loop has work. A subclass sets it in `step`.
        self.idle_at_count: int | None = None
        self._poll_pause = _SHORTEST_POLL_PAUSE
        self._lost_races = 0
        self._is_look_delayed = False
        self.has_ended = False
        group.on_stop(self.woken.set)

    @property
    def idle(self) -> bool:
        """True if the last poll found nothing due, and no work has ended since then.

        Work that ends may have enqueued more. With `--burst`, a worker exits when all its loops are
        idle.
        """
        return self.idle_at_count == self.group.ended_work_count

    def start(self) -> None:
        self.group.start(self.name, self._run)

    def wake(self) -> None:
        """Take the next step at once, and then poll quickly. Any thread may call this."""
        self._poll_pause, self._lost_races = _SHORTEST_POLL_PAUSE, 0
        self.look_once()

    def notify(self) -> None:
        """Look for work once, because the table has new rows. The listener's thread calls this.

        Every worker hears of the same rows, and only one gets them. So no quick polls follow, and
        a loop that keeps losing that race lets the other workers go first.
        """
        if self._lost_races < RACES_BEFORE_DELAY:
            self.look_once()
        elif not self._is_look_delayed:
            self._is_look_delayed = True
            threading.Timer(_NOTIFICATION_DELAY, self.look_once).start()

    def lost_race(self) -> None:
        """Note that another process took all the work that a step had found. `wake` forgets it."""
        self._lost_races += 1

    def look_once(self) -> None:
        """Look for work at once, with no quick polls to follow. Any thread may call this."""
        self._is_look_delayed = False
        self.expect_work()
        self.woken.set()

    def expect_work(self) -> None:  # noqa: B027
        """Make the next step look for work. A subclass may override this."""

    def next_poll_pause(self, queries: int = 1) -> float:
        """Return the seconds until the next poll. Each call doubles them, and `wake` resets them.

        New work tends to follow recent work, so the pause starts short. It grows to `POLL_INTERVAL`
        for each of the `queries` that a poll costs.
        """
        pause = min(self._poll_pause, settings.POLL_INTERVAL * queries)
        self._poll_pause = pause * 2
        return pause

    @abstractmethod
    def step(self, db: Database) -> float | None:
        """Do a little work. Return the seconds to sleep before the next step, or None to end.

        Steps go on after `group.stopping` turns true, so that the loop can finish its work.
        """

    def reconnecting(self) -> None:  # noqa: B027
        """Prepare for a step that follows a lost connection. A subclass may override this."""

    def close(self) -> None:  # noqa: B027
        """Clean up after the loop has ended, even by an exception. A subclass may override this."""

    def _run(self) -> None:
        with closing(self):
            try:
                self._keep_stepping()
            finally:
                self.has_ended = True

    def _keep_stepping(self) -> None:
        db = worker_database()
        failures, attempts_left = 0, _ATTEMPTS_WHILE_STOPPING
        while True:
            self.woken.clear()
            try:
                with self.group.under_watchdog(f"Its {self.name} loop"):
                    pause = self._step_unless_clock_jumped(db)
                    clean_up_connections()
                    db.yield_write_lock()
            except (Busy, ActorBusy, Error) as error:
                if isinstance(error, Error) and not db.recover(error):
                    raise
                self.idle_at_count = None
                failures += 1
                # Failures do not count while jobs run. The worker waits for those jobs anyway, and
                # on SQLite one of them may hold the lock that made this step fail.
                if self._is_delaying_exit():
                    attempts_left -= 1
                    if not attempts_left:
                        return
                self._back_off(db, error, failures)
                continue
            if pause is None:
                return
            failures = 0
            self.woken.wait(pause)

    def _step_unless_clock_jumped(self, db: Database) -> float | None:
        """Take a step, unless the database's clock has just jumped and cannot say what is due."""
        if self.group.stopping or clock.is_settled(db):
            return self.step(db)
        self.idle_at_count = None
        return _PAUSE_WHILE_CLOCK_SETTLES

    def _is_delaying_exit(self) -> bool:
        """Return True if the worker is stopping, and has no running job left to wait for."""
        return self.group.stopping and not self.group.running_jobs()

    def _back_off(self, db: Database, error: Exception, failures: int) -> None:
        """Sleep after a failed step: briefly for a lock, and ever longer for a lost connection."""
        if not db.is_lost_connection(error):
            time.sleep(db.longest_retry_pause)
            return
        # The first failure is not logged, because reconnecting usually cures it.
        if failures % _FAILURES_PER_WARNING == 2:
            logger.warning(
                "The %s loop cannot reach the database %r: %s", self.name, db.alias, error
            )
        until = time.monotonic() + backoff(failures, _FIRST_RECONNECT_WAIT, LONGEST_RECONNECT_WAIT)
        time.sleep(_STOP_CHECK_INTERVAL)
        while not self._is_delaying_exit() and time.monotonic() < until:
            time.sleep(_STOP_CHECK_INTERVAL)
        self.reconnecting()
