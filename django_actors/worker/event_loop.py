"""The thread on which async channels run, and a pool that has its jobs run there."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from django_actors.db.connection_state import close_old_connections
from django_actors.worker.pool import Job, Pool
from django_actors.worker.thread_group import ThreadGroup

_WINDING_UP = 3.0


class EventLoop:
    """It starts with the first job, and ends when all its pools are closed."""

    def __init__(self, group: ThreadGroup) -> None:
        self.group = group
        self.pools: list[AsyncPool[Any]] = []
        self.loop: asyncio.AbstractEventLoop | None = None

    def call(self, callback: Callable[[], object]) -> None:
        if self.loop is None:
            self.loop = asyncio.new_event_loop()
            self.group.start("event-loop", self._run, awaited=False)
        self.loop.call_soon_threadsafe(callback)

    def _run(self) -> None:
        async def serve() -> None:
            await asyncio.gather(*(pool.serve() for pool in self.pools))

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # type: ignore[arg-type,return-value]
            runner.run(serve(), context=Context())


class AsyncPool(Pool[Job]):
    def __init__(
        self, events: EventLoop, name: str, run: Callable[[Job], Awaitable[None]], **options: Any
    ) -> None:
        super().__init__(events.group, name, run, **options)
        self._events, self._arun, self._stirred = events, run, asyncio.Event()
        self._tidying_since, self._wound_up = math.inf, threading.Event()
        events.pools.append(self)

    def _start(self, count: int) -> None:
        if count:
            self._events.call(self._stirred.set)

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        if was_open and self._events.loop:
            self._events.call(self._stirred.set)
            if not self._wound_up.wait(_WINDING_UP):
                self.group.stop(f"A thread of {self.name} is stuck in a send.", by_stuck_job=True)

    def is_stuck(self, seconds: float) -> bool:
        """One job can block them all: on the loop, or on the thread that it leaves behind."""
        return bool(self.running_for(seconds)) or time.monotonic() - self._tidying_since > seconds

    async def serve(self) -> None:
        # So that what its jobs give to sync_to_async has one thread, and waits for no other pool.
        async with ThreadSensitiveContext():
            tidying = asyncio.create_task(self._tidy())
            while await self._stirred.wait() and not self._closed:
                self._stirred.clear()
                with self._changed:
                    while self._queue and len(self._running) < self.size:
                        job, _ = self._queue.popleft()
                        self._running[asyncio.create_task(self._do(job))] = job, time.monotonic()
            tidying.cancel()
            await sync_to_async(connections.close_all)()
            self._wound_up.set()

    async def _do(self, job: Job) -> None:
        try:
            if self.may_start(job):
                await self._arun(job)
                self.pace.record()
        finally:
            self._ended(asyncio.current_task())
            self._stirred.set()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(self.keep_connections)
            self._tidying_since = time.monotonic()
            await sync_to_async(close_old_connections if len(self) else connections.close_all)()
            self._tidying_since = math.inf
