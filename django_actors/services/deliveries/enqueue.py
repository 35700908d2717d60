"""Put a delivery in the outbox."""

from datetime import datetime
from typing import Any

from django_actors.carried import Carried
from django_actors.codec import encode_plain, loads, same
from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.db.rows import reply_columns
from django_actors.exceptions import IdempotencyConflict, InvalidPayload
from django_actors.identifiers import exact_id, new_uuid, optional_id
from django_actors.models import Delivery
from django_actors.models.outbox import Outbox
from django_actors.records import ReplyTo
from django_actors.registry import Channel
from django_actors.services.sending import sending
from django_actors.timing import clock
from django_actors.turn import current_turn


def enqueue(
    db: Database,
    channel: Channel,
    *,
    recipient: object,
    payload: Any,
    idempotency_key: object = None,
    run_after: object = None,
    expires_at: object = None,
    digest_key: object = None,
    reply_to: ReplyTo | None = None,
) -> Delivery:
    """Store the delivery, or give the one that its key already has."""
    now, turn = clock.now(), current_turn()
    to = "" if recipient == "" else exact_id(recipient, "recipient")
    place = f"Channel {channel.name!r}: payload"
    text = encode_plain(payload, place=place, limit=settings.MAX_PAYLOAD_BYTES)
    if channel.check:
        channel.check(to, payload)
    if digest_key is not None and channel.built_in and channel.send_digest is None:
        raise InvalidPayload(f"Channel {channel.name!r} has no digests. Leave out digest_key.")
    due_at = now if run_after is None else clock.moment(run_after, "run_after")
    content = {
        "delivery_id": new_uuid(),
        "channel": channel.name,
        "recipient": to,
        "payload": text,
        "expires_at": None if expires_at is None else clock.moment(expires_at, "expires_at"),
        "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
        "digest_key": optional_id(digest_key, "digest_key"),
        "digested": digest_key is not None,
        "priority": 0,
        "fairness_key": "",
        "track": 0,
        "created_at": now,
        "sent_by": turn and turn.request_id,
        **reply_columns(reply_to),
    }
    with sending((channel.name,)) as carried:
        return _store(db, {**content, **carried._asdict()}, carried, due_at)


def _store(db: Database, content: dict[str, Any], carried: Carried, due_at: datetime) -> Delivery:
    tries = db.tries(settings.CALL_TIMEOUT)

    def once() -> Delivery:
        may_exist = content["idempotency_key"] is not None or tries.in_doubt
        with db.writing(tries.remaining):
            if row := (
                (may_exist and _stored(db, content, carried))
                or Outbox(db).add(content, due_at, unique=may_exist)
                or _stored(db, content, carried)
            ):
                return row
        raise Busy("The key's delivery could not be read back.")

    return tries.run(once)


def _stored(db: Database, content: dict[str, Any], carried: Carried) -> Delivery | None:
    keyed = content["idempotency_key"] is not None
    identity = ("channel", "recipient", "idempotency_key") if keyed else ("delivery_id",)
    # Not first(): its ORDER BY id invites a walk through all of the recipient's rows.
    row = next(iter(Delivery.objects.on(db).filter(**{n: content[n] for n in identity})), None)
    if row and not same(row.payload, loads(content["payload"])):
        raise IdempotencyConflict(
            f"The idempotency key {row.idempotency_key!r} has been used on channel "
            f"{row.channel!r}, for this recipient, with another payload."
        )
    if row:
        carried.require_same_isolation(row, row.idempotency_key)
    return row
