"""The statements with which erasure and the maintenance jobs change actors and messages.

An *erasure* or a *purge* removes a person's or an actor's data on request, and *pruning* deletes
old finished messages. `erasure/` and `operating/` call these functions, and no actor's operation
does. Unless its docstring says otherwise, a function that writes needs a transaction that has
locked the rows.

Three things keep track of an idempotency key after its message has been deleted:

- A `KeyHash` row stops the key from running again.
- The actor's `remembered_keys` column lists its latest keys, with their operations and arguments.
- A `PrunedKey` row says which other actor sent a remembered key, so that a purge of the sender can
  find those arguments.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from uuid import UUID

from django_actors.db import Database
from django_actors.db.statements import SQL, Columns, Rows, adapt
from django_actors.db.tables import DROPPED_REPLY, INSTANCE, KEY_HASH, MESSAGE, PRUNED_KEY
from django_actors.identifiers import Address
from django_actors.mailbox.store.messages import PERSONAL_COLUMNS, MessageStore
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Instance
from django_actors.models.key_hash import KeyHash, hash_message_keys
from django_actors.models.mailbox import PrunedKey

#: How many rows one call of `delete_some_key_hashes` deletes at most.
KEY_HASHES_AT_ONCE = 500


# Messages


def oldest_finished_messages(db: Database, status: str, cutoff: datetime, limit: int) -> Rows:
    """Return `(id, finished_at)` for the oldest messages that had finished by `cutoff`."""
    # `limit_clause` hides the number from PostgreSQL's planner, which then reads the index in
    # order. With a visible number and outdated statistics, it would sort all matching rows.
    return db.rows(
        f"SELECT id, finished_at FROM {MESSAGE} WHERE status = %s AND finished_at <= %s "
        f"ORDER BY finished_at {db.limit_clause(limit)}",
        [str(status), adapt(cutoff)],
    )


def prune_messages(db: Database, ids: Sequence[int]) -> int:
    """Delete finished messages, keep track of their keys, and return how many were deleted.

    The messages' actors need not be locked.
    """
    senders: dict[Address, dict[str, UUID]] = defaultdict(dict)
    for row in hash_message_keys(db, ids):
        if row.sender is not None:
            senders[Address(row.actor_type, row.actor_id)][row.idempotency_key] = row.sender
    for address, sender_by_key in senders.items():
        _store_pruned_keys(db, address, sender_by_key)
    return MessageStore(db).delete_without_key_hashes(ids)


def erase_message(db: Database, id_: int, remains: Columns, *, finished: bool) -> None:
    """Overwrite a message's arguments and outcome with the `remains` that an erasure leaves.

    `PERSONAL_COLUMNS`, such as the sender's context values, are cleared too. But an unfinished
    message keeps those, since it needs them to run. Its `remains` set `erased_arguments`, which is
    the JSON that will replace the arguments. The UPDATE that ends a message tests that column and,
    if it is set, clears the personal columns too.
    """
    cleared = ["result_fields_set", *(PERSONAL_COLUMNS if finished else ())]
    db.update(MESSAGE, [id_], {**remains, **dict.fromkeys(cleared)})


def rewrite_message(db: Database, id_: int, texts: Mapping[str, str | None]) -> None:
    """Replace the stored JSON text of some columns, to re-encrypt or to remove an email address.

    The message's actor need not be locked.
    """
    db.update(MESSAGE, [id_], texts)


def drop_reply_to(db: Database, ids: Sequence[int]) -> None:
    """Stop messages from telling their `reply_to` actor how they end. That actor is destroyed."""
    db.update(MESSAGE, ids, DROPPED_REPLY)


def reschedule_reminder(
    db: Database, id_: int, due_at: datetime, schedule: str, now: datetime
) -> None:
    """Correct a scheduled message that was dated by a wrong clock. Its actor need not be locked.

    `schedule` is the JSON of the message's repetition, which may hold a wrongly dated start time
    too.
    """
    times = {"due_at": due_at, "queued_at": due_at, "created_at": now}
    db.update(MESSAGE, [id_], {**times, "schedule": schedule})


# Instances


def read_states(
    db: Database, actor_type: str, versions: tuple[int, int], after_actor_id: str, limit: int
) -> list[tuple[Address, InstanceRow]]:
    """Return a page of the actors whose `state_version` is within `versions`, without locking them.

    Every release has the columns that this reads, so it works before `manage.py migrate` has run.
    """
    rows = db.rows(
        f"SELECT actor_id, id, state, state_version FROM {INSTANCE} "
        "WHERE actor_type = %s AND state_version BETWEEN %s AND %s AND actor_id > %s "
        f"ORDER BY actor_id {db.limit_clause(limit)}",
        [actor_type, *versions, after_actor_id],
    )
    return [
        (Address(actor_type, actor_id), InstanceRow(id_, state, version))
        for actor_id, id_, state, version in rows
    ]


def rewrite_instance(db: Database, id_: int, columns: Columns) -> None:
    """Replace an actor's state or remembered keys outside a turn. JSON is passed as text."""
    db.update(INSTANCE, [id_], columns)


def set_seen_at(db: Database, ids: Sequence[int]) -> None:
    """Record that these actors were found active, by copying `updated_at` to `seen_at`.

    The search for idle actors goes by the indexed `seen_at`, and takes only rows where that is old.
    """
    db.update(INSTANCE, ids, {"seen_at": SQL("updated_at")})


def delete_instances(db: Database, ids: Sequence[int]) -> int:
    """Delete actors' rows and their `PrunedKey` rows. Return how many actors were deleted."""
    pruned_keys = PrunedKey.objects.on(db).filter(instance_id__in=ids)
    delete_pruned_keys(db, list(pruned_keys.values_list("pk", flat=True)))
    return db.delete(INSTANCE, ids)


# Key hashes and pruned keys. These rows need no lock before they are deleted.


def oldest_key_hashes(db: Database, cutoff: datetime, limit: int) -> Rows:
    """Return `(id, finished_at)` for the oldest hashes of work that had finished by `cutoff`."""
    return db.rows(
        f"SELECT id, finished_at FROM {KEY_HASH} WHERE finished_at <= %s "
        f"ORDER BY finished_at {db.limit_clause(limit)}",
        [adapt(cutoff)],
    )


def delete_key_hashes(db: Database, ids: Sequence[int]) -> int:
    """Delete key hashes, of messages or of deliveries, which lets their keys run again."""
    return db.delete(KEY_HASH, ids)


def delete_some_key_hashes(db: Database, actors: Sequence[Address]) -> int:
    """Delete up to `KEY_HASHES_AT_ONCE` hashes of keys sent to `actors`, and return how many."""
    hashes = KeyHash.objects.on(db).filter(target__in=[address.digest for address in actors])
    return delete_key_hashes(db, list(hashes.values_list("pk", flat=True)[:KEY_HASHES_AT_ONCE]))


def delete_pruned_keys(db: Database, ids: Sequence[int]) -> int:
    return db.delete(PRUNED_KEY, ids)


def _store_pruned_keys(db: Database, address: Address, sender_by_key: Mapping[str, UUID]) -> None:
    """Store a `PrunedKey` for each key in `sender_by_key` that the actor still remembers.

    The actor's rows for keys that it has forgotten are deleted here, so that it never has more
    `PrunedKey` rows than it can remember keys.
    """
    actor = Instance.objects.on(db).filter(**address._asdict())
    for instance_id, entries in actor.values_list("pk", "remembered_keys"):
        remembered = {entry["key"] for entry in entries}
        stored = PrunedKey.objects.on(db).filter(instance_id=instance_id)
        outdated = [
            id_
            for id_, key in stored.values_list("pk", "idempotency_key")
            if key not in remembered or key in sender_by_key
        ]
        delete_pruned_keys(db, outdated)
        new_rows = [
            {"instance_id": instance_id, "idempotency_key": key, "sender": adapt(sender)}
            for key, sender in sender_by_key.items()
            if key in remembered
        ]
        db.insert_many(PRUNED_KEY, new_rows)
