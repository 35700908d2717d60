"""Decides what a resent idempotency key means.

A key is unique within one actor. Sending it again with the same request returns the original
message, and runs nothing. Sending it with another request is an `IdempotencyConflict`.

Finished messages are *pruned* (deleted) after a retention period, and the key must still not run
twice. So pruning leaves a hash of the key (`KeyHash`), and the actor's row remembers its latest
keys (`mailbox.remembered_keys`). A key that is found only in those raises `MessagePruned`.
"""

from typing import Any, NamedTuple
from uuid import UUID

from django_actors import tenants
from django_actors.codec import fields_set, loads
from django_actors.db import Database
from django_actors.exceptions import IdempotencyConflict, MessagePruned
from django_actors.identifiers import Address
from django_actors.mailbox import remembered_keys
from django_actors.mailbox.store import instances, lookups
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.models import Message
from django_actors.models.key_hash import KeyHash
from django_actors.registry import actor_types
from django_actors.reports import require_same_reply_to


class KeyHistory(NamedTuple):
    """What is stored about a key: its message or, once that is pruned, what it has left."""

    message: Message | None = None
    #: Absent once `KEY_RETENTION` has passed.
    hash: KeyHash | None = None
    #: Present while the key is among the last that the actor has run.
    entry: remembered_keys.Entry | None = None

    @property
    def is_pruned(self) -> bool:
        return self.hash is not None or self.entry is not None

    def belongs_to_another(self, owner: UUID | None) -> bool:
        """Whether the key was sent over HTTP by someone other than `owner`, if one is given."""
        stored = self.message or self.hash
        return owner is not None and stored is not None and stored.key_owner not in (None, owner)


def read_key_history(db: Database, address: Address, key: str) -> KeyHistory:
    """Read everything that is stored about one of the actor's keys."""
    while True:
        message_id, hash_id, stored = instances.read_key(db, address, key)
        # The row that was found may be deleted before it is read, and then the loop asks again.
        if message_id is not None:
            if message := lookups.by_id(db, message_id):
                return KeyHistory(message)
        elif hash_id is not None:
            for key_hash in KeyHash.objects.on(db).filter(pk=hash_id):
                return KeyHistory(None, key_hash, remembered_keys.find(stored, key))
        else:
            return KeyHistory(entry=remembered_keys.find(stored, key))


def find_original(db: Database, message: MessageRow) -> Message | None:
    """Return the stored message that this one repeats, or raise if its key cannot be sent.

    The repeat must have the same request, tenant and `reply_to` as the original.

    Before it answers that the key has been used, this waits until any synchronous replica of the
    database has that commit. So a failover cannot make the answer untrue.
    """
    key = message.idempotency_key
    if key is None:
        return None
    history = read_key_history(db, message.address, key)
    if history.belongs_to_another(message.key_owner):
        raise IdempotencyConflict(
            f"The idempotency key {key!r} has been used on {message.address} by another user."
        )
    if original := history.message:
        _require_same_request(message, original.operation, original.arguments, original.fields_set)
        tenants.require_same_sender(tenants.sender_of(original), message.carried, key)
        require_same_reply_to(original, message.reply_to, key)
        db.wait_for_replica()
    elif history.is_pruned:
        if entry := history.entry:
            _require_same_request(message, entry["operation"], entry.get("arguments"))
        if history.hash and history.hash.tenant:
            tenants.require_same_sender(history.hash.tenant, message.carried, key)
        db.wait_for_replica()
        raise MessagePruned(key)
    return original


def was_pruned(db: Database, message: MessageRow) -> bool:
    """Whether an earlier message with this key has finished and been deleted."""
    key = message.idempotency_key
    if key is None:
        return False
    _, hash_id, stored = instances.read_key(db, message.address, key)
    return hash_id is not None or remembered_keys.find(stored, key) is not None


def is_key_known_unused(instance: InstanceRow, key: str | None) -> bool:
    """Whether the row that was read with the actor's lock already shows that the key is unused.

    The statement that locked the actor must have looked up this same key, among the messages and
    the hashes. False does not mean that the key has been used. Only `find_original` can tell that.
    """
    return key is None or (
        instance.looked_up_key_is_absent and not remembered_keys.find(instance.remembered_keys, key)
    )


def _require_same_request(
    message: MessageRow, name: str, arguments: dict[str, Any] | None, stored_fields_set: Any = None
) -> None:
    """Raise `IdempotencyConflict` unless the message has the stored operation and arguments.

    `arguments` is None if they were not kept. `stored_fields_set` says which fields of pydantic
    models the first sender set explicitly.
    """
    operation = actor_types[message.address.actor_type].operations[message.operation]
    if (
        name != operation.name
        or not (arguments is None or operation.same_arguments(arguments, message.arguments))
        or (
            stored_fields_set
            and message.fields_set
            and not fields_set.agree(stored_fields_set, loads(message.fields_set))
        )
    ):
        raise IdempotencyConflict(
            f"The idempotency key {message.idempotency_key!r} has been used on {message.address} "
            "for a different request. Use a new key for each new request."
        )
