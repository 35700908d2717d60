"""The pools of threads on which a worker runs turns and sends.

A polling loop (`loop.py`) takes work from the database, and adds it to a pool as *jobs*: an actor
whose messages should run, or a claimed delivery to send. No other worker may take that work
meanwhile. So a loop takes only what `free_slots` says can start soon, and uses `withdraw` to return
jobs that have waited too long. Taking more jobs than there are free threads is called
*prefetching*. It lets one query feed many short jobs.

The queue and the threads themselves are managed by the base class, in `thread_pool.py`.
"""

import threading
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable

from django_actors.thread_pool import Job, ThreadPool
from django_actors.worker.thread_group import ThreadGroup


class Pool(ThreadPool[Job]):
    """Up to `size` threads of a thread group, which call `run` with each job.

    If `run` raises, the whole group stops. The other arguments are:

    - `max_prefetch`: the most jobs beyond `size` that `free_slots` makes room for.
    - `idle_seconds`: how long an idle thread keeps its database connections.
    - `on_idle`: called when a job ends and none is queued, so that the loop can fetch more.
    - `may_start`: asked just before each job starts. If it returns False, the job is dropped.
    - `uses_connection_pool`: whether the threads draw on Django's pool, if the project has one.
    """

    keeps_idle_threads = True

    def __init__(
        self,
        group: ThreadGroup,
        name: str,
        run: Callable[[Job], object],
        *,
        size: int,
        max_prefetch: int,
        idle_seconds: float,
        on_idle: Callable[[], None],
        may_start: Callable[[Job], bool] = lambda job: True,
        uses_connection_pool: bool = False,
    ) -> None:
        super().__init__(name, size, idle_seconds)
        self.group = group
        self.run = run
        self.on_idle = on_idle
        self.may_start = may_start
        self._uses_connection_pool = uses_connection_pool
        self.throughput = Throughput(max_prefetch)

    def __len__(self) -> int:
        """Return the number of jobs that are running or queued."""
        with self._changed:
            return len(self._queue) + len(self._running)

    @property
    def queued(self) -> int:
        """The number of jobs that have not started yet."""
        return len(self._queue)

    def free_slots(self, *, is_behind: bool = False) -> int:
        """Return how many more jobs can be expected to start promptly. It may be negative.

        The pool should hold one job for each thread, plus as many as it has recently finished.

        `is_behind` says that the database has a backlog for this pool. If the pool is empty all the
        same, then the loop that feeds it was slow, and not the jobs. So the time that the pool has
        stood empty is not counted against its throughput.
        """
        held = len(self)
        if is_behind and not held:
            return self.size + self.throughput.at_last_finish()
        return self.size + self.throughput.recent() - held

    def jobs(self) -> list[Job]:
        """Return the running jobs, followed by the queued jobs."""
        with self._changed:
            return [job for job, _ in (*self._running.values(), *self._queue)]

    def queued_jobs(self) -> list[Job]:
        with self._changed:
            return [job for job, _ in self._queue]

    def running_for(self, seconds: float) -> list[Job]:
        """Return the jobs that have been running for at least that many seconds."""
        cutoff, jobs = time.monotonic() - seconds, []
        with self._changed:
            for job, started_at in self._running.values():
                if started_at > cutoff:
                    break
                jobs.append(job)
        return jobs

    def unstuck_jobs(self) -> list[Job]:
        """Return the running jobs whose threads are not stuck, and so are worth waiting for."""
        stuck = self.group.stuck_threads()
        with self._changed:
            return [job for thread, (job, _) in self._running.items() if thread not in stuck]

    def withdraw(self, waited: float) -> list[Job]:
        """Remove and return the jobs that have been queued for at least `waited` seconds."""
        cutoff, withdrawn = time.monotonic() - waited, []
        with self._changed:
            while self._queue:
                job, added_at = self._queue[0]
                if added_at > cutoff:
                    break
                self._queue.popleft()
                withdrawn.append(job)
        return withdrawn

    # A running job may take over queued jobs, if running several together is quicker.

    def take_queued(self, count: int) -> list[Job]:
        """Remove and return up to `count` queued jobs that may start.

        The pool knows nothing of those jobs until the calling thread passes them to `continue_with`
        or `put_back`, which it must do within moments.
        """
        with self._changed:
            taken = [self._queue.popleft()[0] for _ in range(min(count, len(self._queue)))]
        return list(filter(self.may_start, taken))

    def continue_with(self, job: Job) -> None:
        """Record that the calling thread has finished its job, and is now running this one."""
        self.throughput.record()
        thread = threading.current_thread()
        with self._changed:
            # The entry moves to the end, which keeps the running jobs sorted by their start.
            del self._running[thread]
            self._running[thread] = job, time.monotonic()

    def put_back(self, jobs: list[Job]) -> None:
        """Return jobs that have not started to the front of the queue."""
        with self._changed:
            added_at = self._queue[0][1] if self._queue else time.monotonic()
            self._queue.extendleft((job, added_at) for job in reversed(jobs))
            self._dispatch(len(jobs))

    def _start_thread(self, number: int) -> None:
        self.group.start(
            f"{self.name}-{number}",
            self._run_jobs,
            awaited=False,
            uses_connection_pool=self._uses_connection_pool,
        )

    def _run_job(self, job: Job) -> None:
        # A dropped job takes no time, so counting it would overstate the throughput.
        if self.may_start(job):
            self.run(job)
            self.throughput.record()

    def _job_ended(self, thread_or_task: object) -> None:
        super()._job_ended(thread_or_task)
        if not self._queue:
            self.on_idle()


class Throughput:
    """Counts a pool's recently finished jobs, which predict how many more it can start soon."""

    #: A job counts as recent for this many seconds after it has finished.
    SECONDS = 0.1

    def __init__(self, max_count: int) -> None:
        self._finished_at: deque[float] = deque(maxlen=max_count)

    def record(self) -> None:
        """Count a job that has finished just now."""
        self._finished_at.append(time.monotonic())

    def recent(self) -> int:
        """Return how many jobs have finished in the last `SECONDS`, up to `max_count`."""
        return self._count_after(time.monotonic() - self.SECONDS)

    def at_last_finish(self) -> int:
        """Return what `recent` would have returned at the moment when the last job finished."""
        return self._count_after(self._finished_at[-1] - self.SECONDS) if self._finished_at else 0

    def _count_after(self, moment: float) -> int:
        # The times are copied because the pool's threads keep appending to them.
        times = self._finished_at.copy()
        return len(times) - bisect(times, moment)
