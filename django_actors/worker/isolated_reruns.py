"""Has suspects run in child processes, so that the worker goes on, whatever they do."""

import faulthandler
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from django.db import connections

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import close_old_connections
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox.batch import Progress
from django_actors.mailbox.suspects import Charge, Trial, acquit, try_suspect
from django_actors.mailbox.worker_batch import Visit
from django_actors.registry import actor_types
from django_actors.routing import RoutingScope, routed_to
from django_actors.telemetry import telemetry
from django_actors.worker import forks
from django_actors.worker.hard_timeout import STDERR
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import (
    SILENCE_ALLOWANCE,
    WATCHDOG_SLACK,
    ThreadGroup,
    worker_database,
)

_AFTER_A_DEATH = 0.05


class Trials:
    def __init__(
        self,
        group: ThreadGroup,
        size: int,
        source: forks.Forks | None,
        on_visit: Callable[[Address, Visit], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.group, self.on_visit = group, on_visit
        self.pool: Pool[Address] = Pool(
            group,
            "suspects",
            self._run,
            # Without a process each, one suspect's crash would be charged to the others.
            size=size if source else 1,
            most_ahead=0,
            keep_connections=1,
            on_idle=on_idle,
        )
        operations = (o for kind in actor_types.values() for o in kind.operations.values())
        self._longest = max([settings.TURN_TIMEOUT, *(o.turn_timeout for o in operations)])
        self._seen_failing: set[Address] = set()
        self._unjust: deque[Charge] = deque()
        self._idle_children: deque[Connection[Any, Any]] = deque()
        #: With none, suspects run in the worker.
        self._forks = source

    def close(self) -> None:
        self.pool.close()
        while self._idle_children:
            self._idle_children.pop().close()

    def tidy(self, db: Database) -> None:
        """For the worker's loop, which outlives a database that is away."""
        while self._unjust:
            acquit(db, self._unjust[0])
            self._unjust.popleft()
        while self._idle_children and not len(self.pool):
            self._idle_children.pop().close()

    def _run(self, address: Address) -> None:
        while not self.group.stopping:
            with self.group.watching(f"A suspect of {address}") as watch:
                what, witness = f"A suspect of {address}", address in self._seen_failing
                if self._forks:
                    # The child ends itself sooner, unless it is frozen.
                    watch.allow(what, self._longest + settings.TURN_TIMEOUT + 2 * SILENCE_ALLOWANCE)
                    trial = self._in_child(self._forks, address, witness=witness)
                else:
                    db, begins = (
                        worker_database(patient=True),
                        partial(self.group.turn_begins, what),
                    )
                    trial = try_suspect(db, address, self.group.name, begins, witness=witness)
                    close_old_connections()
            if trial is None or trial.overran:
                self._seen_failing.add(address)
                continue
            if trial.visit.ran:
                self._seen_failing.discard(address)
            if trial.unjust:
                self._unjust.append(trial.unjust)
            self.on_visit(address, trial.visit)
            if not (trial.visit.ran and trial.visit.progress is Progress.SUSPECT):
                return

    def _in_child(self, source: forks.Forks, address: Address, *, witness: bool) -> Trial | None:
        """None if the child died."""
        try:
            child = self._idle_children.pop()
        except IndexError:
            child = source.child()
        try:
            child.send((self.group.alias, self.group.name, address, witness))
            trial: Trial = child.recv()
        except (EOFError, ConnectionError):
            child.close()
            logger.warning("A process died, or hung, while it ran a suspect of %s.", address)
            time.sleep(_AFTER_A_DEATH)
            return None
        self._idle_children.append(child)
        return trial


def serve(parent: "Connection[Any, Any]") -> None:
    def end_after(seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds + WATCHDOG_SLACK, exit=True, file=STDERR)

    with suppress(EOFError, ConnectionError):
        while True:
            alias, worker, address, witness = parent.recv()
            end_after(settings.TURN_TIMEOUT + SILENCE_ALLOWANCE)
            with routed_to(alias, RoutingScope.LIBRARY):
                db = worker_database(patient=True)
                trial = try_suspect(db, address, worker, end_after, witness=witness)
            close_old_connections()
            db.yield_write_lock()
            telemetry().flush()
            faulthandler.cancel_dump_traceback_later()
            parent.send(trial)
    connections.close_all()
