"""How the chaos run's parent process tells the other processes when to stop, to idle and to pause.

They use flag files in the run's folder, because a restarted process must see the flags too, and
because the database may be down.

A *pause point* is a place in the tests' own actors and channels that a signal from outside would
seldom hit, such as just after a send. The parent arms a point. The next process to reach it stops
itself with SIGSTOP. `faults.py` then kills or freezes that process, or another part of its worker.
"""

import os
import signal
import time

from django.conf import settings

from tests.chaos import journal

# Winding down


def start_winding_down():
    """Tell every process that the faults are over, and that it should start no new work."""
    (journal.folder() / "winding-down").touch()


def is_winding_down():
    return (journal.folder() / "winding-down").exists()


# The side-loads' share of the time. The side-loads and the backlogged actors of `probes.py` take
# about one core, which slows the callers a lot on a small machine. So `--side-share` can limit
# them to the first part of each minute.

_PERIOD_SECONDS = 60


def is_side_load_time():
    return (time.monotonic() - settings.CHAOS_BEGAN) % _PERIOD_SECONDS < (
        settings.CHAOS_SIDE_SHARE * _PERIOD_SECONDS
    )


def wait_for_side_load_time(at_least=0):
    """Sleep for `at_least` seconds and until the side-loads may work, or until the wind-down."""
    until = time.monotonic() + at_least
    while not (time.monotonic() >= until and is_side_load_time()) and not is_winding_down():
        time.sleep(0.1)


# Pause points

IN_TURN = "in-a-turn"
IN_SHARED_COMMIT = "in-a-shared-commit"
SENT = "sent-but-not-acked"
IN_CAPPED_SEND = "in-a-capped-send"
SCHEDULING = "enqueueing-an-occurrence"
COMMITTED = "committed-but-not-journalled"
IN_LONG_TASK = "in-a-long-task"

#: True in a caller, a side-load, a task worker's child, and the worker process of a target worker
#: or of the quick worker.
may_pause = False


def pause_point(point):
    """Stop this process if the point is armed, and disarm the point. Return whether it was."""
    if not may_pause:
        return False
    try:
        # Only one process can win the rename.
        _flag_of(point).rename(journal.folder() / f"paused.{point}.{os.getpid()}")
    except FileNotFoundError:
        return False
    signal.raise_signal(signal.SIGSTOP)
    return True


def arm(point):
    _flag_of(point).touch()


def is_armed(point):
    return _flag_of(point).exists()


def disarm(point):
    """Disarm the point, and return the id of the process that has reached it, or None."""
    _flag_of(point).unlink(missing_ok=True)
    for path in journal.folder().glob(f"paused.{point}.*"):
        path.unlink()
        return int(path.suffix[1:])
    return None


def _flag_of(point):
    return journal.folder() / f"armed.{point}"
