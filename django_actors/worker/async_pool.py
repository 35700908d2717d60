"""Run the sends of an async channel, as tasks on the process's event loop.

`channel_pools.py` gives each async channel an `AsyncPool`. The pool has the interface of a `Pool`
of threads (`pool.py`), so the deliveries loop treats both kinds of channel alike. A *job* here is
one send: a call of the channel's function.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import Context
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from django_actors.db.connection_state import clean_up_connections
from django_actors.deliveries.send import Send
from django_actors.event_loop import process_event_loop
from django_actors.worker.pool import Pool
from django_actors.worker.sync_thread import SyncThread
from django_actors.worker.thread_group import ThreadGroup

#: Seconds that `AsyncPool.close` waits for the pool's database connections to be closed.
_CLOSE_TIMEOUT = 1.0


class AsyncPool(Pool[Send]):
    """A pool whose `run` is a coroutine function. Up to `size` jobs run at once, as asyncio tasks.

    Sync code that the jobs pass to `sync_to_async`, such as ORM queries, runs on one further thread
    for each pool. That *sync thread* (`sync_thread.py`) owns the pool's database connections.
    """

    def __init__(
        self, group: ThreadGroup, name: str, run: Callable[[Send], Awaitable[None]], **options: Any
    ) -> None:
        super().__init__(group, name, run, **options)
        self._arun = run
        #: Wakes `_serve` when a job has been added or has ended, or when the pool is closed.
        self._wake_event = asyncio.Event()
        #: The run of `_serve`, which starts with the first job.
        self._serving: Future[None] | None = None
        self._sync_thread = SyncThread(f"actors-{name}")

    def close(self) -> None:
        self._closed = True
        if self._serving:
            process_event_loop().call_soon_threadsafe(self._wake_event.set)
            wait([self._serving], _CLOSE_TIMEOUT)

    def _dispatch(self, new_jobs: int) -> None:
        """Wake `_serve`, where a pool of threads would wake or start threads."""
        if not new_jobs:
            return
        loop = process_event_loop()
        if self._serving is None:
            # The empty context keeps this thread's context variables away from the jobs.
            self._serving = Context().run(asyncio.run_coroutine_threadsafe, self._serve(), loop)
        loop.call_soon_threadsafe(self._wake_event.set)

    async def _serve(self) -> None:
        """Start a task for each queued job as `size` allows, until the pool is closed."""
        with self.group.stopping_if_it_raises(self.name):
            async with self._sync_thread.running_sync_code():
                cleanup = asyncio.create_task(self._keep_closing_old_connections())
                while await self._wake_event.wait() and not self._closed:
                    self._wake_event.clear()
                    self._start_queued_jobs()
                cleanup.cancel()
                await sync_to_async(connections.close_all)()

    def _start_queued_jobs(self) -> None:
        with self._changed:
            while self._queue and len(self._running) < self.size:
                job, _ = self._queue.popleft()
                task = asyncio.create_task(self._arun_job(job))
                self._running[task] = job, time.monotonic()

    async def _arun_job(self, job: Send) -> None:
        with self.group.stopping_if_it_raises(self.name):
            try:
                if self.may_start(job):
                    with self._sync_thread.used_by(job):
                        await self._arun(job)
                    self.throughput.record()
            finally:
                self._job_ended(asyncio.current_task())
                self._wake_event.set()

    async def _keep_closing_old_connections(self) -> None:
        """Periodically close the sync thread's broken connections, or all if the pool is idle."""
        while True:
            await asyncio.sleep(self.idle_seconds)
            await sync_to_async(clean_up_connections if len(self) else connections.close_all)()
