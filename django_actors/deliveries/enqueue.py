"""Put a delivery in the outbox."""

from datetime import datetime
from typing import Any, cast
from uuid import UUID

from django_actors import tenants
from django_actors.carried import Carried
from django_actors.codec import loads
from django_actors.conf import settings
from django_actors.current_turn import current_turn
from django_actors.db import Busy, Database
from django_actors.db.statements import NULL, Preparable
from django_actors.db.tables import DELIVERY, HASH_OF_KEY, REPLY_COLUMNS, reply_columns
from django_actors.deliveries.mail_addresses import indexed_address
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.exceptions import (
    DeliveryPruned,
    IdempotencyConflict,
    InvalidArguments,
    InvalidPayload,
    SecretUnavailable,
    UndecodableValue,
)
from django_actors.identifiers import DeliveryKey, exact_id, new_uuid, optional_id, priority_of
from django_actors.models import Delivery
from django_actors.models.key_hash import KeyHash
from django_actors.records import ReplyTo
from django_actors.registry import Channel, find_operation
from django_actors.registry.channels import conversion_of
from django_actors.reports import require_same_reply_to
from django_actors.sending import sending
from django_actors.timing import clock


def enqueue(
    db: Database,
    channel: Channel,
    *,
    payload: Any,
    recipient: object = "",
    idempotency_key: object = None,
    run_after: object = None,
    expires_at: object = None,
    digest_key: object = None,
    priority: object = 0,
    order_key: object = None,
    fairness_key: object = "",
    reply_to: ReplyTo | None = None,
    delivery_id: UUID | None = None,
) -> Delivery:
    """Store the delivery, or give the one that its key already has.

    Only a new delivery gets `delivery_id`, so a caller that passes one can recognize a resend.
    """
    now, turn = clock.now(db), current_turn()
    to = "" if recipient == "" else exact_id(recipient, "recipient")
    text, fields_set = channel.conversion.encode_payload(payload)
    if channel.check:
        channel.check(to, payload)
    if digest_key is not None and channel.refuses_digests:
        raise InvalidPayload(f"Channel {channel.name!r} has no digests. Leave out digest_key.")
    if digest_key is not None and order_key is not None:
        raise InvalidArguments(
            "order_key cannot be combined with digest_key: a digest's deliveries go together."
        )
    if reply_to:
        _require_fitting_report(reply_to, text)
    due_at = now if run_after is None else clock.moment(run_after, "run_after", db)
    content = {
        "delivery_id": delivery_id or new_uuid(),
        "channel": channel.name,
        "recipient": to,
        "mail_address": indexed_address(channel, to, payload) or NULL,
        "payload": text,
        "fields_set": fields_set,
        "expires_at": None if expires_at is None else clock.moment(expires_at, "expires_at", db),
        "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
        "digest_key": optional_id(digest_key, "digest_key"),
        "digested": digest_key is not None,
        "priority": priority_of(priority),
        "order_key": optional_id(order_key, "order_key"),
        "fairness_key": ""
        if fairness_key in ("", None)
        else exact_id(fairness_key, "fairness_key"),
        "created_at": now,
        "sent_by": turn and turn.request_id,
        "sender": turn and turn.address.digest,
        **reply_columns(reply_to),
    }
    with sending((channel.name,)) as carried:
        return _store(db, {**content, **carried._asdict()}, carried, due_at)


def _require_fitting_report(reply_to: ReplyTo, payload: str) -> None:
    operation = find_operation(reply_to.actor_type, reply_to.operation)
    if operation and operation.report_codecs:
        try:
            operation.report_codecs.payload.view(loads(payload))
        except (SecretUnavailable, UndecodableValue) as error:
            raise InvalidArguments(f"reply_to could not read its report. {error}") from None


def _store(db: Database, content: dict[str, Any], carried: Carried, due_at: datetime) -> Delivery:
    keyed, outbox = content["idempotency_key"] is not None, DeliveryStore(db)
    if db.buffer and not keyed:
        return cast("Delivery", outbox.add(content, due_at, unique=False))
    retrier = db.retrier(settings.CALL_TIMEOUT)

    def once() -> Delivery:
        if keyed and not retrier.in_doubt and (row := outbox.add_with_new_key(content, due_at)):
            return row
        scope = db.transaction if keyed and not db.in_transaction else db.writing
        with scope(retrier.remaining):
            if keyed or retrier.in_doubt:
                return _add_unless_taken(db, content, carried, due_at)
            return cast("Delivery", outbox.add(content, due_at, unique=False))

    return retrier.run(once)


def _add_unless_taken(
    db: Database, content: dict[str, Any], carried: Carried, due_at: datetime
) -> Delivery:
    if row := _stored(db, content, carried):
        return row
    row = DeliveryStore(db).add(content, due_at, unique=True)
    if row and content["idempotency_key"] is not None and _has_hash(db, DeliveryKey.of(content)):
        # Since the key was read, another sender's delivery has been sent and pruned.
        DeliveryStore(db).erase([row])
        row = None
    if row := row or _stored(db, content, carried):
        return row
    raise Busy("The key's delivery could not be read back.")


def _has_hash(db: Database, key: DeliveryKey) -> bool:
    return bool(db.rows(Preparable(HASH_OF_KEY), [key.digest.hex]))


def _with_key(db: Database, key: DeliveryKey, carried: Carried) -> Delivery | None:
    """Return the key's delivery, or raise `DeliveryPruned` if only its hash is left."""
    delivery, params = db.id_by(DELIVERY, key._asdict())
    while True:
        [(id_, hash_id)] = db.rows(
            Preparable(f"SELECT ({delivery}), ({HASH_OF_KEY})"), [*params, key.digest.hex]
        )
        if id_ is None and hash_id is None:
            return None
        # The row that was found may be deleted before it is read, and then the loop asks again.
        if id_ is not None:
            if row := Delivery.objects.on(db).filter(pk=id_).first():
                return row
        elif key_hash := KeyHash.objects.on(db).filter(pk=hash_id).first():
            if key_hash.tenant:
                tenants.require_same_sender(key_hash.tenant, carried, key.idempotency_key)
            db.wait_for_replica()
            raise DeliveryPruned(key.idempotency_key)


def _stored(db: Database, content: dict[str, Any], carried: Carried) -> Delivery | None:
    if content["idempotency_key"] is None:
        row = Delivery.objects.on(db).filter(delivery_id=content["delivery_id"]).first()
    else:
        row = _with_key(db, DeliveryKey.of(content), carried)
    if row and not conversion_of(row.channel).same_payload(row.payload, content["payload"]):
        raise IdempotencyConflict(
            f"The idempotency key {row.idempotency_key!r} has been used on channel "
            f"{row.channel!r}, for this recipient, with another payload."
        )
    if row:
        tenants.require_same_sender(tenants.sender_of(row), carried, row.idempotency_key)
        if row.idempotency_key is not None:
            reply = [content[name] for name in REPLY_COLUMNS]
            given = ReplyTo(*reply) if any(reply) else None
            require_same_reply_to(row, given, row.idempotency_key)
        db.wait_for_replica()
    return row
