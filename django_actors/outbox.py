"""Deliveries: whatever is slow or external, sent outside any transaction, at least once."""

import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from typing import Any, Protocol, overload
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors.channels.declared import DeclaredChannel, database_to_write, enqueue_on
from django_actors.deliveries import ack as service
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
from django_actors.registry.channels import Backoff, RetryPolicy, register
from django_actors.registry.payloads import Conversion
from django_actors.registry.sources import Source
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
    """Store a delivery, as part of the current transaction or turn.

    The payload is plain JSON, unless the channel is typed. The same channel, recipient and key give
    the same row, or `IdempotencyConflict` for another payload.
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


aenqueue = sync_to_async(enqueue)


class _Decorator(Protocol):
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
    max_attempts: int = RetryPolicy().max_attempts,
    backoff: Backoff = 10,
    timeout: clock.Duration = 300,
    concurrency: int = 4,
    rate: str | None = None,
    rate_per_key: str | None = None,
    max_in_flight: int | None = None,
) -> _Decorator:
    """Register the function, plain or `async`, that sends a channel's deliveries.

    What it returns is the result, unless that is a verdict. An exception is a retry, and
    `NonRetryableError` is dead. `backoff` is the first wait, which then doubles, or a function from
    the number of attempts so far to the wait. A worker keeps a send's claim alive for up to
    `timeout`, and runs up to `concurrency` sends at once. `rate`, `rate_per_key` and
    `max_in_flight` hold over all workers.
    """
    name, module_names = stored_name(name, "A channel's name"), sys._getframe(1).f_globals
    source = Source.of(module_names.get("__name__", ""))
    options = max_attempts, backoff, timeout, concurrency, rate, rate_per_key, max_in_flight
    # A mistake is refused here already. An async function allows the most.
    DeclaredChannel(name, await_).with_options(*options)  # type: ignore[arg-type]

    def declare(function: Callable[[ClaimedDelivery], Any], /) -> DeclaredChannel:
        conversion = Conversion(name, function, module_names)
        declared: DeclaredChannel = DeclaredChannel(
            name, function, source=source, conversion=conversion
        )
        register(declared := declared.with_options(*options))
        return declared

    return declare


def ack(claimed: ClaimedDelivery, verdict: Verdict, *, now: datetime | None = None) -> None:
    """End one attempt. Raises `AckError`, and writes nothing, unless the claim still holds."""
    if ack_many([(claimed, verdict)], now=now):
        raise service.lost(claimed)


def ack_many(
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]], *, now: datetime | None = None
) -> list[ClaimedDelivery]:
    """End many attempts in one commit a database, and give back the records that were refused."""
    by_alias: dict[str, list[tuple[ClaimedDelivery, Verdict]]] = defaultdict(list)
    for claimed, verdict in pairs:
        by_alias[service.require_credential(claimed)._database].append((claimed, verdict))
    at = given_time(now)
    return [
        refused
        for alias, its in by_alias.items()
        for refused in service.ack_many(database_to_write(alias), its, at)
    ]


def extend(claimed: ClaimedDelivery, ttl: clock.Duration, *, now: datetime | None = None) -> None:
    """Keep a claim for `ttl` from now. The record stays valid. Raises `AckError` if it is lost."""
    db = database_to_write(service.require_credential(claimed)._database)
    if not service.extend(db, [claimed], claim_ttl(ttl), given_time(now)):
        raise service.lost(claimed)


def cancel(delivery_id: UUID | str, *, interrupt: bool = False) -> bool:
    """Stop a delivery. True if it was pending or, with `interrupt`, if it is being sent.

    Such a send is asked to stop, and is not tried again.
    """
    parsed = parse_uuid(delivery_id, "delivery_id")
    return parsed is not None and cancel_delivery(database_to_write(), parsed, interrupt=interrupt)


acancel = sync_to_async(cancel)


def erase(recipient: Id, channel: str | None = None) -> int:
    """Delete the recipient's deliveries, sent or not, on one channel or all. Gives their number."""
    return erase_recipient(database_to_write(), recipient, channel)


aerase = sync_to_async(erase)


def wait(delivery_id: UUID | str, timeout: clock.Duration | None = None) -> DeliveryReport:
    """Give the report once a worker has ended the delivery, or raise `TimeoutError`."""
    return Wait(delivery_id, timeout).run()


async def await_(delivery_id: UUID | str, timeout: clock.Duration | None = None) -> DeliveryReport:
    """The twin of `wait`. It holds no thread between its looks."""
    return await Wait(delivery_id, timeout).arun()
