"""Starts the loops, and then watches them. It never touches the database, so it cannot hang."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from django_actors.db import database
from django_actors.logs import worker_logger as logger
from django_actors.registry import Channel, schedules
from django_actors.telemetry import telemetry
from django_actors.timing.backoff import Deadline
from django_actors.worker import signals
from django_actors.worker.crew import Crew
from django_actors.worker.loop import Loop
from django_actors.worker.schedules import ScheduleLoop
from django_actors.worker.sends import SendLoop
from django_actors.worker.turns import TurnLoop
from django_actors.worker.upkeep import UpkeepLoop, backlog, listen

#: After a failure, how long the work that is not stuck gets to finish.
GRACE = 5.0


class WorkerProcess:
    def __init__(
        self, *, threads: int, burst: bool, actor_types: Sequence[str], channels: Sequence[Channel]
    ) -> None:
        self.crew = crew = Crew(burst=burst)
        self.threads = 1 if database().one_writer else threads
        sends = SendLoop(crew, channels) if channels else None
        self.turns = TurnLoop(crew, set(actor_types), self.threads, sends) if actor_types else None
        self.workers: list[Loop] = [loop for loop in (self.turns, sends) if loop]
        self.loops = [*self.workers, UpkeepLoop(crew, actor_types, [c.name for c in channels])]
        if declared := schedules.complete():
            self.loops.append(ScheduleLoop(crew, declared, self.workers))
        self.signalled = False

    def run(self, on_start: Callable[[], None]) -> str | None:
        """Work until told to stop, or in a burst until nothing is due. Gives what went wrong."""
        crew = self.crew
        with (
            self.turns.trials.forking() if self.turns else nullcontext(),
            signals.handling(self._on_signal),
            crew.last_resort.armed(GRACE),
        ):
            on_start()
            telemetry().watch(backlog)
            for loop in self.loops:
                loop.start()
            crew.start("listener", lambda: listen(crew, self.workers), awaited=False)
            grace = None
            while any(thread.is_alive() for thread in {*crew.threads} - {*crew.stuck()}):
                time.sleep(0.01 if crew.burst or crew.stopping else 0.1)
                crew.last_resort.postpone()
                self._watch()
                if crew.failure and grace is None:
                    logger.critical("The worker is winding down. %s", crew.failure)
                    grace = Deadline(GRACE)
                if grace and not grace.remaining:
                    break
        return crew.failure or next(iter(crew.stuck().values()), None)

    def _watch(self) -> None:
        crew = self.crew
        for complaint in crew.stuck().values():
            crew.stop(complaint)
        if crew.stopping:
            return
        if self.signalled or (crew.burst and self._all_idle()):
            crew.stop()

    def _all_idle(self) -> bool:
        endings = self.crew.endings
        return all(loop.idle for loop in self.loops) and endings == self.crew.endings

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled:
            os._exit(128 + number)
        self.signalled = True
