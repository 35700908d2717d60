"""Where the sync code of one who waits is run, and with what around it."""

import asyncio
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
from django_actors.live.hub import Subject, Subscription, hub_for, read_versions
from django_actors.live.thread_pool import ThreadPool
from django_actors.mailbox.store.versions import Version
from django_actors.timing.backoff import Deadline, backoff

T = TypeVar("T")

_PRIVATE_POLL = 0.05
_LONGEST_RECONNECT_WAIT = 1.0


class AsyncWaiter:
    """Normally on the few threads that a process shares, with the caller's context and schemas.

    What a transaction has written, as under `TestCase`, only its own connection can see, and an
    iterator needs its connection too. From inside either, the seat is private: on the caller's
    thread, where it asks for itself.
    """

    def __init__(self, db: Database, around: ExecutionContext | None = None) -> None:
        self.alias, self.hub = db.alias, hub_for(db.alias)
        in_use = any(map(is_in_use, connections.all(initialized_only=True)))
        self.is_private = in_use or db.in_transaction or db.is_private
        self._context, self._schemas = around or ExecutionContext.present()

    def read(self, db: Database, work: Callable[[Database], T]) -> T:
        """From the caller's thread, but opening no connection there: a crowd may come at once."""
        if self.is_private or db.connection.connection is not None:
            return work(db)
        return self.hub.collectors.submit(lambda: work(database(self.alias))).result()

    def sit_down(self) -> None:
        """Close this thread's connections, which would stay open for as long as it waits."""
        if not self.is_private:
            connections.close_all()

    async def run(self, work: Callable[[Database], T], runners: ThreadPool | None = None) -> T:
        def there() -> T:
            around = ExecutionContext(copy_context(), self._schemas)
            return around.run(work, database(self.alias))

        readers: Any = None if self.is_private else runners or self.hub.readers
        job = sync_to_async(there, thread_sensitive=self.is_private, executor=readers)
        return await asyncio.create_task(job(), context=self._context.copy())

    async def run_patiently(self, work: Callable[[Database], T]) -> T:
        """It goes on trying for as long as the database is away."""
        failures = 0
        while not (found := await self.run(partial(_unless_away, work))):
            failures += 1
            await asyncio.sleep(backoff(failures, 0.02, _LONGEST_RECONNECT_WAIT))
        return found[0]

    @contextmanager
    def following(self, subject: Subject, seen: Version) -> Iterator[Subscription]:
        if self.is_private:
            yield _PrivateFollower(subject, seen, self)
            return
        follower = Subscription(subject, seen)
        self.hub.add(follower)
        try:
            yield follower
        finally:
            self.hub.remove(follower)


class _PrivateFollower(Subscription):
    def __init__(self, subject: Subject, seen: Version, seat: AsyncWaiter) -> None:
        super().__init__(subject, seen)
        self.seat = seat

    async def changed(self, seconds: float | None = None) -> bool:
        deadline = Deadline(float("inf") if seconds is None else seconds)
        while deadline.remaining:
            found = await self.seat.run_patiently(lambda db: read_versions(db, [self.subject]))
            if found.get(self.subject) != self.seen:
                return True
            await asyncio.sleep(min(_PRIVATE_POLL, deadline.remaining))
        return False


def is_away(db: Database, error: BaseException) -> bool:
    """Whether it only says that the database is down or locked, and a later try may do."""
    return isinstance(error, ActorBusy) or (not db.in_transaction and db.recover(error))


def _unless_away(work: Callable[[Database], T], db: Database) -> list[T]:
    try:
        return [work(db)]
    except (ActorBusy, Error) as error:
        if is_away(db, error):
            return []
        raise
