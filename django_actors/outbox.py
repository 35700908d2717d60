"""The public API for deliveries: work that is slow or external, such as an email or a webhook.

`enqueue` stores a *delivery* in the caller's transaction. After the commit, a worker *claims* the
delivery, which reserves it for a limited time, and calls the function of its *channel* outside any
transaction. The worker then *acks* the delivery with a *verdict*, such as `Success` or `Retry`. If
the claim expires first, the delivery is claimed again, so it is sent at least once.

A project that sends from a loop of its own uses `Delivery.objects.claim`, `extend` and `ack`. The
functions here are entry points, and the package `deliveries` does the work.
"""

import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from typing import Any, Protocol, overload
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors.channels.declared import (
    DeclaredChannel,
    async_twin,
    database_to_write,
    enqueue_on,
)
from django_actors.deliveries import ack as service
from django_actors.deliveries import held_claims
from django_actors.deliveries.claim import claim_ttl, given_time
from django_actors.deliveries.lifecycle import cancel_delivery
from django_actors.deliveries.wait import Wait
from django_actors.erasure.deliveries import erase_recipient
from django_actors.identifiers import Id, parse_uuid, stored_name
from django_actors.models import Delivery
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    DeliveryReport,
    DeliveryStatus,
    Digest,
    Endpoint,
    Payload,
    Result,
    Retry,
    Snooze,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.registry.channels import (
    Backoff,
    ChannelOptions,
    Executor,
    options_among,
    parse_options,
    register,
)
from django_actors.registry.introspection import Source
from django_actors.registry.payloads import Conversion
from django_actors.timing import clock

__all__ = [
    "ClaimedDelivery",
    "Dead",
    "DeliveryReport",
    "DeliveryStatus",
    "Digest",
    "Endpoint",
    "Retry",
    "Snooze",
    "Success",
    "Suppressed",
    "Verdict",
    "acancel",
    "ack",
    "ack_many",
    "aenqueue",
    "aerase",
    "await_",
    "cancel",
    "channel",
    "enqueue",
    "erase",
    "extend",
    "wait",
]


def enqueue(
    channel: str,
    *,
    recipient: Id = "",
    payload: Any = None,
    idempotency_key: Id | None = None,
    run_after: clock.Duration | datetime | None = None,
    expires_at: clock.Duration | datetime | None = None,
    digest_key: Id | None = None,
    reply_to: Callable[[DeliveryReport], Any] | None = None,
    priority: int = 0,
    order_key: Id | None = None,
    fairness_key: Id = "",
) -> Delivery:
    """Store a delivery as part of the current transaction or turn, and return its row.

    The payload is plain JSON, unless the channel's function has a type hint for it. Enqueuing again
    with the same channel, recipient and `idempotency_key` returns the first row, or raises
    `IdempotencyConflict` if the payload differs.
    """
    return enqueue_on(
        channel,
        payload,
        reply_to,
        recipient=recipient,
        idempotency_key=idempotency_key,
        run_after=run_after,
        expires_at=expires_at,
        digest_key=digest_key,
        priority=priority,
        order_key=order_key,
        fairness_key=fairness_key,
    )


aenqueue = async_twin(enqueue)


class _ChannelDecorator(Protocol):
    """The type of `channel(...)`'s result, which infers payload and result from the function."""

    @overload
    def __call__(
        self, function: Callable[[ClaimedDelivery[Payload]], Awaitable[Result | Verdict]], /
    ) -> DeclaredChannel[Payload, Result]: ...
    @overload
    def __call__(
        self, function: Callable[[ClaimedDelivery[Payload]], Result | Verdict], /
    ) -> DeclaredChannel[Payload, Result]: ...


def channel(
    name: str,
    *,
    max_attempts: int = ChannelOptions.max_attempts,
    backoff: Backoff = ChannelOptions.backoff,
    timeout: clock.Duration | None = ChannelOptions.timeout,
    concurrency: int = ChannelOptions.concurrency,
    executor: Executor = ChannelOptions.executor,
    max_memory: str | int | None = None,
    max_runs_per_process: int | None = None,
    rate: str | None = None,
    rate_per_key: str | None = None,
    max_in_flight: int | None = None,
) -> _ChannelDecorator:
    """Register the function, plain or `async`, that sends a channel's deliveries.

    The function's return value is stored as the delivery's result, unless it is a verdict such as
    `Retry`. After an exception the delivery is retried, except that `NonRetryableError` makes it
    dead.

    `backoff` is the wait before the first retry, which then doubles, or a function from the number
    of attempts so far to the wait. A send may take `timeout`, or any time if that is None. A worker
    process runs up to `concurrency` sends at once. `rate`, `rate_per_key` and `max_in_flight` are
    limits for all workers together.

    With `executor="process"`, a plain function runs in a child process, where it can be stopped and
    can crash no other work. That process is killed past `max_memory`, and is replaced after
    `max_runs_per_process` sends.
    """
    options = options_among(locals())
    name, module_names = stored_name(name, "A channel's name"), sys._getframe(1).f_globals
    source = Source.of(module_names.get("__name__", ""))
    # Bad options are refused before the function is known. So they are checked here as for an async
    # function, which allows the most, and again below.
    parse_options(options, is_async=True)

    def declare(function: Callable[[ClaimedDelivery], Any], /) -> DeclaredChannel:
        conversion = Conversion(name, function, module_names)
        declared: DeclaredChannel = DeclaredChannel(
            name, function, source=source, conversion=conversion
        )
        declared = declared.with_options(**options)
        register(declared)
        return declared

    return declare


def ack(claimed: ClaimedDelivery, verdict: Verdict, *, now: datetime | None = None) -> None:
    """Record the verdict of one attempt at a claimed delivery.

    Raise `AckError`, and write nothing, unless the claim still holds.
    """
    if ack_many([(claimed, verdict)], now=now):
        raise service.lost(claimed)


def ack_many(
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]], *, now: datetime | None = None
) -> list[ClaimedDelivery]:
    """Record many verdicts, with one commit for each database.

    Return the claimed deliveries whose verdict was refused, because the claim did not hold.
    """
    by_alias: dict[str, list[tuple[ClaimedDelivery, Verdict]]] = defaultdict(list)
    for claimed, verdict in pairs:
        by_alias[service.require_credential(claimed)._database].append((claimed, verdict))
    at = given_time(now)
    return [
        refused
        for alias, pairs_on_database in by_alias.items()
        for refused in service.ack_many(database_to_write(alias), pairs_on_database, at)
    ]


def extend(claimed: ClaimedDelivery, ttl: clock.Duration, *, now: datetime | None = None) -> None:
    """Make a claim last for `ttl` from now, or raise `AckError` if the claim has been lost.

    `claimed` stays valid for a later `extend` or `ack`.
    """
    db = database_to_write(service.require_credential(claimed)._database)
    if not held_claims.extend(db, [claimed], claim_ttl(ttl), given_time(now)):
        raise service.lost(claimed)


def cancel(delivery_id: UUID | str, *, interrupt: bool = False) -> bool:
    """Cancel a delivery. Return True if it was pending or, with `interrupt`, is being sent.

    With `interrupt`, a running send is asked to stop, and is not tried again.
    """
    parsed = parse_uuid(delivery_id, "delivery_id")
    return parsed is not None and cancel_delivery(database_to_write(), parsed, interrupt=interrupt)


acancel = sync_to_async(cancel)


def erase(recipient: Id, channel: str | None = None) -> int:
    """Delete a recipient's deliveries, sent or not, on one channel or all. Return their number."""
    return erase_recipient(database_to_write(), recipient, channel)


aerase = sync_to_async(erase)


def wait(delivery_id: UUID | str, timeout: clock.Duration | None = None) -> DeliveryReport:
    """Wait until a worker has ended the delivery, and return its report. Raise `TimeoutError`."""
    return Wait(delivery_id, timeout).run()


async def await_(delivery_id: UUID | str, timeout: clock.Duration | None = None) -> DeliveryReport:
    """The async form of `wait`. It holds no thread while it waits."""
    return await Wait(delivery_id, timeout).arun()
