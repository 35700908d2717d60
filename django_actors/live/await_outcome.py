"""Waits for a message's outcome from async code, for `MessageReference.await_()`.

Like `mailbox.wait`, it runs the actor's mailbox if nobody else does. Between its checks it holds no
thread and no database connection: the checks run on thread pools that the process shares, and the
process's one poller (`live.hub`) wakes the coroutine when the message's status changes.
"""

import asyncio
from concurrent.futures import Future
from functools import partial
from typing import TypeVar
from uuid import UUID

from django_actors.db import Database, database
from django_actors.identifiers import Address
from django_actors.live.waiter import AsyncWaiter
from django_actors.mailbox.wait import (
    LONGEST_PAUSE,
    AwaitedMessage,
    CallResult,
    Check,
    check_message,
)
from django_actors.timing.backoff import Deadline

T = TypeVar("T")

#: How often all the waiters of a process, together, try to run their actors' mailboxes.
_CHECKS_PER_SECOND = 200


async def await_message(
    waiter: AsyncWaiter, address: Address, request_id: UUID, status: str, deadline: Deadline
) -> CallResult:
    """Wait until the message, last seen with this unfinished `status`, ends or the time is up."""
    held_up_by = ""

    def check(db: Database, *, may_run: bool) -> Check:
        # Each check may run on another thread, and so on another connection.
        awaited = AwaitedMessage(db.retrier(0), address, request_id, was_seen_unfinished=True)
        return check_message(awaited, may_run=may_run)

    with waiter.subscribe(request_id, status) as subscription:
        while True:
            job = waiter.hub.turn_pool.submit(lambda: check(database(waiter.alias), may_run=True))
            if checked := await _result_if_started(job):
                if checked.result:
                    return checked.result
                held_up_by = checked.batch.held_up_by if checked.batch else ""
                if checked.can_continue and deadline.remaining:
                    continue
            shortest_pause = len(waiter.hub.subscriptions) / _CHECKS_PER_SECOND
            pause = min(max(deadline.next_pause(LONGEST_PAUSE), shortest_pause), deadline.remaining)
            if await subscription.wait_for_change(pause) or not deadline.remaining:
                subscription.mark_seen(subscription.latest)
                checked = await waiter.run(partial(check, may_run=False), waiter.hub.outcome_pool)
                if checked.result or not deadline.remaining:
                    return checked.result or CallResult(request_id, None, held_up_by=held_up_by)


async def _result_if_started(job: Future[T]) -> T | None:
    """Return the job's result or, if no thread starts it within `LONGEST_PAUSE`, cancel it.

    Slow turns of other actors may occupy the whole pool, while a worker finishes this message.
    """
    awaited = asyncio.wrap_future(job)
    try:
        await asyncio.wait([awaited], timeout=LONGEST_PAUSE)
        return None if job.cancel() else await awaited
    finally:
        awaited.cancel()
