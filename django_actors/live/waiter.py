"""Run the database work of one async waiter on the right thread, in its caller's context.

A *waiter* is async code that waits for a change: a live query's `watch()` or stream, or a message's
`await_()`. Between its waits it has sync work to do, such as running the query again. Thousands may
wait at once, so they cannot each keep a thread and a connection. Instead they share the threads of
the *hub* (`hub.py`), which also polls the database for all of them.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error, connections

from django_actors.db import Database, database
from django_actors.db.connection_state import is_in_use
from django_actors.db.execution_context import ExecutionContext
from django_actors.exceptions import ActorBusy
from django_actors.live.hub import (
    HubExecutor,
    Subscription,
    SubscriptionKey,
    hub_for,
    read_versions,
)
from django_actors.mailbox.store.versions import Version
from django_actors.timing.backoff import Deadline, backoff

T = TypeVar("T")

#: Seconds between the polls of a waiter that cannot use the hub.
_OWN_POLL_INTERVAL = 0.05
#: A wait for a message keeps its caller's connections open for this many seconds.
_SHORT_WAIT = 0.02
#: While the database is unavailable, the seconds between attempts double from the first value up to
#: the second.
_FIRST_RETRY_WAIT, _LONGEST_RETRY_WAIT = 0.02, 1.0


class AsyncWaiter:
    """Runs one waiter's sync work, and subscribes the waiter to changes.

    Create it on the *caller's thread*: the thread on which `sync_to_async` runs the caller's sync
    code. The work later runs with that thread's context variables and django-tenants schemas, or
    with those of `execution_context`.

    Normally the work runs on the hub's threads. But the hub's connections cannot see an open
    transaction of the caller's, as under `TestCase`, or an in-memory database. And a connection
    that a `QuerySet.iterator()` is reading must not be closed. In those cases
    `uses_callers_thread` is true: the work runs on the caller's thread, and the waiter polls for
    itself.
    """

    def __init__(self, db: Database, execution_context: ExecutionContext | None = None) -> None:
        self.alias = db.alias
        self.hub = hub_for(db.alias)
        any_in_use = any(map(is_in_use, connections.all(initialized_only=True)))
        self.uses_callers_thread = any_in_use or db.in_transaction or db.is_in_memory
        self._execution_context = execution_context or ExecutionContext.current()

    def read(self, db: Database, work: Callable[[Database], T]) -> T:
        """Return the result of a quick read. Call this from the caller's thread, which it blocks.

        If that thread has no open connection, the read runs on a thread of the hub. Otherwise many
        waiters that began at once would each open a connection.
        """
        if self.uses_callers_thread or db.connection.connection is not None:
            return work(db)
        return self.hub.outcome_pool.submit(lambda: work(database(self.alias))).result()

    def close_callers_connections(self) -> None:
        """Close the connections of the caller's thread, which would stay open during the wait.

        Call this from that thread. It does nothing if the waiter needs those connections.
        """
        if not self.uses_callers_thread:
            for connection in connections.all(initialized_only=True):
                # Another of the caller's tasks may have begun to use a connection by now.
                if not is_in_use(connection):
                    connection.close()

    @contextmanager
    def closing_callers_connections_soon(self) -> Iterator[None]:
        """On the event loop: close the caller's connections, unless the block ends within moments.

        Many waits take less time than the caller would need to connect again.
        """

        async def close() -> None:
            await asyncio.sleep(_SHORT_WAIT)
            await sync_to_async(self.close_callers_connections)()

        closing = asyncio.create_task(close())
        try:
            yield
        finally:
            closing.cancel()

    async def run(self, work: Callable[[Database], T], pool: HubExecutor | None = None) -> T:
        """Run sync work in the waiter's context, by default on the hub's pool for queries."""

        def run_in_context() -> T:
            # `sync_to_async` has brought the context variables to this thread, but not the schemas.
            in_context = ExecutionContext(copy_context(), self._execution_context.schemas)
            return in_context.run(work, database(self.alias))

        executor: Any = None if self.uses_callers_thread else pool or self.hub.query_pool
        job = sync_to_async(
            run_in_context, thread_sensitive=self.uses_callers_thread, executor=executor
        )
        return await asyncio.create_task(job(), context=self._execution_context.context.copy())

    async def run_with_retries(self, work: Callable[[Database], T]) -> T:
        """Run sync work like `run`, and retry for as long as the database is down or locked."""
        failures = 0
        while True:
            try:
                return await self.run(partial(_attempt, work))
            except _DatabaseUnavailable:
                failures += 1
            await asyncio.sleep(backoff(failures, _FIRST_RETRY_WAIT, _LONGEST_RETRY_WAIT))

    @contextmanager
    def subscribe(self, key: SubscriptionKey, seen: Version) -> Iterator[Subscription]:
        """Subscribe to an actor or a message during the block, starting from the version `seen`."""
        if self.uses_callers_thread:
            yield _PollingSubscription(key, seen, self)
            return
        subscription = Subscription(key, seen)
        self.hub.add(subscription)
        try:
            yield subscription
        finally:
            self.hub.remove(subscription)


class _PollingSubscription(Subscription):
    """A subscription that polls on the caller's thread, for a waiter that cannot use the hub."""

    def __init__(self, key: SubscriptionKey, seen: Version, waiter: AsyncWaiter) -> None:
        super().__init__(key, seen)
        self._waiter = waiter

    async def wait_for_change(self, seconds: float | None = None) -> bool:
        deadline = Deadline(math.inf if seconds is None else seconds)
        while deadline.remaining:
            current = await self._waiter.run_with_retries(lambda db: read_versions(db, [self.key]))
            if current.get(self.key) != self.seen:
                return True
            await asyncio.sleep(min(_OWN_POLL_INTERVAL, deadline.remaining))
        return False


def can_retry_later(db: Database, error: BaseException) -> bool:
    """Return whether the error only means that the database is down or locked for now.

    If the connection was lost, this also closes it, so that the next attempt reconnects. So call it
    on the thread that owns `db`.
    """
    return isinstance(error, ActorBusy) or (not db.in_transaction and db.recover(error))


class _DatabaseUnavailable(Exception):
    """Tells `run_with_retries`, on the event loop, that an attempt on a thread may be repeated."""


def _attempt(work: Callable[[Database], T], db: Database) -> T:
    try:
        return work(db)
    except (ActorBusy, Error) as error:
        if can_retry_later(db, error):
            raise _DatabaseUnavailable from error
        raise
