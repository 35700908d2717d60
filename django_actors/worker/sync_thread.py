"""The thread on which the sends of one async channel run their sync code, such as ORM queries.

A *send* is one call of a channel's function. Thousands of async sends may run at once, so they
share one thread and its database connections. A send may leave a connection in any state, even
while that send is still running. So the connections are reset whenever the thread passes from one
send to another. As in Django's async views, a transaction must therefore begin and end within one
call of `sync_to_async`.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from django_actors.db.connection_state import reset_connections
from django_actors.deliveries.send import Send
from django_actors.event_loop import RecordingExecutor
from django_actors.worker.thread_executor import reset_connections_after

P = ParamSpec("P")
T = TypeVar("T")

#: The send that the running asyncio task belongs to. It is None in the pool's own tasks.
_calling_send: ContextVar[Send | None] = ContextVar("django_actors_calling_send", default=None)


class SyncThread(RecordingExecutor):
    """An executor with one thread. Only the event loop's thread may call the methods."""

    def __init__(self, name: str) -> None:
        # The first reset on a thread begins to watch what is done with the thread's connections.
        super().__init__(1, name, initializer=reset_connections)
        #: The send that submitted the latest call, unless a reset has been submitted since.
        self._last_user: Send | None = None

    @asynccontextmanager
    async def running_sync_code(self) -> AsyncIterator[None]:
        """Have `sync_to_async` use this thread in the block, and in the tasks that it creates."""
        async with ThreadSensitiveContext() as context:
            SyncToAsync.context_to_thread_executor[context] = self
            yield

    @contextmanager
    def used_by(self, send: Send) -> Iterator[None]:
        """Count the block's sync code as this send's. The block needs an asyncio task to itself."""
        _calling_send.set(send)
        try:
            yield
        finally:
            if self._last_user is send:
                self._pass_to(None)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        send = _calling_send.get()
        if send and send is not self._last_user:
            self._pass_to(send)
        return super().submit(function, *args, **kwargs)

    def _pass_to(self, send: Send | None) -> None:
        if self._last_user:
            # Another send may be in the middle of a `QuerySet.aiterator()`.
            super().submit(reset_connections_after, self._last_user, keep_iterators=True)
        self._last_user = send
