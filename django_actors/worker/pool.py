import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Generic, TypeVar

from django.db import connections

from django_actors.worker.loop import Pace
from django_actors.worker.thread_group import ThreadGroup

Job = TypeVar("Job")


class Pool(Generic[Job]):
    """Threads that take jobs from one queue. Unlike an executor's, they never delay the exit."""

    def __init__(
        self,
        group: ThreadGroup,
        name: str,
        run: Callable[[Job], object],
        *,
        size: int,
        most_ahead: int,
        keep_connections: float,
        on_idle: Callable[[], None],
        may_start: Callable[[Job], bool] = lambda job: True,
    ) -> None:
        self.group = group
        self.name = name
        self.run = run
        self.size = size
        self.keep_connections = keep_connections
        self.on_idle = on_idle
        #: A job that it refuses is dropped, and says nothing about the pace.
        self.may_start = may_start
        self.pace = Pace(most_ahead)
        self._queue: deque[tuple[Job, float]] = deque()
        #: By what runs it, in the order in which they started.
        self._running: dict[object, tuple[Job, float]] = {}
        self._threads = 0
        self._closed = False
        self._changed = threading.Condition()

    def room(self, *, is_behind: bool = False) -> int:
        """How many more jobs can be expected to start promptly.

        If it ran dry while there was more to do, it was the feeder that was slow, not the jobs.
        """
        held = len(self)
        pace = self.pace.latest() if is_behind and not held else self.pace.recent()
        return self.size + pace - held

    def __len__(self) -> int:
        with self._changed:
            return len(self._queue) + len(self._running)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def can_finish(self) -> bool:
        """Whether any job is running that is not stuck."""
        stuck = self.group.stuck()
        with self._changed:
            return any(thread not in stuck for thread in self._running)

    def jobs(self) -> list[Job]:
        with self._changed:
            return [job for job, _ in (*self._running.values(), *self._queue)]

    def running_for(self, seconds: float) -> list[Job]:
        since = time.monotonic() - seconds
        with self._changed:
            return [job for job, _ in takewhile(lambda j: j[1] <= since, self._running.values())]

    def is_stuck(self, seconds: float) -> bool:
        return len(self.running_for(seconds)) == self.size

    def add(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        with self._changed:
            self._queue.extend((job, now) for job in jobs)
            self._start(len(jobs))

    def _start(self, count: int) -> None:
        self._changed.notify(count)
        while self._threads < min(self.size, len(self._queue) + len(self._running)):
            self._threads += 1
            self.group.start(f"{self.name}-{self._threads}", self._work, awaited=False)

    def withdraw(self, waited: float) -> list[Job]:
        """Take back the jobs that have not started after this many seconds."""
        since, withdrawn = time.monotonic() - waited, []
        with self._changed:
            while self._queue and self._queue[0][1] <= since:
                withdrawn.append(self._queue.popleft()[0])
        return withdrawn

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while (job := self._next()) is not None:
            try:
                if self.may_start(job):
                    self.run(job)
                    self.pace.record()
            finally:
                self._ended(threading.current_thread())

    def _ended(self, runner: object) -> None:
        with self._changed:
            del self._running[runner]
        if not self._queue:
            self.on_idle()

    def _next(self) -> Job | None:
        patience: float | None = self.keep_connections
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._queue or self._closed, patience):
                    if self._closed:
                        return None
                    job, _ = self._queue.popleft()
                    self._running[threading.current_thread()] = job, time.monotonic()
                    return job
            # A server or a proxy may drop an idle connection, and the next job would pay for it.
            connections.close_all()
            patience = None
