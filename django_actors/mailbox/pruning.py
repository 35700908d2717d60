"""Deleting finished messages, while their actors go on remembering the keys."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from uuid import UUID

from django_actors.db import Database
from django_actors.db.statements import adapt
from django_actors.db.tables import PRUNED_KEY
from django_actors.identifiers import Address
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Instance
from django_actors.models.key_hash import hash_message_keys
from django_actors.models.pruned_key import PrunedKey


def prune_messages(db: Database, ids: Sequence[int]) -> int:
    """Delete locked messages, and leave their keys' hashes. Their actors need not be locked."""
    senders: dict[Address, dict[str, UUID]] = defaultdict(dict)
    for row in hash_message_keys(db, ids):
        if row.sender is not None:
            senders[Address(row.actor_type, row.actor_id)][row.idempotency_key] = row.sender
    for address, by_key in senders.items():
        _note_senders(db, address, by_key)
    return MessageStore(db).delete_without_trace(ids)


def _note_senders(db: Database, address: Address, senders: Mapping[str, UUID]) -> None:
    """An actor keeps no more of these notes than it has keys."""
    actor = Instance.objects.on(db).filter(**address._asdict())
    for id_, remembered in actor.values_list("pk", "remembered_keys"):
        keys = {entry["key"] for entry in remembered}
        noted = (
            PrunedKey.objects.on(db).filter(instance_id=id_).values_list("pk", "idempotency_key")
        )
        db.delete(PRUNED_KEY, [pk for pk, key in noted if key not in keys or key in senders])
        notes = [
            {"instance_id": id_, "idempotency_key": key, "sender": adapt(senders[key])}
            for key in keys.intersection(senders)
        ]
        db.insert_many(PRUNED_KEY, notes)
