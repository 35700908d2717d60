"""What a worker's threads share: when to stop, who is stuck, and whether anything is happening."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.conf import settings as django_settings
from django.db import connections, reset_queries

from django_actors.conf import settings
from django_actors.db import Database, database

logger = logging.getLogger("django_actors.worker")


class Crew:
    def __init__(self, *, burst: bool) -> None:
        self.name = f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(4)}"
        self.burst = burst
        self.stopping = False
        self.failure: str | None = None
        #: Changes whenever work ends, since that may have made more.
        self.activity = object()
        #: A suspect is to run, and deliveries must stand still until it has.
        self.wants_solitude = False
        self.threads: list[threading.Thread] = []
        self._on_stop: list[Callable[[], None]] = []
        self._watched: dict[threading.Thread, tuple[str, float]] = {}

    def start(self, name: str, target: Callable[[], None], *, awaited: bool = True) -> None:
        """Whatever a thread lets escape stops the worker, which never does part of its job."""

        def run() -> None:
            try:
                target()
            except BaseException as error:
                logger.exception("The worker's %s thread failed.", name)
                self.stop(f"Its {name} thread raised {type(error).__name__}.")
            finally:
                connections.close_all()

        thread = threading.Thread(target=run, name=f"actors-{name}", daemon=True)
        thread.start()
        if awaited:
            self.threads.append(thread)

    def on_stop(self, wake: Callable[[], None]) -> None:
        self._on_stop.append(wake)

    def stop(self, failure: str | None = None) -> None:
        self.failure = self.failure or failure
        self.stopping = True
        for wake in self._on_stop:
            wake()

    @contextmanager
    def watching(self, what: str, seconds: float) -> Iterator[None]:
        """The watchdog stops the worker if this block outlasts its time. Inner blocks take over."""
        thread = threading.current_thread()
        outer = self._watched.get(thread)
        started = time.monotonic()
        self._watched[thread] = what, started + seconds
        try:
            yield
        finally:
            if outer:
                self._watched[thread] = outer[0], outer[1] + time.monotonic() - started
            else:
                del self._watched[thread]

    def stuck(self) -> list[str]:
        now = time.monotonic()
        return [what for what, limit in self._watched.copy().values() if now > limit]


def worker_database(*, patient: bool = False) -> Database:
    db = database()
    db.idle_limit, db.patience = settings.TURN_TIMEOUT, None if patient else 0.25
    return db


def tidy_connections() -> None:
    """Between jobs, do what Django does between requests, but keep healthy connections."""
    if django_settings.DEBUG:
        reset_queries()
    for connection in connections.all(initialized_only=True):
        if connection.errors_occurred and connection.connection is not None:
            if connection.is_usable():
                connection.errors_occurred = False
            else:
                connection.close()
