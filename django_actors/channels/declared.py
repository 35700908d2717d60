"""`DeclaredChannel`, which `@outbox.channel` returns, and the checks before a public enqueue.

A delivery is a stored request to do something slow or external, and a channel is the function that
does it. A project enqueues by the channel's name, with `outbox.enqueue`, or through the object that
`@outbox.channel` returns. Both call `enqueue_on`, and `deliveries/enqueue.py` validates the options
and stores the row.
"""

from collections.abc import Callable, Coroutine
from datetime import datetime
from functools import wraps
from typing import Any, Generic, ParamSpec, TypedDict, Unpack

from asgiref.sync import sync_to_async

from django_actors.actors.handles import reply_target
from django_actors.current_turn import current_turn
from django_actors.db import Database, database
from django_actors.deliveries.enqueue import enqueue as enqueue_delivery
from django_actors.exceptions import InvalidArguments
from django_actors.identifiers import Id
from django_actors.models import Delivery
from django_actors.records import DeliveryReport, Payload, Result
from django_actors.registry import Channel, get_channel
from django_actors.templating import alters_data
from django_actors.timing import clock

P = ParamSpec("P")


class EnqueueOptions(TypedDict, total=False):
    """The keywords that a channel's `enqueue` shares with `outbox.enqueue`, for type checkers."""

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
    """What `@outbox.channel` returns: the registered channel, with an `enqueue` of its own."""

    def enqueue(
        self,
        *,
        payload: Payload = None,  # type: ignore[assignment]
        reply_to: Callable[[DeliveryReport[Payload, Result]], Any] | None = None,
        **options: Unpack[EnqueueOptions],
    ) -> Delivery:
        """Like `outbox.enqueue` on this channel, but a type checker can check the payload."""
        return enqueue_on(self.name, payload, reply_to, **options)

    async def aenqueue(
        self,
        *,
        payload: Payload = None,  # type: ignore[assignment]
        reply_to: Callable[[DeliveryReport[Payload, Result]], Any] | None = None,
        **options: Unpack[EnqueueOptions],
    ) -> Delivery:
        return await async_twin(self.enqueue)(payload=payload, reply_to=reply_to, **options)


def async_twin(enqueue: Callable[P, Delivery]) -> Callable[P, Coroutine[Any, Any, Delivery]]:
    """Return the async form of a function that enqueues a delivery."""

    @wraps(enqueue)
    def enqueue_and_read_id(*args: P.args, **kwargs: P.kwargs) -> Delivery:
        delivery = enqueue(*args, **kwargs)
        # In a worker's turn, the first use of the id runs a query, which async code may not do.
        _ = delivery.pk
        return delivery

    return sync_to_async(enqueue_and_read_id)


def enqueue_on(
    name: str, payload: Any, reply_to: object, **options: Unpack[EnqueueOptions]
) -> Delivery:
    """Look up the channel, check and authorize `reply_to`, and store a delivery."""
    db, channel = database_to_write(), get_channel(name)
    if channel.reserved:
        raise InvalidArguments(f"Channel {name!r} takes no plain deliveries. {channel.reserved}")
    target = reply_target(reply_to, DeliveryReport, db.alias)
    return enqueue_delivery(db, channel, payload=payload, reply_to=target, **options)


def database_to_write(alias: str | None = None) -> Database:
    """Return the database on which to change deliveries: `alias`, or else the routed one.

    Inside a turn (a running operation), raise if the write could not commit with that turn.
    """
    db = database(alias)
    if turn := current_turn():
        turn.about_to_write(db.alias)
    return db
