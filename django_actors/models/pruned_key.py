from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db import Database
from django_actors.db.fields import ExactCharField
from django_actors.db.tables import PRUNED_KEY
from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.managers import PrimaryManager


class PrunedKey(models.Model):
    """Whose turn sent a key whose message is pruned, and which its actor still remembers.

    It is how a purge of the sender finds the key and its arguments without reading every actor.
    """

    instance_id = models.BigIntegerField(_("instance"))
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH)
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


def delete_pruned_keys(db: Database, instance_ids: list[int]) -> None:
    rows = PrunedKey.objects.on(db).filter(instance_id__in=instance_ids)
    db.delete(PRUNED_KEY, list(rows.values_list("pk", flat=True)))
