from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.models.managers import PrimaryManager


class Gate(models.Model):
    """What a channel, or one of its fairness keys, has used of its rate.

    Claimers that must take turns, for a limit or for order, lock the row of the whole channel.
    """

    WHOLE_CHANNEL = -1

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    # A hash of the fairness key, or WHOLE_CHANNEL.
    share = models.BigIntegerField(_("share"))
    # When the latest start was due, in nanoseconds since 1970.
    last_start = models.BigIntegerField(_("last start"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("gate")
        verbose_name_plural = _("gates")
        base_manager_name = "objects"
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["channel", "share"], name="actors_gate_key"),
        )

    def __str__(self) -> str:
        return str(self.channel)
