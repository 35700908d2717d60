"""What a test does on a second connection, and what it sees on its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext

PATIENCE = 20


@contextmanager
def in_background(function):
    """Gives the future of `function`, which runs on a connection of its own."""

    def run():
        try:
            return function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(run)


def elsewhere(function):
    with in_background(function) as future:
        return future.result(PATIENCE)


@contextmanager
def uncommitted(function, *, commit=True):
    """Another connection has run `function` in a transaction, and ends that after this block."""
    ready, release = threading.Event(), threading.Event()
    results = []

    def hold():
        try:
            with transaction.atomic():
                results.append(function())
                ready.set()
                assert release.wait(PATIENCE), "The block waited for this transaction."
                transaction.set_rollback(not commit)
        finally:
            ready.set()

    with in_background(hold) as future:
        try:
            ready.wait(PATIENCE)
            yield results[0] if results else future.result(0)
        finally:
            release.set()
        future.result(PATIENCE)


@contextmanager
def statements():
    """Gives a list that, after the block, holds its SQL but for BEGIN, COMMIT and wake-up hints."""
    seen = []
    with CaptureQueriesContext(connection) as captured:
        yield seen
    seen += [q["sql"] for q in captured if not q["sql"].startswith(("BEGIN", "COMMIT", "NOTIFY"))]
