"""Fills in what releases 0.1 and 0.2 did not record, so that no other code need know their rows.

Every step works in short transactions, changes only rows that still lack the value, and can be run
again after an interruption. Release 0.2's web processes can go on writing meanwhile.
"""

from collections.abc import Collection, Iterator
from typing import Any
from uuid import UUID

from django.db import migrations
from django.db.models import Case, UUIDField, Value, When

from django_actors import tenants
from django_actors.db.migrating import id_batches, update_batch
from django_actors.identifiers import Address

#: The most messages that a worker of release 0.1 ran in one transaction.
_LARGEST_BATCH = 250


def _table(apps: Any, editor: Any, model_name: str) -> Any:
    """Return all rows of a model, on the database that is being migrated."""
    return apps.get_model("django_actors", model_name).objects.using(editor.connection.alias)


def hash_pruned_keys(apps: Any, editor: Any) -> None:
    """Store a hash for each key that an actor remembers, and whose message has been pruned."""
    actors, messages = _table(apps, editor, "Instance"), _table(apps, editor, "Message")
    hashes = _table(apps, editor, "KeyHash")
    for ids in id_batches(actors):
        batch = actors.filter(pk__in=ids).only(
            "actor_type", "actor_id", "remembered_keys", "updated_at"
        )
        new = [row for actor in batch for row in _hashes_for(actor, messages, hashes.model)]
        hashes.bulk_create(new, batch_size=1000, ignore_conflicts=True)


def _hashes_for(actor: Any, messages: Any, key_hash: Any) -> Iterator[Any]:
    address = Address(actor.actor_type, actor.actor_id)
    if keys := {entry["key"] for entry in actor.remembered_keys}:
        stored = messages.filter(**address._asdict(), idempotency_key__in=keys)
        for key in keys.difference(stored.values_list("idempotency_key", flat=True)):
            # The message finished no later than the actor's last turn.
            yield key_hash(
                digest=address.key_digest(key), target=address.digest, finished_at=actor.updated_at
            )


def assign_tenants(apps: Any, editor: Any) -> None:
    """Give each actor to the tenant that sent the oldest of its stored messages."""
    actors, messages = _table(apps, editor, "Instance"), _table(apps, editor, "Message")
    columns = "actor_type", "actor_id", "carried", "isolated_by"
    for ids in id_batches(messages.exclude(isolated_by=None)):
        newest_first = messages.filter(pk__in=ids).order_by("-pk").values_list(*columns, named=True)
        oldest = {Address(row.actor_type, row.actor_id): row for row in newest_first}
        for address, row in oldest.items():
            actors.filter(**address._asdict(), tenant__isnull=True).update(
                tenant=tenants.of_row(row)
            )


def name_senders(apps: Any, editor: Any) -> None:
    """Fill in `sender`, by which a purge finds the work that an actor sent.

    Release 0.1 stored only `sent_by`: the id of the message whose turn sent the row, or for a
    report, the id of the message or delivery that the report is about. If that message or delivery
    has been deleted, the sender cannot be known, and `sender` stays NULL.
    """
    messages, deliveries = _table(apps, editor, "Message"), _table(apps, editor, "Delivery")
    # Deliveries come first, because the report on a delivery takes the delivery's sender. A
    # reminder needs no sender: it is a message to the actor itself, which a purge deletes anyway.
    for rows in deliveries, messages.exclude(origin="reminder"):
        unnamed = rows.filter(sender=None, sent_by__isnull=False)
        for ids in id_batches(unnamed):
            sources = dict(unnamed.filter(pk__in=ids).values_list("pk", "sent_by"))
            senders = _senders_of(set(sources.values()), messages, deliveries)
            cases = {
                id_: When(pk=id_, then=Value(senders[source], UUIDField()))
                for id_, source in sources.items()
                if source in senders
            }
            if cases:
                update_batch(unnamed, list(cases), sender=Case(*cases.values()))


def _senders_of(sources: Collection[UUID], messages: Any, deliveries: Any) -> dict[UUID, UUID]:
    """Return the value for `sender` that goes with each of these values of `sent_by`."""
    turns = messages.filter(request_id__in=sources)
    senders = {
        request_id: Address(actor_type, actor_id).digest
        for request_id, actor_type, actor_id in turns.values_list(
            "request_id", "actor_type", "actor_id"
        )
    }
    reported = deliveries.filter(delivery_id__in=sources).values_list("delivery_id", "sender")
    return senders | {delivery_id: sender for delivery_id, sender in reported if sender}


def fill_actor_counts(apps: Any, editor: Any) -> None:
    """Replace NULL in `revision`, and in the `started_turns` of 0.1's start markers."""
    actors = _table(apps, editor, "Instance")
    _fill(actors, "revision", 0)
    # A marker of 0.1 does not say how many messages its worker had begun, so assume the most.
    _fill(actors.exclude(started_by=None), "started_turns", _LARGEST_BATCH)


def fill_unsent_claims(apps: Any, editor: Any) -> None:
    """Replace NULL in `unsent_claims`, for each delivery that can still be claimed.

    That includes dead deliveries, which can be retried. Nothing reads the column of a successful
    or suppressed delivery, and those are most of the table.
    """
    deliveries = _table(apps, editor, "Delivery")
    _fill(deliveries.exclude(status__in=["success", "suppressed"]), "unsent_claims", 0)


def _fill(rows: Any, column: str, value: int) -> None:
    lacking = rows.filter(**{column: None})
    for ids in id_batches(lacking):
        update_batch(lacking, ids, **{column: value})


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_actors", "0005_columns_and_indexes"),
    ]

    # The hint lets a project's database router decide where each step runs.
    operations = [
        migrations.RunPython(step, migrations.RunPython.noop, hints={"model_name": model_name})
        for step, model_name in [
            (hash_pruned_keys, "keyhash"),
            (assign_tenants, "instance"),
            (name_senders, "message"),
            (fill_actor_counts, "instance"),
            (fill_unsent_claims, "delivery"),
        ]
    ]
