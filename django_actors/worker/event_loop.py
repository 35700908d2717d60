"""Run the sends of async channels, as tasks on one event loop for each database.

`in_flight.py` gives each async channel an `AsyncPool`. The pool has the interface of a `Pool` of
threads (`pool.py`), so the deliveries loop treats both kinds of channel alike. A *job* here is one
send: a call of the channel's function.
"""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from django_actors.db.connection_state import clean_up_connections
from django_actors.thread_pool import Job
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup

#: Seconds that `AsyncPool.close` waits for the pool to shut down, before it reports a stuck send.
_CLOSE_TIMEOUT = 3.0


class EventLoop:
    """A thread that runs an asyncio event loop for some `AsyncPool`s.

    The thread starts with the first job, and ends when all the pools are closed. Create every pool
    before adding a job to any.
    """

    def __init__(self, group: ThreadGroup) -> None:
        self.group = group
        self.pools: list[AsyncPool[Any]] = []
        #: None until the thread has been started.
        self.loop: asyncio.AbstractEventLoop | None = None

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Have the event loop call `callback`, and start the loop's thread if need be."""
        if self.loop is None:
            self.loop = asyncio.new_event_loop()
            self.group.start("event-loop", self._run, awaited=False)
        self.loop.call_soon_threadsafe(callback)

    def _run(self) -> None:
        async def serve_pools() -> None:
            await asyncio.gather(*(pool.serve() for pool in self.pools))

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # type: ignore[arg-type,return-value]
            # The empty context keeps this thread's context variables away from the jobs.
            runner.run(serve_pools(), context=Context())


class AsyncPool(Pool[Job]):
    """A pool whose `run` is a coroutine function. Up to `size` jobs run at once, as asyncio tasks.

    Sync code that the jobs pass to `sync_to_async`, such as ORM queries, runs on one further thread
    for each pool. That *sync thread* owns the pool's database connections.
    """

    def __init__(
        self,
        event_loop: EventLoop,
        name: str,
        run: Callable[[Job], Awaitable[None]],
        **options: Any,
    ) -> None:
        super().__init__(event_loop.group, name, run, **options)
        self._event_loop = event_loop
        self._arun = run
        #: Wakes `serve` when a job has been added or has ended, or when the pool is closed.
        self._wake_event = asyncio.Event()
        self._has_shut_down = threading.Event()
        #: When the sync thread was asked to close old connections; infinity once it has done so.
        self._cleanup_requested_at = math.inf
        event_loop.pools.append(self)

    def close(self) -> None:
        """Shut the pool down and wait for that. Stop the thread group if a job prevents it."""
        was_open, self._closed = not self._closed, True
        if was_open and self._event_loop.loop:
            self._event_loop.call_soon(self._wake_event.set)
            if not self._has_shut_down.wait(_CLOSE_TIMEOUT):
                self.group.stop(f"A thread of {self.name} is stuck in a send.", by_stuck_job=True)

    def is_stuck(self, seconds: float) -> bool:
        """Return True if any one job has run for that long, since one job can block all the rest.

        A job can block the event loop. It can also block the sync thread, even after the job has
        been cancelled, which shows when that thread does not get to the periodic clean-up.
        """
        is_sync_thread_blocked = time.monotonic() - self._cleanup_requested_at > seconds
        return bool(self.running_for(seconds)) or is_sync_thread_blocked

    async def serve(self) -> None:
        """Start a task for each queued job as `size` allows, until the pool is closed."""
        # This gives the pool its own sync thread, so that its jobs wait for no other pool's.
        async with ThreadSensitiveContext():
            cleanup = asyncio.create_task(self._keep_closing_old_connections())
            while await self._wake_event.wait() and not self._closed:
                self._wake_event.clear()
                with self._changed:
                    while self._queue and len(self._running) < self.size:
                        job, _ = self._queue.popleft()
                        task = asyncio.create_task(self._arun_job(job))
                        self._running[task] = job, time.monotonic()
            cleanup.cancel()
            await sync_to_async(connections.close_all)()
            self._has_shut_down.set()

    def _dispatch(self, new_jobs: int) -> None:
        """Wake `serve`, where a pool of threads would wake or start threads."""
        if new_jobs:
            self._event_loop.call_soon(self._wake_event.set)

    async def _arun_job(self, job: Job) -> None:
        try:
            if self.may_start(job):
                await self._arun(job)
                self.throughput.record()
        finally:
            self._job_ended(asyncio.current_task())
            self._wake_event.set()

    async def _keep_closing_old_connections(self) -> None:
        """Periodically close the sync thread's broken connections, or all if the pool is idle."""
        while True:
            await asyncio.sleep(self.idle_seconds)
            self._cleanup_requested_at = time.monotonic()
            await sync_to_async(clean_up_connections if len(self) else connections.close_all)()
            self._cleanup_requested_at = math.inf
