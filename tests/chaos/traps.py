"""Stops a child at a moment that a signal from outside would seldom hit."""

import os
import signal

from tests.chaos import journal

IN_TURN = "in-a-turn"
SENT = "sent-but-not-acked"
IN_A_SLOT = "in-a-capped-send"
SCHEDULING = "enqueueing-an-occurrence"
COMMITTED = "committed-but-not-journalled"

#: Its own id, in a child that may be harmed. The conductor knows nothing of a child's children.
mortal = None


def _armed(point):
    return journal.folder() / f"armed.{point}"


def reach(point):
    if mortal != os.getpid():
        return
    try:
        # Only one process can win the rename.
        _armed(point).rename(journal.folder() / f"caught.{os.getpid()}")
    except FileNotFoundError:
        return
    signal.raise_signal(signal.SIGSTOP)


def arm(point):
    _armed(point).touch()


def is_armed(point):
    return _armed(point).exists()


def disarm(point):
    """The id of the process that it caught, if any."""
    _armed(point).unlink(missing_ok=True)
    for path in journal.folder().glob("caught.*"):
        path.unlink()
        return int(path.suffix[1:])
    return None
