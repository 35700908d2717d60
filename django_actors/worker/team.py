"""The loops and threads that serve one database. Teams share none, so none waits for another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from django_actors.db import Database, database
from django_actors.operating.schema import refusal_of_worker
from django_actors.registry import Channel, schedules
from django_actors.worker.crew import Crew
from django_actors.worker.forks import Forks
from django_actors.worker.loop import Loop
from django_actors.worker.schedules import ScheduleLoop
from django_actors.worker.sends import SendLoop
from django_actors.worker.turns import TurnLoop
from django_actors.worker.upkeep import UpkeepLoop, listen


@dataclass(frozen=True, slots=True)
class Duties:
    threads: int
    actor_types: Sequence[str]
    channels: Sequence[Channel]


class Team:
    def __init__(self, crew: Crew, duties: Duties, forks: Forks | None) -> None:
        self.crew, types, channels = crew, duties.actor_types, duties.channels
        self.has_server = not database(crew.alias).one_writer
        threads = duties.threads if self.has_server else 1
        sends = SendLoop(crew, channels) if channels else None
        turns = TurnLoop(crew, set(types), threads, sends, forks) if types else None
        self.workers: list[Loop] = [loop for loop in (turns, sends) if loop]
        self.loops = [*self.workers, UpkeepLoop(crew, types, [c.name for c in channels])]
        if declared := schedules.complete(crew.alias):
            self.loops.append(ScheduleLoop(crew, declared, self.workers))
        self.began, self.has_started = time.monotonic(), False

    def start(self) -> None:
        self.has_started = True
        for loop in self.loops:
            loop.start()
        self.crew.start("listener", lambda: listen(self.crew, self.workers), awaited=False)

    def start_once_admitted(self) -> None:
        """On a thread, since the database may be away."""
        _Admission(self).start()

    @property
    def is_running(self) -> bool:
        crew = self.crew
        return any(thread.is_alive() for thread in {*crew.threads} - {*crew.stuck()})

    @property
    def is_idle(self) -> bool:
        return all(loop.idle for loop in self.loops)

    def watch(self) -> None:
        crew = self.crew
        for watch in crew.stuck().values():
            # Only a server can fall silent. On SQLite, threads wait for a job that has the lock.
            is_excused = self.has_server and (watch.waiting_since or crew.is_silent)
            crew.stop(watch.complaint, by_stuck_job=not is_excused)


class _Admission(Loop):
    name = "admission"

    def __init__(self, team: Team) -> None:
        super().__init__(team.crew)
        self.team = team

    def step(self, db: Database) -> None:
        if self.crew.stopping:
            return
        if why := refusal_of_worker(db):
            self.crew.stop(why)
        else:
            self.team.start()

    def reconnecting(self) -> None:
        if self.crew.burst:
            self.crew.stop(f"The database {self.crew.alias!r} cannot be reached.")
