"""Deliveries: whatever is slow or external, sent outside any transaction, at least once."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors.db import Database, database
from django_actors.identifiers import Id, parse_uuid, stored_name
from django_actors.models import Delivery
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    DeliveryReport,
    DeliveryStatus,
    Digest,
    Endpoint,
    Retry,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.reference import reply_target
from django_actors.registry import Channel, channels, get_channel
from django_actors.registry.channels import Backoff, RetryPolicy
from django_actors.registry.sources import Source
from django_actors.services.deliveries import enqueue as service
from django_actors.services.deliveries import send
from django_actors.services.deliveries.claim import claim_ttl, given_time
from django_actors.services.deliveries.lifecycle import cancel_delivery
from django_actors.timing import clock
from django_actors.turn import current_turn

__all__ = [
    "ClaimedDelivery",
    "Dead",
    "DeliveryReport",
    "DeliveryStatus",
    "Digest",
    "Endpoint",
    "Retry",
    "Success",
    "Suppressed",
    "Verdict",
    "ack",
    "ack_many",
    "aenqueue",
    "cancel",
    "channel",
    "enqueue",
    "extend",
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
) -> Delivery:
    """Store a delivery, as part of the current transaction or turn.

    The payload is plain JSON. The same channel, recipient and key give the same row, or
    `IdempotencyConflict` for another payload.
    """
    return service.enqueue(
        _database_to_write(),
        get_channel(channel),
        recipient=recipient,
        payload=payload,
        idempotency_key=idempotency_key,
        run_after=run_after,
        expires_at=expires_at,
        digest_key=digest_key,
        reply_to=reply_target(reply_to, DeliveryReport),
    )


aenqueue = sync_to_async(enqueue)


def channel(
    name: str,
    *,
    max_attempts: int = RetryPolicy().max_attempts,
    backoff: Backoff = 10,
    timeout: clock.Duration = 300,
    concurrency: int = 4,
) -> Callable[[Callable[[ClaimedDelivery], Any]], Channel]:
    """Register the function that sends a channel's deliveries.

    What it returns is the result, unless that is a `Retry`, `Dead` or `Suppressed`. An exception
    is a retry, and `NonRetryableError` is dead. `backoff` is the first wait, which then doubles, or
    a function from the number of attempts so far to the wait. A worker keeps a send's claim alive
    for up to `timeout`, and runs up to `concurrency` sends at once.
    """
    name = stored_name(name, "A channel's name")
    source = Source.of(sys._getframe(1).f_globals.get("__name__", ""))
    declared = Channel(name, lambda delivery: None).with_options(
        max_attempts, backoff, timeout, concurrency
    )

    def register(function: Callable[[ClaimedDelivery], Any]) -> Channel:
        earlier = channels.get(name)
        if earlier and not (earlier.built_in or source.is_reload_of(earlier.source)):
            raise TypeError(f"The channel {name!r} is already registered.")
        channels[name] = replace(declared, send=function, source=source)
        return channels[name]

    return register


def ack(claimed: ClaimedDelivery, verdict: Verdict, *, now: datetime | None = None) -> None:
    """End one attempt. Raises `AckError`, and writes nothing, unless the claim still holds."""
    if ack_many([(claimed, verdict)], now=now):
        raise send.lost(claimed)


def ack_many(
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]], *, now: datetime | None = None
) -> list[ClaimedDelivery]:
    """End many attempts in one transaction, and give back the records that were refused."""
    return send.ack_many(_database_to_write(), pairs, given_time(now))


def extend(claimed: ClaimedDelivery, ttl: clock.Duration, *, now: datetime | None = None) -> None:
    """Keep a claim for `ttl` from now. The record stays valid. Raises `AckError` if it is lost."""
    send.require_credential(claimed)
    if not send.extend(_database_to_write(), [claimed], claim_ttl(ttl), given_time(now)):
        raise send.lost(claimed)


def cancel(delivery_id: UUID | str) -> bool:
    """Stop a delivery. True if it was pending."""
    parsed = parse_uuid(delivery_id, "delivery_id")
    return parsed is not None and cancel_delivery(_database_to_write(), parsed)


def _database_to_write() -> Database:
    if turn := current_turn():
        turn.about_to_write()
    return database()
