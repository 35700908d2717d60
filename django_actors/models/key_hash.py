"""The hashes that keep an idempotency key from running again once its row has been deleted.

Both engines use this table: the row is a message or a delivery. The hash is stored in the
transaction that deletes the row. So for a key that has been used, any one statement sees either the
row or the hash.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, Self
from uuid import UUID

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.fields import ExactCharField, ExactJSONField, SparseIndex, UTCDateTimeField
from django_actors.identifiers import MAX_NAME_LENGTH, Address, DeliveryKey
from django_actors.models.base import PrimaryManager
from django_actors.models.deliveries import Delivery
from django_actors.models.mailbox import Message
from django_actors.registry.recipients import erasure_form, form_digest
from django_actors.timing import clock

_COMMON_COLUMNS = "idempotency_key", "finished_at", "carried", "isolated_by"


class KeyHash(models.Model):
    """Records that an idempotency key has been used, without the key's text or its arguments."""

    # The hash of the key, together with its actor or with its channel and recipient.
    digest = models.UUIDField(_("digest"))
    # A hash of the actor or of the recipient, by which `destroy` and `erase` find the row.
    target = models.UUIDField(_("target"))
    # When the message or delivery finished. The setting `KEY_RETENTION` counts from this time.
    finished_at = UTCDateTimeField(_("finished at"))
    # The tenant that sent the work, if there was one and it is known.
    tenant = ExactJSONField(_("tenant"), null=True)
    # For a message whose key was sent over HTTP, a hash of the user that the key belongs to.
    key_owner = models.UUIDField(_("key owner"), null=True)
    # For a delivery, its channel, since `erase` can be limited to one channel.
    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH, null=True)
    # For a delivery that an actor sent, the hash of that actor, by which a purge finds the row.
    sender = models.UUIDField(_("sender"), null=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("key hash")
        verbose_name_plural = _("key hashes")
        base_manager_name = "objects"
        default_permissions = ()
        constraints = (models.UniqueConstraint(fields=["digest"], name="actors_keyhash_digest"),)
        indexes = (
            models.Index(fields=["target", "id"], name="actors_keyhash_target"),
            models.Index(fields=["finished_at"], name="actors_keyhash_finished"),
            SparseIndex(fields=["sender", "id"], present="sender", name="actors_keyhash_from"),
        )

    def __str__(self) -> str:
        return str(self.digest)


def hash_message_keys(db: Database, ids: Sequence[int]) -> list[Any]:
    """Store a hash for each of these locked messages that has a key.

    Return the keyed messages, as named tuples that have their address, key and sender.
    """
    if not ids:
        return []
    now, hashes = clock.now(db), []
    keyed = _keyed_rows(db, Message, ids, "actor_type", "actor_id", "key_owner", "sender")
    for row in keyed:
        address = Address(row.actor_type, row.actor_id)
        digest = address.key_digest(row.idempotency_key)
        hashes.append(_hash_of(row, digest, address.digest, now, key_owner=row.key_owner))
    KeyHash.objects.on(db).bulk_create(hashes, ignore_conflicts=True)
    return keyed


def hash_delivery_keys(db: Database, ids: Sequence[int]) -> None:
    """Store a hash for each of these locked deliveries that has a key."""
    if not ids:
        return
    now, hashes = clock.now(db), []
    for row in _keyed_rows(db, Delivery, ids, "channel", "recipient", "sender"):
        digest = DeliveryKey.of(row._asdict()).digest
        target = form_digest(erasure_form(row.channel, row.recipient))
        hashes.append(_hash_of(row, digest, target, now, channel=row.channel, sender=row.sender))
    KeyHash.objects.on(db).bulk_create(hashes, ignore_conflicts=True)


def _keyed_rows(
    db: Database, model: type[Message | Delivery], ids: Sequence[int], *columns: str
) -> list[Any]:
    """Return named tuples of these columns, for the rows among `ids` that have a key."""
    # The filter is in Python, since in SQL it could make the database scan the index of all keys.
    rows = model.objects.on(db).filter(pk__in=db.for_pk_in(ids))
    found = rows.values_list(*_COMMON_COLUMNS, *columns, named=True)
    return [row for row in found if row.idempotency_key is not None]


def _hash_of(row: Any, digest: UUID, target: UUID, now: datetime, **columns: Any) -> KeyHash:
    """Return an unsaved hash for the key of a message or delivery."""
    return KeyHash(
        digest=digest,
        target=target,
        finished_at=row.finished_at or now,
        tenant=tenants.sender_of(row) or None,
        **columns,
    )
