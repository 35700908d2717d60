"""One throwaway database, and the worker processes on it."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import django
from django.core.management import call_command
from django.db import connection

from benchmarks import stamps
from benchmarks.catalogue import SETTINGS
from tests.harness import databases, environment
from tests.harness.children import Spawner
from tests.harness.pgbouncer import PgBouncer
from tests.harness.proxy import Proxy
from tests.harness.server import HOST
from tests.harness.workspace import Workspace

SQLITE_OPTIONS = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}
PATIENCE = 180
#: The seconds that a network adds in each direction.
ONE_WAY = 0.001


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


def delay(port):
    with Proxy(HOST, port, delay=ONE_WAY) as proxy:
        print(proxy.port)
        signal.pause()


def _reconnect(port):
    connection.close()
    connection.settings_dict["PORT"] = port


class Stage:
    def __init__(self, name, url, server, stack, options):
        self.name, self._url, self.server = name, url, server
        self.repeats, self.scale = options.repeats, options.scale
        self.workers = 3 if server else 1
        #: Enters a context manager until the end of the stage.
        self.keep = stack.enter_context
        self.is_distant = False
        #: The contenders that this run has installed, by their names in the catalogue.
        self.contenders = {}
        #: Our figure in each row of the main table that this run has measured.
        self.measured = {}
        self._spawner = self.keep(Spawner(url))
        self._distant_ports = {}

    @property
    def url(self):
        if not self.server:
            return self._url
        return self._url.replace(f":{self.server.port}/", f":{self.port_of(self.server)}/")

    def port_of(self, server):
        if not self.is_distant:
            return server.port
        if server not in self._distant_ports:
            # In a process of its own, which shares no interpreter lock with what is measured.
            code = f"from {__name__} import delay; delay({server.port})"
            proxy = self.keep(self.python(code))
            proxy.wait_for_output("\n")
            self._distant_ports[server] = int(proxy.output)
        return self._distant_ports[server]

    @contextmanager
    def at_a_distance(self):
        """This process and the peers' workers reach every server through a slow proxy."""
        try:
            self._move(is_distant=True)
            yield
        finally:
            self._move(is_distant=False)

    def _move(self, *, is_distant):
        self.is_distant = is_distant
        _reconnect(self.port_of(self.server))

    @contextmanager
    def behind_pgbouncer(self):
        """This process reaches the database through PgBouncer, in transaction mode."""
        # 20 is PgBouncer's default.
        with PgBouncer(connection.settings_dict, server_connections=20) as pooler:
            try:
                _reconnect(pooler.port)
                yield
            finally:
                _reconnect(self.server.port)

    def sized(self, count, least=1):
        return max(least, round(count * self.scale))

    @contextmanager
    def command(self, *arguments, **overrides):
        """A management command, running until the block's end kills all of its processes."""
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
        yield Stage(name, url, server, stack, options)
