"""Forcing a race, and waiting for what another thread or process does."""

import threading
import time

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper


def race(*functions, timeout=30):
    """Run each function in its own thread, all released at once.

    Gives, in order, what each returned or the exception that it raised.
    """
    barrier = threading.Barrier(len(functions))
    results = [None] * len(functions)

    def run(index):
        try:
            barrier.wait(timeout)
            results[index] = functions[index]()
        except BaseException as error:
            results[index] = error
        finally:
            for connection in connections.all(initialized_only=True):
                # SQLite's own close() leaves a connection to an in-memory database open.
                BaseDatabaseWrapper.close(connection)

    threads = [
        threading.Thread(target=run, args=[index], name=f"racer-{index}", daemon=True)
        for index in range(len(functions))
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    if stuck := [thread.name for thread in threads if thread.is_alive()]:
        raise AssertionError(f"Still running after {timeout} s: {', '.join(stuck)}.")
    return results


def eventually(predicate, timeout=15, *, interval=0.02):
    """Give the first true value that `predicate` returns, or fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition still gave {value!r} after {timeout} s.")
        time.sleep(interval)
    return value
