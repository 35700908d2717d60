"""The loops and threads that serve one database. Teams share none, so none waits for another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from django_actors.db import Database, database
from django_actors.operating.schema import refusal_of_worker
from django_actors.registry import Channel, schedules
from django_actors.worker.forks import Forks
from django_actors.worker.loop import Loop
from django_actors.worker.maintenance import MaintenanceLoop, listen
from django_actors.worker.schedules import ScheduleLoop
from django_actors.worker.sends import SendLoop
from django_actors.worker.thread_group import ThreadGroup
from django_actors.worker.turns import TurnLoop


@dataclass(frozen=True, slots=True)
class Duties:
    threads: int
    actor_types: Sequence[str]
    channels: Sequence[Channel]


class DatabaseWorker:
    def __init__(self, group: ThreadGroup, duties: Duties, forks: Forks | None) -> None:
        self.group, types, channels = group, duties.actor_types, duties.channels
        self.has_server = not database(group.alias).has_single_writer
        threads = duties.threads if self.has_server else 1
        sends = SendLoop(group, channels) if channels else None
        turns = TurnLoop(group, set(types), threads, sends, forks) if types else None
        self.workers: list[Loop] = [loop for loop in (turns, sends) if loop]
        self.loops = [*self.workers, MaintenanceLoop(group, types, [c.name for c in channels])]
        if declared := schedules.complete(group.alias):
            self.loops.append(ScheduleLoop(group, declared, self.workers))
        self.began, self.has_started = time.monotonic(), False

    def start(self) -> None:
        self.has_started = True
        for loop in self.loops:
            loop.start()
        self.group.start("listener", lambda: listen(self.group, self.workers), awaited=False)

    def start_once_admitted(self) -> None:
        """On a thread, since the database may be away."""
        _Admission(self).start()

    @property
    def is_running(self) -> bool:
        group = self.group
        return any(thread.is_alive() for thread in {*group.threads} - {*group.stuck()})

    @property
    def is_idle(self) -> bool:
        return all(loop.idle for loop in self.loops)

    def watch(self) -> None:
        group = self.group
        for watch in group.stuck().values():
            # Only a server can fall silent. On SQLite, threads wait for a job that has the lock.
            is_excused = self.has_server and (watch.waiting_since or group.is_silent)
            group.stop(watch.complaint, by_stuck_job=not is_excused)


class _Admission(Loop):
    name = "admission"

    def __init__(self, team: DatabaseWorker) -> None:
        super().__init__(team.group)
        self.team = team

    def step(self, db: Database) -> None:
        if self.group.stopping:
            return
        if why := refusal_of_worker(db):
            self.group.stop(why)
        else:
            self.team.start()

    def reconnecting(self) -> None:
        if self.group.burst:
            self.group.stop(f"The database {self.group.alias!r} cannot be reached.")
