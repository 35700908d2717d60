"""The one asyncio event loop on which a worker process, or its child, runs a project's coroutines.

A process has a single loop because async clients, such as `httpx.AsyncClient`, are tied to the loop
that first uses them, and a project shares them between its channels and tasks. The loop's thread
starts at the first use, and lasts as long as the process.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync

P = ParamSpec("P")
T = TypeVar("T")

_starting = threading.Lock()
#: The set that the enclosing `recording_thread_calls` block has yielded.
_thread_calls: ContextVar[set[Future[Any]] | None] = ContextVar(
    "django_actors_thread_calls", default=None
)


@contextmanager
def recording_thread_calls() -> Iterator[set[Future[Any]]]:
    """Yield a set that holds the unfinished calls which the block has passed to other threads.

    A cancel does not stop what a coroutine has given to `sync_to_async` or `asyncio.to_thread`.
    The set tells when that code has ended too. It has the calls of each `RecordingExecutor`.
    """
    calls = set[Future[Any]]()
    token = _thread_calls.set(calls)
    try:
        yield calls
    finally:
        _thread_calls.reset(token)


class RecordingExecutor(ThreadPoolExecutor):
    """An executor whose calls show in `recording_thread_calls`, such as the loop's default one."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(function, *args, **kwargs)
        if (calls := _thread_calls.get()) is not None:
            calls.add(future)
            future.add_done_callback(calls.discard)
        return future


def process_event_loop() -> asyncio.AbstractEventLoop:
    """Return this process's loop, which runs on a thread of its own."""
    with _starting:
        return _start_loop(os.getpid())


@cache
def _start_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start a loop. The cache is by process, since a forked process lacks the loop's thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(RecordingExecutor(thread_name_prefix="asyncio"))

    def run() -> None:
        asyncio.set_event_loop(loop)
        while True:
            # asyncio lets these two exceptions out of any task, and so stops the loop.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="actors-event-loop", daemon=True).start()
    return loop


def run_on_event_loop(function: Callable[[], Awaitable[T]]) -> T:
    """Await an `async def` function on the process's loop, and block this thread until it ends.

    Whatever the function passes to `sync_to_async`, such as an ORM query, runs on this thread.
    """
    # `async_to_sync` makes a new loop for each call, unless these attributes name a running one.
    thread_state = SyncToAsync.threadlocal
    thread_state.main_event_loop = process_event_loop()
    thread_state.main_event_loop_pid = os.getpid()
    try:
        return async_to_sync(function)()
    finally:
        thread_state.main_event_loop = None
