"""One throwaway database, and the worker processes on it."""

import os
import time
from contextlib import ExitStack, contextmanager

import django
from django.core.management import call_command

from benchmarks import stamps
from benchmarks.catalogue import SETTINGS
from tests.harness import databases, environment
from tests.harness.children import Spawner
from tests.harness.workspace import Workspace

SQLITE_OPTIONS = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}
PATIENCE = 180


class WrongResult(Exception):
    """The work was not done, so its time means nothing."""


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResult(f"{what}: found {found!r:.300}, expected {wanted!r:.300}.")


def wait_until(condition, workers, pause=0.002):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for worker in workers:
            if not worker.running or time.monotonic() > deadline:
                raise WrongResult(f"A worker ended or stalled.\n{worker.report()[-2000:]}")
        time.sleep(pause)


def wait_for_starts(numbers, workers):
    for n in numbers:
        if not stamps.started(n):
            wait_until(lambda n=n: stamps.started(n), workers, pause=0.005)


class Stage:
    def __init__(self, name, url, server, spawner, options):
        self.name, self.url, self.server = name, url, server
        self.repeats, self.scale = options.repeats, options.scale
        self.workers = 3 if server else 1
        self._spawner = spawner

    def sized(self, count, least=1):
        return max(least, round(count * self.scale))

    @contextmanager
    def command(self, *arguments, **overrides):
        """A management command, running until the block ends."""
        yield from self._running(self._spawner, arguments, overrides)

    @contextmanager
    def python(self, code, **overrides):
        yield from self._running(self._spawner.python, [code], overrides)

    def _running(self, start, arguments, overrides):
        child = start(*arguments, **_overrides(self.name) | overrides)
        try:
            yield child
        finally:
            child.kill()


def _overrides(name):
    return {
        "database": {"OPTIONS": SQLITE_OPTIONS} if name == "sqlite" else {},
        "settings": SETTINGS,
    }


@contextmanager
def open_stage(name, options, settings):
    """Set Django up, which a process can do once, on a new database that waits for the disk."""
    with ExitStack() as stack:
        folder = stack.enter_context(Workspace("bench")).path
        stamps.create(folder / "stamps")
        # Never a server that the environment names: the benchmarks empty its tables.
        server = None
        if name in databases.SERVERS:
            server = stack.enter_context(databases.SERVERS[name](durable=True))
        url = server.url if server else f"sqlite:///{folder}/actors.sqlite3"
        overrides = _overrides(name) | {"settings": settings}
        os.environ.update(environment.for_child(url, **overrides))
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        yield Stage(name, url, server, stack.enter_context(Spawner(url)), options)
