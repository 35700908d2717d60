"""The statements of `deliveries.enqueue`: insert a delivery, and look up an idempotency key.

A delivery is a row of the outbox. `content` is the new row's columns, apart from those that
`_columns` works out. When a finished delivery with an idempotency key is pruned (deleted because of
its age), a hash of the key stays behind (model `KeyHash`), so that the key cannot be used for a
second send. `key.digest` is that hash, and the query `HASH_OF_KEY` looks it up.

Inside a `bulk()` block, rows are collected in a `Buffer` and inserted together. `db.notify` wakes
idle workers after the commit.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from django.db.models.base import ModelState

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.buffer import Buffer
from django_actors.db.statements import NULL, Preparable
from django_actors.db.tables import DELIVERY, HASH_OF_KEY
from django_actors.deliveries.store import order_groups, positions
from django_actors.deliveries.store.queues import PENDING
from django_actors.identifiers import DeliveryKey
from django_actors.models.deliveries import Delivery
from django_actors.timing import clock

_JSON_COLUMNS = "payload", "fields_set", "carried", "reply_arguments"
_TIME_COLUMNS = "created_at", "next_attempt_at", "expires_at"
#: A new `Delivery` object's values for the columns that the INSERT leaves out.
_DEFAULTS = dict.fromkeys(field.attname for field in Delivery._meta.concrete_fields) | {
    "attempts": 0,
    "claim_count": 0,
    "lost_claims": 0,
    "unsent_claims": 0,
}


def add(db: Database, content: Mapping[str, Any], due_at: datetime) -> Delivery:
    """Insert a pending delivery. Inside `bulk()` the row is buffered, and has no primary key."""
    buffer = Buffer.of(db)
    columns = _columns(content, due_at, buffer)
    if buffer:
        buffer.add(Delivery, columns)
        row = _as_inserted(db, None, columns)
        if not buffer.is_bulk:
            # A worker's turn has buffered the row. Its id is read if the turn ever asks for it.
            del vars(row)["id"]
        return row
    id_ = db.insert(DELIVERY, columns)
    db.notify(DELIVERY)
    return _as_inserted(db, id_, columns)


def add_unless_duplicate(
    db: Database, content: Mapping[str, Any], due_at: datetime
) -> Delivery | None:
    """Insert a pending delivery, or return None if its key or its `delivery_id` has a row."""
    columns = _columns(content, due_at, None)
    return _if_inserted(db, db.insert(DELIVERY, columns, unique=True), columns)


def add_with_new_key(db: Database, content: Mapping[str, Any], due_at: datetime) -> Delivery | None:
    """Insert a delivery that has an idempotency key, and check the key, in one round trip.

    Return None, with nothing stored, if the key has a delivery or a hash, or if this connection
    cannot send several statements at once. The caller then looks the key up in separate
    statements.
    """
    columns, key = _columns(content, due_at, None), DeliveryKey.of(content)
    # The hash is looked for only after the INSERT. Before the INSERT, another caller's delivery
    # with this key could be enqueued, sent and pruned. After it, the unique index keeps that from
    # happening.
    was_pruned = (
        f"delivery_id = %s AND EXISTS ({HASH_OF_KEY})",
        [content["delivery_id"].hex, key.digest.hex],
    )
    original = db.select_id_statement(DELIVERY, key._asdict())
    id_ = db.insert_in_one_round_trip(DELIVERY, columns, unless=original, undo_where=was_pruned)
    return _if_inserted(db, id_, columns)


def find_key(db: Database, key: DeliveryKey) -> tuple[int | None, int | None]:
    """Return the primary keys of the key's delivery and of its hash. Each is None if absent.

    Pruning replaces the delivery with the hash in one transaction, so a single statement cannot
    miss both.
    """
    delivery, params = db.select_id_statement(DELIVERY, key._asdict())
    sql = Preparable(f"SELECT ({delivery}), ({HASH_OF_KEY})")
    [(delivery_pk, hash_pk)] = db.rows(sql, [*params, key.digest.hex])
    return delivery_pk, hash_pk


def was_key_pruned(db: Database, key: DeliveryKey) -> bool:
    return bool(db.rows(Preparable(HASH_OF_KEY), [key.digest.hex]))


def _columns(content: Mapping[str, Any], due_at: datetime, buffer: Buffer | None) -> dict[str, Any]:
    """Return `content` with the status, the due time, `track` and `convoy` added.

    `track` is the queue position (`positions`). A row is ready, or delayed if it has a fairness key
    and is not due yet. A row with an order key starts as new, until a worker has checked whether it
    is the first of its order group, the unfinished rows with that channel and key. If it is not,
    the row is blocked. `convoy` is the group's number, a hash of the channel and the order key. A
    fairness key is a label, such as a customer's id, among which claims go round robin. Delayed
    rows are kept apart so that the round skips keys with nothing due. Rows without a key need no
    such care: a claim just tests their due time.
    """
    # A row past its `expires_at` is ended by the worker that next finds it due. So the row must
    # come due no later than it expires.
    due_at = min(due_at, content["expires_at"] or due_at)
    columns = {**content, "status": PENDING, "next_attempt_at": due_at}
    priority, fairness_key = content["priority"], content["fairness_key"]
    if content["order_key"] is None:
        is_delayed = fairness_key and due_at > content["created_at"]
        columns["track"] = (
            positions.DELAYED if is_delayed else positions.ready_position(priority, fairness_key)
        )
        return columns
    group = order_groups.number_of(content["channel"], content["order_key"])
    columns["convoy"], columns["track"] = group, positions.new_position(priority, group)
    if buffer:
        # This row commits together with an earlier row of its group, so the transaction that ends
        # the earlier row is sure to see it. No worker has to check it, and it can start blocked.
        if group in buffer.order_groups:
            columns["track"] = positions.BLOCKED
        buffer.order_groups.add(group)
    return columns


def _if_inserted(db: Database, id_: int | None, columns: dict[str, Any]) -> Delivery | None:
    """If the INSERT returned an id, notify the workers and return the new delivery."""
    if id_ is None:
        return None
    db.notify(DELIVERY)
    return _as_inserted(db, id_, columns)


def _as_inserted(db: Database, id_: int | None, columns: dict[str, Any]) -> Delivery:
    """Build the `Delivery` object for the inserted columns, without reading the row back."""
    values = {**_DEFAULTS, **columns, "id": id_}
    # `NULL` is the marker that makes an INSERT store SQL NULL instead of the column's default.
    if values["mail_address"] is NULL:
        values["mail_address"] = None
    for name in _JSON_COLUMNS:
        values[name] = values[name] and loads(values[name])
    for name in _TIME_COLUMNS:
        values[name] = values[name] and clock.for_project(values[name])
    return as_model(db, values)


def as_model(db: Database, values: Mapping[str, Any]) -> Delivery:
    """Build the `Delivery` object of a stored row. A field that `values` lacks is deferred."""
    # This is how unpickling builds a model. The constructor would take a fifth of the time of an
    # enqueue inside `bulk()`.
    row, state = Delivery.__new__(Delivery), ModelState()
    state.adding, state.db = False, db.alias
    vars(row).update(values, _state=state)
    return row
