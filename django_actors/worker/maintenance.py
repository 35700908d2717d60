"""The worker's chores: its heartbeat, retention, expiry, clock repair, and listening for hints."""

import time
from collections.abc import Sequence
from datetime import timedelta

from django.db import Error
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from django_actors.db import Database, database
from django_actors.logs import worker_logger as logger
from django_actors.models import Worker
from django_actors.models.workers import HEARTBEAT_SECONDS
from django_actors.operating.prune import BATCH, Expired, expired, prune_gates
from django_actors.operating.status import status
from django_actors.registry.channels import limits_of
from django_actors.telemetry import Work
from django_actors.timing.backoff import Deadline
from django_actors.worker.clock_repair import ClockRepair
from django_actors.worker.expiry import Expiry
from django_actors.worker.loop import LONGEST_RECONNECT_WAIT, Loop
from django_actors.worker.thread_group import ThreadGroup

PRUNE_EVERY = 60.0
_BETWEEN_BATCHES = 0.02
_FORGET_WORKERS_AFTER = timedelta(days=1)


class MaintenanceLoop(Loop):
    name = "upkeep"

    def __init__(
        self, group: ThreadGroup, actor_types: Sequence[str], channels: Sequence[str]
    ) -> None:
        super().__init__(group)
        self.serves = {"actor_types": list(actor_types), "channels": list(channels)}
        self.next_beat = self.next_prune = 0.0
        self.to_prune: list[Expired] = []
        self.expiry = Expiry(actor_types)
        self.clock_repair = ClockRepair(on_repair=group.work_ended)
        self.pruned_once = self.prunes_gates = False

    @property
    def idle(self) -> bool:
        return self.pruned_once

    def step(self, db: Database) -> float | None:
        mine = Worker.objects.on(db).filter(name=self.group.name)
        if self.group.stopping:
            db.retrier().commit(lambda: db.delete(Worker._meta.db_table, _ids(mine)))
            return None
        now = time.monotonic()
        if now >= self.next_beat:
            if not db.retrying(lambda: mine.update(heartbeat_at=RawSQL(db.NOW, []))):
                db.retrier().commit(lambda: self._register(db))
            self.next_beat = now + HEARTBEAT_SECONDS
        is_repairing = self.clock_repair.step(db)
        if now >= self.next_prune:
            self.to_prune = expired(db)
            self.prunes_gates = any(limits_of(c).rate_per_key for c in self.serves["channels"])
            shortest = min(kind.age for kind in self.to_prune).total_seconds()
            self.next_prune = now + max(1, min(shortest, PRUNE_EVERY))
        while self.to_prune:
            if self.to_prune[0].delete_batch() == BATCH:
                # To the back, so that a backlog of one kind holds up no other.
                self.to_prune.append(self.to_prune.pop(0))
                return _BETWEEN_BATCHES
            del self.to_prune[0]
        if self.prunes_gates and prune_gates(db) == BATCH:
            return _BETWEEN_BATCHES
        self.prunes_gates = False
        if self.expiry.step(db):
            return _BETWEEN_BATCHES
        if is_repairing:
            return 0
        self.pruned_once = True
        return max(0, min(self.next_beat, self.next_prune, self.expiry.next_round) - now)

    def _register(self, db: Database) -> None:
        now = db.now()
        silent = Worker.objects.on(db).filter(heartbeat_at__lt=now - _FORGET_WORKERS_AFTER)
        db.delete(Worker._meta.db_table, _ids(silent))
        Worker.objects.on(db).create(
            name=self.group.name, started_at=now, heartbeat_at=now, **self.serves
        )


def _ids(workers: QuerySet[Worker]) -> list[int]:
    return list(workers.values_list("pk", flat=True))


def backlog(alias: str) -> dict[Work, int]:
    """For the thread that collects metrics, which nothing else would close a connection for."""
    db = database(alias)
    was_closed = db.connection.connection is None
    try:
        found = status(db)
    finally:
        if was_closed:
            db.connection.close()
    types: dict[Work, int] = {(queue.name, ""): queue.backlog.value for queue in found.actor_types}
    return types | {(queue.name,): queue.backlog.value for queue in found.channels}


def listen(group: ThreadGroup, loops: Sequence[Loop]) -> None:
    """Hints only shorten the wait for a poll, so nothing here is worth stopping for."""

    def wake(table: str) -> None:
        for loop in loops:
            if loop.table == table:
                loop.wake()

    while not group.stopping:
        try:
            database().listen(wake, lambda: group.stopping)
        except Error:
            deadline = Deadline(LONGEST_RECONNECT_WAIT)
            while not group.stopping and deadline.pause(0.1):
                pass
        except Exception:
            logger.exception("The worker cannot listen for hints, so it only polls.")
            return
        else:
            return
