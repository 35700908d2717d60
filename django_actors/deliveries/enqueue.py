"""Enqueue a delivery: check the arguments, and insert a pending row in the caller's transaction.

A delivery is a row of the outbox, which a worker later passes to its channel, a named function.
`outbox.enqueue`, a declared channel's `enqueue` and the task backend all call `enqueue` below.

A delivery with no idempotency key costs one INSERT. With a key, a repeated request must get the
first delivery back. If that row has been pruned (deleted some time after it finished), only a hash
of its key is left (model `KeyHash`), and the request raises `DeliveryPruned`.

`content` is a dict of the new row's columns. `carried` is the caller's context, such as its
language or its tenant (the customer whose data must be kept apart). That context is stored with the
row, and restored around the send.
"""

from datetime import datetime
from typing import Any
from uuid import UUID

from django_actors import tenants
from django_actors.carried import Carried, sending
from django_actors.codec import loads
from django_actors.conf import settings
from django_actors.current_turn import current_turn
from django_actors.db import Busy, Database
from django_actors.db.statements import NULL
from django_actors.db.tables import REPLY_COLUMNS, reply_columns
from django_actors.deliveries.mail_addresses import indexed_address
from django_actors.deliveries.store import inserts
from django_actors.deliveries.store.transitions import DeliveryStore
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
    """Store a delivery and return it, or return the delivery that its idempotency key already has.

    Only a new delivery gets `delivery_id`, so a caller that passes one can tell from the result
    whether its request was a repeat.

    Deliveries to one recipient with the same `digest_key` are sent together, as a digest.
    Deliveries with the same `order_key` are sent one at a time, in order. Different values of
    `fairness_key` take turns. `reply_to` is the actor operation to tell when the delivery ends.
    """
    now, turn = clock.now(db), current_turn()
    recipient_id = "" if recipient == "" else exact_id(recipient, "recipient")
    payload_text, fields_set = channel.conversion.encode_payload(payload)
    if channel.check:
        channel.check(recipient_id, payload)
    if digest_key is not None and channel.refuses_digests:
        raise InvalidPayload(f"Channel {channel.name!r} has no digests. Leave out digest_key.")
    if digest_key is not None and order_key is not None:
        raise InvalidArguments(
            "order_key cannot be combined with digest_key: a digest's deliveries go together."
        )
    if reply_to:
        _require_readable_report(reply_to, payload_text)
    due_at = now if run_after is None else clock.moment(run_after, "run_after", db)
    content = {
        "delivery_id": delivery_id or new_uuid(),
        "channel": channel.name,
        "recipient": recipient_id,
        # `outbox.erase` finds mail by this column. `NULL` stores SQL NULL, whereas None would leave
        # the column to its default, which is not NULL.
        "mail_address": indexed_address(channel, recipient_id, payload) or NULL,
        "payload": payload_text,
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
        # If an actor's operation (a "turn") is enqueuing: its request, and a hash of the actor.
        "sent_by": turn and turn.request_id,
        "sender": turn and turn.address.digest,
        **reply_columns(reply_to),
    }
    # `sending` captures the caller's context, and opens a tracing span if telemetry is on.
    with sending((channel.name,)) as carried:
        return _store(db, {**content, **carried._asdict()}, carried, due_at)


def _require_readable_report(reply_to: ReplyTo, payload: str) -> None:
    """Refuse a payload that the `reply_to` operation would be unable to decode.

    When the delivery ends, that operation is called with a report, which holds the outcome and a
    copy of the payload. If the operation annotates it as `DeliveryReport[Payload, Result]`, the
    copy is decoded as `Payload`. A mismatch would otherwise show only after the send.
    """
    operation = find_operation(reply_to.actor_type, reply_to.operation)
    if operation and operation.report_codecs:
        try:
            operation.report_codecs.payload.view(loads(payload))
        except (SecretUnavailable, UndecodableValue) as error:
            raise InvalidArguments(f"reply_to could not read its report. {error}") from None


def _store(db: Database, content: dict[str, Any], carried: Carried, due_at: datetime) -> Delivery:
    """Insert the delivery at most once, trying again after a transient database error."""
    has_key = content["idempotency_key"] is not None
    if db.buffer and not has_key:
        # Inside `bulk()` or a worker's turn, the row waits in a buffer, to be inserted with others.
        return inserts.add(db, content, due_at)
    retrier = db.retrier(settings.CALL_TIMEOUT)

    def try_once() -> Delivery:
        # The retrier is "in doubt" if an earlier try lost its connection, and may have committed.
        may_use_shortcut = has_key and not retrier.in_doubt
        if may_use_shortcut and (row := inserts.add_with_new_key(db, content, due_at)):
            return row
        # A key takes several statements, which must share a transaction. `single_write` opens none.
        scope = db.transaction if has_key and not db.in_transaction else db.single_write
        with scope(retrier.remaining):
            if has_key or retrier.in_doubt:
                return _find_or_add(db, content, carried, due_at)
            return inserts.add(db, content, due_at)

    return retrier.run(try_once)


def _find_or_add(
    db: Database, content: dict[str, Any], carried: Carried, due_at: datetime
) -> Delivery:
    """Return the delivery that is already stored for this request, or else insert it."""
    # Reading comes first, because on MySQL a duplicate INSERT locks the existing row.
    if original := _find_original(db, content, carried):
        return original
    if added := inserts.add_unless_duplicate(db, content, due_at):
        has_key = content["idempotency_key"] is not None
        if not (has_key and inserts.was_key_pruned(db, DeliveryKey.of(content))):
            return added
        # Since the first read, another caller's delivery with this key has been sent and pruned.
        # So the row that was just inserted would be a second send, and is deleted again.
        DeliveryStore(db).erase([added])
    if original := _find_original(db, content, carried):
        return original
    # The row or hash that was in the way is gone, or not visible. `Busy` makes `_store` try again.
    raise Busy("The key's delivery could not be read back.")


def _find_original(db: Database, content: dict[str, Any], carried: Carried) -> Delivery | None:
    """Return the delivery that an earlier request with this key, or an earlier try, has stored.

    Raise if that delivery has another payload, another tenant or another `reply_to`.
    """
    if content["idempotency_key"] is None:
        row = Delivery.objects.on(db).filter(delivery_id=content["delivery_id"]).first()
    else:
        row = _find_by_key(db, DeliveryKey.of(content), carried)
    if row is None:
        return None
    if not conversion_of(row.channel).same_payload(row.payload, content["payload"]):
        raise IdempotencyConflict(
            f"The idempotency key {row.idempotency_key!r} has been used on channel "
            f"{row.channel!r}, for this recipient, with another payload."
        )
    tenants.require_same_sender(tenants.sender_of(row), carried, row.idempotency_key)
    if row.idempotency_key is not None:
        reply = [content[name] for name in REPLY_COLUMNS]
        require_same_reply_to(row, ReplyTo(*reply) if any(reply) else None, row.idempotency_key)
    # The caller will take the row to be safely stored, but its commit may not be replicated yet.
    db.wait_for_replica()
    return row


def _find_by_key(db: Database, key: DeliveryKey, carried: Carried) -> Delivery | None:
    """Return the key's delivery, or raise `DeliveryPruned` if only its hash is left."""
    # A row that was found may be deleted before it is read, and then the loop asks again.
    while True:
        delivery_pk, hash_pk = inserts.find_key(db, key)
        if delivery_pk is not None:
            if row := Delivery.objects.on(db).filter(pk=delivery_pk).first():
                return row
        elif hash_pk is None:
            return None
        elif key_hash := KeyHash.objects.on(db).filter(pk=hash_pk).first():
            if key_hash.tenant:
                tenants.require_same_sender(key_hash.tenant, carried, key.idempotency_key)
            db.wait_for_replica()
            raise DeliveryPruned(key.idempotency_key)
