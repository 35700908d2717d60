"""Run a query on an actor's committed state, once for `peek()` or after each change for `watch()`.

A *peek* runs a `@query` without locking the actor, without waiting for its pending messages, and
without storing a message. Watching a *live query*, one declared with `@query(live=True)`, is a peek
that is repeated whenever the actor's *version* changes: a value that differs after each change of
the actor's state. `live/__init__.py` tells how a change is noticed.

The operation handles in `handles.py` and the `WatchView` in `http/watch.py` call this module.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from asgiref.sync import sync_to_async

from django_actors.actors.message_reference import result_or_raise
from django_actors.carried import sending
from django_actors.codec import dumps, sealed
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import Database, database, write_alias
from django_actors.db.execution_context import ExecutionContext
from django_actors.exceptions import InvalidArguments, SecretUnavailable, UndecodableValue
from django_actors.live.hub import Subscription
from django_actors.live.waiter import AsyncWaiter
from django_actors.mailbox.call import peek
from django_actors.mailbox.store import versions
from django_actors.mailbox.store.versions import Version
from django_actors.mailbox.wait import CallResult
from django_actors.registry import Unrunnable
from django_actors.routing import routed_alias

if TYPE_CHECKING:
    from django_actors.actors.handles import Args, Kwargs, Target

T = TypeVar("T")


class PeekResult(NamedTuple):
    """What one run of a query returned."""

    #: The version of the actor whose state the query read.
    version: Version
    #: The query's return value.
    result: Any
    #: The same value as JSON, in the form that would be stored, with any secret encrypted.
    text: str


class Peek:
    """A query of one actor, with its arguments checked and encoded, that can be run many times."""

    def __init__(self, target: Target, args: Args, kwargs: Kwargs) -> None:
        if not target.operation.is_query:
            raise InvalidArguments(f"{target} is an @operation. Only a @query can be peeked at.")
        if target.idempotency_key or target.reply_to or target.run_after is not None:
            raise InvalidArguments(
                f"{target}: a peek is not stored, so has no idempotency_key, reply_to or run_after."
            )
        self.target = target
        self.address = target.bound.actor_address
        self.arguments = target.operation.encode_arguments(args, kwargs)

    def run(
        self, db: Database, *, was_authorized: bool = False, wait_for_replica: bool = False
    ) -> PeekResult:
        """Read the actor's state, ask the authorization hook, and run the query.

        The hook is asked after the state is read, so that a caller gets no state that is newer than
        its permission. The query may read other tables too, so if an earlier run `was_authorized`,
        the hook is asked after the query. A caller that was never authorized must not get to run
        the project's code.

        With `wait_for_replica`, the state that was read is one that no failover can undo.
        """
        instance, version = versions.read_actor(db, self.address, replicated=wait_for_replica)
        message = self.target.new_message(self.address, self.arguments)
        # The message is never stored, so nothing could retry it.
        message.max_attempts = 1
        if not was_authorized:
            self.target.authorize(db, message)
        try:
            with sending(message.work) as message.carried:
                call = peek(db, message, instance) or CallResult(message.request_id, None)
        except Unrunnable as error:
            # A stored message would wait for a process that can read the state. A peek must fail.
            if isinstance(error.__cause__, SecretUnavailable):
                raise SecretUnavailable(f"{error}.") from None
            raise UndecodableValue(f"{error}.") from None
        if was_authorized:
            self.target.authorize(db, message)
        result = result_or_raise(self.target.reference(db, message.request_id), call)
        return PeekResult(version, result, dumps(call.stored_result))


class QueryWatcher(Generic[T]):
    """Reruns a live query for one client, and reports each result that differs from the last.

    `render` turns a result into what the client gets, such as the text of a server-sent event. It
    runs on the same thread as the query, so it may use the database.
    """

    def __init__(self, query: Peek, render: Callable[[PeekResult], T]) -> None:
        operation = query.target.operation
        if not operation.options.live:
            raise InvalidArguments(
                f"{operation.label} cannot be watched. Declare it with @query(live=True)."
            )
        self.query = query
        self._render = render
        #: The actor's version at the last run.
        self.version: Version = None
        #: The last result as JSON, or None before the first run.
        self._last_text: str | None = None
        #: Called before each run, and again before a new result is reported. It raises if the
        #: client may no longer watch. A stream sets it, to check that its user is still logged in.
        self.check_access: Callable[[], None] = lambda: None

    def run_query(self, db: Database) -> list[T]:
        """Run the query. Return a list of the one rendered result, or [] if it has not changed."""
        self.check_access()
        is_first_run = self._last_text is None
        # Without the wait for the replica, a failover could make the next result an older one.
        peeked = self.query.run(db, was_authorized=not is_first_run, wait_for_replica=True)
        updates = []
        # A secret encrypts differently each time, so the texts cannot be compared with `==`.
        if not sealed.equivalent(peeked.text, self._last_text or ""):
            updates.append(self._render(peeked))
            # Access may have ended during a slow query, or during the wait for the replica.
            self.check_access()
        self.version, self._last_text = peeked.version, peeked.text
        return updates

    async def rerun_query(self, waiter: AsyncWaiter, subscription: Subscription) -> list[T]:
        """Call `run_query` after the subscription has reported a change, and return its result."""
        # This run deals with the change reported so far. One that is reported during the run must
        # wake the subscription again, unless the run has read that very version.
        subscription.mark_seen(subscription.latest)
        updates = await waiter.run_with_retries(self.run_query)
        subscription.mark_seen(self.version)
        return updates


def watch_results(query: Peek) -> AsyncGenerator[Any, None]:
    """Return the generator for `watch()`: it yields the query's result, then each new result."""
    refuse_inside_turn(f"a change of {query.address}")
    watcher = QueryWatcher(query, lambda peeked: peeked.result)
    # The context and the database are captured now, and not at the first iteration. A streaming
    # response is read only after the view has returned, and its middleware has reset both.
    callers_context = ExecutionContext.current()
    explicit_alias = query.target.bound.actor_database or routed_alias()
    alias = explicit_alias or write_alias()
    is_from_async_code = asyncio._get_running_loop() is not None

    def create_waiter(*, may_ask_router_again: bool) -> AsyncWaiter:
        """Create the waiter, on the thread that runs the caller's sync code.

        django-tenants keeps its schemas on that thread, and a router may keep its choice there. If
        `watch()` was called on an event loop, neither could be captured, so both are read here.
        """
        context = callers_context
        if is_from_async_code:
            context = context._replace(schemas=ExecutionContext.current().schemas)
        db = database() if is_from_async_code and may_ask_router_again else database(alias)
        waiter = AsyncWaiter(db, context)
        waiter.close_callers_connections()
        return waiter

    async def generate() -> AsyncGenerator[Any, None]:
        # If the router answers differently by now, its first answer came from a context that has
        # since ended, and that first answer must be kept.
        may_ask_router_again = not explicit_alias and write_alias() == alias
        waiter = await sync_to_async(create_waiter)(may_ask_router_again=may_ask_router_again)
        updates = await waiter.run_with_retries(watcher.run_query)
        with waiter.subscribe(query.address, watcher.version) as subscription:
            while True:
                for result in updates:
                    yield result
                await subscription.wait_for_change()
                updates = await watcher.rerun_query(waiter, subscription)

    return generate()
