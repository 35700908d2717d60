"""Enqueuing a delivery, by a channel's name or by the channel itself, and waiting for its end."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, TypedDict, Unpack

from asgiref.sync import sync_to_async

from django_actors.actors.handles import reply_target
from django_actors.current_turn import current_turn
from django_actors.db import Database, database
from django_actors.deliveries import enqueue as service
from django_actors.exceptions import InvalidArguments
from django_actors.identifiers import Id
from django_actors.models import Delivery
from django_actors.records import DeliveryReport, Payload, Result
from django_actors.registry import Channel, get_channel
from django_actors.templating import alters_data
from django_actors.timing import clock


class Options(TypedDict, total=False):
    recipient: Id
    idempotency_key: Id | None
    run_after: clock.Duration | datetime | None
    expires_at: clock.Duration | datetime | None
    digest_key: Id | None
    priority: int
    order_key: Id | None
    fairness_key: Id


@alters_data("enqueue", "aenqueue")
class DeclaredChannel(Channel, Generic[Payload, Result]):
    """What `outbox.channel` gives."""

    def enqueue(
        self,
        *,
        payload: Payload = None,  # type: ignore[assignment]
        reply_to: Callable[[DeliveryReport[Payload, Result]], Any] | None = None,
        **options: Unpack[Options],
    ) -> Delivery:
        """`outbox.enqueue` on this channel, with a payload that a type checker can see."""
        return enqueue_on(self.name, payload, reply_to, **options)

    async def aenqueue(
        self,
        *,
        payload: Payload = None,  # type: ignore[assignment]
        reply_to: Callable[[DeliveryReport[Payload, Result]], Any] | None = None,
        **options: Unpack[Options],
    ) -> Delivery:
        return await sync_to_async(self.enqueue)(payload=payload, reply_to=reply_to, **options)


def enqueue_on(name: str, payload: Any, reply_to: object, **options: Unpack[Options]) -> Delivery:
    db, channel = database_to_write(), get_channel(name)
    if channel.reserved:
        raise InvalidArguments(f"Channel {name!r} takes no plain deliveries. {channel.reserved}")
    target = reply_target(reply_to, DeliveryReport, db.alias)
    return service.enqueue(db, channel, payload=payload, reply_to=target, **options)


def database_to_write(alias: str | None = None) -> Database:
    db = database(alias)
    if turn := current_turn():
        turn.about_to_write(db.alias)
    return db
