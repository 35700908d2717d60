"""Put a delivery in the outbox."""

from __future__ import annotations

from typing import Any

from django_actors.codec import encode_plain, loads, same
from django_actors.conf import settings
from django_actors.db import Busy, database
from django_actors.db.rows import DELIVERY, reply_columns
from django_actors.exceptions import IdempotencyConflict, InvalidPayload
from django_actors.identifiers import exact_id, new_uuid, optional_id
from django_actors.models import Delivery
from django_actors.records import DeliveryStatus, ReplyTo
from django_actors.registry import Channel
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline
from django_actors.turn import current_turn


def new_delivery(
    channel: Channel,
    *,
    recipient: object,
    payload: Any,
    idempotency_key: object,
    run_after: object,
    expires_at: object,
    digest_key: object,
    reply_to: ReplyTo | None,
) -> dict[str, Any]:
    """Check the input, and give the columns that store it."""
    now, turn = clock.now(), current_turn()
    to = "" if recipient == "" else exact_id(recipient, "recipient")
    place = f"Channel {channel.name!r}: payload"
    text = encode_plain(payload, place=place, limit=settings.MAX_PAYLOAD_BYTES)
    if channel.check:
        channel.check(to, payload)
    if digest_key is not None and channel.built_in and channel.send_digest is None:
        raise InvalidPayload(f"Channel {channel.name!r} has no digests. Leave out digest_key.")
    due_at = now if run_after is None else clock.moment(run_after, "run_after")
    expiry = None if expires_at is None else clock.moment(expires_at, "expires_at")
    return {
        "delivery_id": new_uuid(),
        "channel": channel.name,
        "recipient": to,
        "payload": text,
        "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
        "digest_key": optional_id(digest_key, "digest_key"),
        "digested": digest_key is not None,
        "status": DeliveryStatus.PENDING.value,
        # A claim is what ends an expired row, so it comes due no later than that.
        "next_attempt_at": min(due_at, expiry or due_at),
        "expires_at": expiry,
        "created_at": now,
        "sent_by": turn and turn.request_id,
        **reply_columns(reply_to),
    }


def post(columns: dict[str, Any]) -> Delivery:
    """Store the delivery, or give the one that its key already has."""
    db, deadline = database(), Deadline(settings.CALL_TIMEOUT)
    keyed = columns["idempotency_key"] is not None
    identity = ("channel", "recipient", "idempotency_key") if keyed else ("delivery_id",)
    may_exist = keyed

    def stored() -> Delivery | None:
        # Not first(): its ORDER BY id invites a walk through all of the recipient's rows.
        found = Delivery.objects.filter(**{name: columns[name] for name in identity})
        row = next(iter(found), None)
        if row and not same(row.payload, loads(columns["payload"])):
            raise IdempotencyConflict(
                f"The idempotency key {row.idempotency_key!r} has been used on channel "
                f"{row.channel!r}, for this recipient, with another payload."
            )
        return row

    def attempt() -> Delivery:
        nonlocal may_exist
        unique, may_exist = may_exist, True
        with db.writing(deadline.remaining):
            if unique and (row := stored()):
                return row
            if id_ := db.insert(DELIVERY, columns, unique=unique):
                db.hint(DELIVERY)
                return _as_model(id_, columns, db.alias)
            if row := stored():
                return row
        raise Busy("The key's delivery could not be read back.")

    return db.retrying(attempt, deadline)


def _as_model(id_: int, columns: dict[str, Any], alias: str) -> Delivery:
    times = {
        name: clock.for_project(columns[name])
        for name in ("next_attempt_at", "expires_at", "created_at")
        if columns[name]
    }
    row = Delivery(id=id_, **{**columns, **times, "payload": loads(columns["payload"])})
    row._state.adding, row._state.db = False, alias
    return row
