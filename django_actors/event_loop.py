"""The one asyncio event loop on which a worker process, or its child, runs a project's coroutines.

A process has a single loop because async clients, such as `httpx.AsyncClient`, are tied to the loop
that first uses them, and a project shares them between its channels and tasks. The loop's thread
starts at the first use, and lasts as long as the process.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from asgiref.sync import SyncToAsync, async_to_sync

T = TypeVar("T")

_starting = threading.Lock()


def process_event_loop() -> asyncio.AbstractEventLoop:
    """Return this process's loop, which runs on a thread of its own."""
    with _starting:
        return _start_loop(os.getpid())


@cache
def _start_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start a loop. The cache is by process, since a forked process lacks the loop's thread."""
    loop = asyncio.new_event_loop()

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
