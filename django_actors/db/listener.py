"""Keep listening for a database's notifications, and reconnect when the connection breaks.

A notification says that a table has changed, and carries only the table's name. `Database.notify`
sends one after a commit, with PostgreSQL's NOTIFY; the other databases have none. Workers listen to
hear of new work, or else probe for it (`probes.py`), and `live/hub.py` listens to hear of changed
actors. Both also poll, so a notification only shortens the wait for the next poll, and no failure
to listen is worth raising.
"""

import logging
from collections.abc import Callable
from functools import partial

from django.db import Error

from django_actors.db import database
from django_actors.db.probes import listen_or_probe
from django_actors.timing.backoff import Deadline

#: Seconds to wait before reconnecting, after the listening connection has failed.
_RECONNECT_WAIT = 0.5
#: The most seconds between two calls of `should_stop` during that wait.
_STOP_CHECK_INTERVAL = 0.1


def listen_for_notifications(
    alias: str,
    on_notification: Callable[[str], None],
    should_stop: Callable[[], bool],
    logger: "logging.LoggerAdapter[logging.Logger]",
    *,
    may_probe: bool = False,
) -> bool:
    """Call `on_notification` with the table of each notification, until `should_stop()` is true.

    This blocks, so give it a thread of its own. Return True if it was told to stop. Return False,
    early, if listening is impossible: the database has no notifications, the connection goes
    through a pooler, or something other than a database error was raised, which is logged.

    With `may_probe`, a database that has no notifications is probed for messages and deliveries.
    """
    was_stopped = False

    def is_stopped() -> bool:
        # The answer is remembered, because `should_stop` may turn false again before we return.
        nonlocal was_stopped
        was_stopped = was_stopped or should_stop()
        return was_stopped

    while not is_stopped():
        try:
            db = database(alias)
            listen = partial(listen_or_probe, db) if may_probe else db.listen
            listen(on_notification, is_stopped)
        except Error as error:
            db.recover(error)
            deadline = Deadline(_RECONNECT_WAIT)
            while not is_stopped() and deadline.sleep(_STOP_CHECK_INTERVAL):
                pass
        except Exception:
            logger.exception(
                "Cannot listen for notifications from %r, so this process only polls.", alias
            )
            break
        else:
            break
    return was_stopped
