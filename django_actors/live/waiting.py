"""`wait`, for async code. Between its looks it holds no thread and no connection."""

import asyncio
from concurrent.futures import Future
from functools import partial
from typing import TypeVar
from uuid import UUID

from django_actors.db import Database, database
from django_actors.identifiers import Address
from django_actors.live.waiter import AsyncWaiter
from django_actors.mailbox.wait import LONGEST_PAUSE, CallResult, Waiter
from django_actors.timing.backoff import Deadline

T = TypeVar("T")

#: However many wait in a process, they try this often a second, together, to run their own mail.
_TRIES_A_SECOND = 200


async def await_message(
    seat: AsyncWaiter, address: Address, id_: UUID, status: str, deadline: Deadline
) -> CallResult:
    held_up_by = ""

    def look(db: Database, *, may_run: bool) -> tuple[CallResult | None, Waiter]:
        waiter = Waiter(db.retrier(0), address, id_, has_waited=True)
        return waiter.look(may_run=may_run), waiter

    with seat.following(id_, status) as follower:
        while True:
            helping = seat.hub.helpers.submit(lambda: look(database(seat.alias), may_run=True))
            result, waiter = await _unless_it_must_queue(helping) or (None, None)
            if result:
                return result
            held_up_by = waiter.held_up_by if waiter else held_up_by
            if waiter and waiter.batch.moves and deadline.remaining:
                continue
            crowd = len(seat.hub.followers) / _TRIES_A_SECOND
            pause = min(max(deadline.next_pause(LONGEST_PAUSE), crowd), deadline.remaining)
            if await follower.changed(pause) or not deadline.remaining:
                follower.saw(follower.latest)
                result, _ = await seat.run(partial(look, may_run=False), seat.hub.collectors)
                if result or not deadline.remaining:
                    return result or CallResult(id_, None, held_up_by=held_up_by)


async def _unless_it_must_queue(job: Future[T]) -> T | None:
    """Others' slow turns may have every helper, and must not keep this one from its answer."""
    awaited = asyncio.wrap_future(job)
    try:
        await asyncio.wait([awaited], timeout=LONGEST_PAUSE)
        return None if job.cancel() else await awaited
    finally:
        awaited.cancel()
