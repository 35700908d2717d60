"""The table that tells which actor sent an idempotency key whose message has been pruned."""

from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField
from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.reporting import PrimaryManager


class PrunedKey(models.Model):
    """Records which actor sent an idempotency key, once the key's message has been pruned.

    The receiving actor still has the key and its arguments in `Instance.remembered_keys`. With this
    table, a purge of the sender can find and remove that entry without reading every actor.
    """

    # The primary key of the receiving actor's `Instance`.
    instance_id = models.BigIntegerField(_("instance"))
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH)
    # The deleted message's `sender`: a hash of the actor whose turn sent the key.
    sender = models.UUIDField(_("sender"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("pruned key")
        verbose_name_plural = _("pruned keys")
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(fields=["instance_id"], name="actors_prunedkey_instance"),
            models.Index(fields=["sender", "id"], name="actors_prunedkey_from"),
        )

    def __str__(self) -> str:
        return str(self.idempotency_key)
