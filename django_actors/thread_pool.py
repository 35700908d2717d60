"""A queue of jobs, and the threads that run them, for jobs that use the database.

This is the base of the worker's pools (`worker/pool.py`) and of the pools that serve async code
(`live/hub.py`). Python's `ThreadPoolExecutor` suits neither: its idle threads would keep their
database connections open, and the interpreter cannot exit while one of its jobs is stuck.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, TypeVar

from django.db import connections

Job = TypeVar("Job")


class ThreadPool(ABC, Generic[Job]):
    """Up to `size` daemon threads, started on demand, that take jobs from one queue in order.

    A thread that has had no job for `idle_seconds` closes its database connections. A subclass
    says in `_run_job` what running a job means.
    """

    #: Whether an idle thread stays to wait for more jobs after closing its connections, or ends.
    keeps_idle_threads = False

    def __init__(self, name: str, size: int, idle_seconds: float) -> None:
        self.name = name
        self.size = size
        self.idle_seconds = idle_seconds
        #: Each waiting job, with the `time.monotonic()` at which it was added.
        self._queue: deque[tuple[Job, float]] = deque()
        #: Each running job, with the `time.monotonic()` at which it started, oldest first. The key
        #: is the thread (or asyncio task) that runs the job, because two jobs may be equal.
        self._running: dict[object, tuple[Job, float]] = {}
        self._thread_count = 0
        self._closed = False
        #: Guards the four attributes above, and wakes idle threads.
        self._changed = threading.Condition()

    def add(self, jobs: list[Job]) -> None:
        """Put the jobs at the end of the queue, and start threads for them as `size` allows."""
        now = time.monotonic()
        with self._changed:
            self._queue.extend((job, now) for job in jobs)
            self._dispatch(len(jobs))

    def close(self) -> None:
        """Tell each thread to end after its current job, without waiting. No queued job starts."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @abstractmethod
    def _run_job(self, job: Job) -> None:
        """Run one job, on a thread of the pool."""

    def _dispatch(self, new_jobs: int) -> None:
        """Wake or start threads for that many new jobs. The caller holds `_changed`."""
        self._changed.notify(new_jobs)
        while self._thread_count < min(self.size, len(self._queue) + len(self._running)):
            self._start_thread(self._thread_count + 1)
            self._thread_count += 1

    def _start_thread(self, number: int) -> None:
        """Start a daemon thread that calls `_run_jobs`. `number` counts the threads from 1."""
        threading.Thread(target=self._run_jobs, name=self.name, daemon=True).start()

    def _run_jobs(self) -> None:
        # Each job is a local of its own call, so that an idle thread keeps no finished job alive.
        while self._run_next_job():
            pass

    def _run_next_job(self) -> bool:
        """Wait for a job and run it. Return False if this thread should end instead."""
        job = self._take_job()
        if job is None:
            return False
        try:
            self._run_job(job)
        finally:
            self._job_ended(threading.current_thread())
        return True

    def _take_job(self) -> Job | None:
        """Wait for a job, and record it as running. Return None if this thread should end."""
        timeout: float | None = self.idle_seconds
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._queue or self._closed, timeout):
                    if self._closed:
                        return None
                    job, _ = self._queue.popleft()
                    self._running[threading.current_thread()] = job, time.monotonic()
                    return job
                if not self.keeps_idle_threads:
                    self._thread_count -= 1
            # A server or a proxy may drop an idle connection, which would fail the next job.
            connections.close_all()
            if not self.keeps_idle_threads:
                return None
            timeout = None

    def _job_ended(self, thread_or_task: object) -> None:
        with self._changed:
            del self._running[thread_or_task]
