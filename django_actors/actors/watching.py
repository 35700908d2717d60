"""Peeking at an actor through a query, and watching it through a live one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from asgiref.sync import sync_to_async

from django_actors.actors.message_reference import returned
from django_actors.codec import dumps, sealed
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import Database, database, write_alias
from django_actors.db.execution_context import ExecutionContext
from django_actors.exceptions import InvalidArguments, SecretUnavailable, UndecodableValue
from django_actors.live.hub import Subscription
from django_actors.live.waiter import AsyncWaiter
from django_actors.mailbox.peek import peek
from django_actors.mailbox.store import versions
from django_actors.mailbox.store.versions import Version
from django_actors.mailbox.wait import CallResult
from django_actors.registry import Unrunnable
from django_actors.routing import chosen
from django_actors.sending import sending

if TYPE_CHECKING:
    from django_actors.actors.handles import Args, Kwargs, Target

T = TypeVar("T")


class Seen(NamedTuple):
    version: Version
    result: Any
    #: The result as it would be stored.
    text: str


class Peek:
    """A query of one actor, with its arguments."""

    def __init__(self, target: Target, args: Args, kwargs: Kwargs) -> None:
        if not target.operation.is_query:
            raise InvalidArguments(f"{target} is an @operation. Only a @query can be peeked at.")
        if target.idempotency_key or target.reply_to or target.run_after is not None:
            raise InvalidArguments(
                f"{target}: a peek is not stored, so has no idempotency_key, reply_to or run_after."
            )
        self.target, self.address = target, target.bound.actor_address
        self.arguments = target.operation.encode_arguments(args, kwargs)

    def run(self, db: Database, *, was_allowed: bool = False, vouched: bool = False) -> Seen:
        """The hook comes as late as it can, so that nothing is given that is newer than its word.

        Only for one who `was_allowed` until now does it come after the project's own code.
        """
        instance, version = versions.read_actor(db, self.address, vouched=vouched)
        message = self.target.new_message(self.address, self.arguments)
        message.max_attempts = 1
        if not was_allowed:
            self.target.authorize(db, message)
        try:
            with sending(message.work) as message.carried:
                call = peek(db, message, instance) or CallResult(message.request_id, None)
        except Unrunnable as lacking:
            lacks_key = isinstance(lacking.__cause__, SecretUnavailable)
            raise (SecretUnavailable if lacks_key else UndecodableValue)(f"{lacking}.") from None
        if was_allowed:
            self.target.authorize(db, message)
        result = returned(self.target.reference(db, message.request_id), call)
        return Seen(version, result, dumps(call.stored_result))


class Watch(Generic[T]):
    """Looks again after each change, and has `present` make something of each different result."""

    def __init__(self, peek: Peek, present: Callable[[Seen], T]) -> None:
        require_live(peek.target)
        self.peek, self.present = peek, present
        self.version: Version = None
        self._text: str | None = None
        #: Called before and after each later look. It raises if the watcher may no longer watch.
        self.check_watcher: Callable[[], None] = lambda: None

    def look(self, db: Database) -> list[T]:
        """Empty if the result is what it was."""
        self.check_watcher()
        # Or after a failover, the next result could be older than this one.
        seen = self.peek.run(db, was_allowed=self._text is not None, vouched=True)
        news = [] if sealed.equivalent(seen.text, self._text or "") else [self.present(seen)]
        if news:
            # The query, or the wait for a standby, may have taken long.
            self.check_watcher()
        self.version, self._text = seen.version, seen.text
        return news

    async def look_again(self, seat: AsyncWaiter, follower: Subscription) -> list[T]:
        follower.saw(follower.latest)
        news = await seat.run_patiently(self.look)
        follower.saw(self.version)
        return news


def require_live(target: Target) -> None:
    if not target.operation.options.live:
        raise InvalidArguments(
            f"{target.operation.label} cannot be watched. Declare it with @query(live=True)."
        )


def results(peek: Peek) -> AsyncGenerator[Any, None]:
    refuse_inside_turn(f"a change of {peek.address}")
    # Taken now, since a streaming response is read after the view's surroundings have gone.
    watch, around = Watch(peek, lambda seen: seen.result), ExecutionContext.present()
    fixed = peek.target.bound.actor_database or chosen()
    alias = fixed or write_alias()
    is_from_async_code = asyncio._get_running_loop() is not None

    def take_seat(*, is_unmoved: bool) -> AsyncWaiter:
        """Schemas, and what a router keeps for each thread, are not to be had on an event loop."""
        schemas = ExecutionContext.present().schemas if is_from_async_code else around.schemas
        db = database(None if is_from_async_code and is_unmoved else alias)
        seat = AsyncWaiter(db, around._replace(schemas=schemas))
        seat.sit_down()
        return seat

    async def generate() -> AsyncGenerator[Any, None]:
        seat = await sync_to_async(take_seat)(is_unmoved=not fixed and write_alias() == alias)
        news = await seat.run_patiently(watch.look)
        with seat.following(peek.address, watch.version) as follower:
            while True:
                for result in news:
                    yield result
                await follower.changed()
                news = await watch.look_again(seat, follower)

    return generate()
