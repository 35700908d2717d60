"""Notice new messages and deliveries on the databases that have no notifications.

A worker on MySQL or SQLite *probes* instead: it reads the highest id of both tables many times a
second, and wakes the loop of a table whose id has changed. One probe serves a whole worker, and
costs the same however many actor types and channels there are.

Like a notification, a probe only shortens the wait for the next poll. It misses a row that commits
after a row with a higher id, and an old row that becomes due again.
"""

import time
from collections.abc import Callable

from django_actors.conf import settings
from django_actors.db.database import Database
from django_actors.db.tables import DELIVERY, MESSAGE
from django_actors.timing.backoff import Deadline

_TABLES = MESSAGE, DELIVERY
_HIGHEST_IDS = "SELECT " + ", ".join(f"(SELECT MAX(id) FROM {table})" for table in _TABLES)
#: The most seconds between two calls of `stopping`.
_STOP_CHECK_INTERVAL = 0.1


class Probe:
    """The probe for MySQL and MariaDB."""

    #: How many probes there are in one `POLL_INTERVAL`, so a longer interval also means fewer.
    PER_POLL_INTERVAL = 9
    #: The shortest pause between two probes, in seconds.
    SHORTEST_PAUSE = 0.055

    def __init__(self, db: Database) -> None:
        self.db = db

    def run(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        """Call `wake` with each table that has new rows, until `stopping()` is true.

        Return at once if the polls are as frequent as the probes would be.
        """
        pause = max(settings.POLL_INTERVAL / self.PER_POLL_INTERVAL, self.SHORTEST_PAUSE)
        if pause >= settings.POLL_INTERVAL or self.db.is_in_memory:
            return
        highest_ids: dict[str, int | None] = {}
        while not stopping():
            began = time.monotonic()
            if self._may_have_changed():
                for table, id_ in zip(_TABLES, self.db.rows(_HIGHEST_IDS)[0], strict=True):
                    if id_ != highest_ids.get(table):
                        highest_ids[table] = id_
                        wake(table)
            # A probe is slow while it has to read past the uncommitted rows of a large import.
            deadline = Deadline(max(pause, 2 * (time.monotonic() - began)))
            while not stopping() and deadline.sleep(_STOP_CHECK_INTERVAL):
                pass

    def _may_have_changed(self) -> bool:
        return True


class SQLiteProbe(Probe):
    """Reads the tables only after another connection has committed, which SQLite tells cheaply."""

    PER_POLL_INTERVAL = 40
    SHORTEST_PAUSE = 0.0125
    _data_version = None

    def _may_have_changed(self) -> bool:
        # The driver is asked directly, so that a project's monitoring records no query for this.
        connection, before = self.db.connection, self._data_version
        connection.ensure_connection()
        with connection.wrap_database_errors:
            self._data_version = connection.connection.execute("PRAGMA data_version").fetchall()
        return bool(self._data_version != before)


_PROBES = {"mysql": Probe, "sqlite": SQLiteProbe}


def listen_or_probe(
    db: Database, wake: Callable[[str], None], stopping: Callable[[], bool]
) -> None:
    """Do what `Database.listen` does for a worker, by probing if the database cannot notify."""
    if probe := _PROBES.get(db.connection.vendor):
        probe(db).run(wake, stopping)
    else:
        db.listen(wake, stopping)
