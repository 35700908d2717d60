"""The table of rate limits, for channels that send deliveries."""

from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.models.reporting import PrimaryManager


class Gate(models.Model):
    """A rate-limit row: how much of its rate a channel, or one of its fairness keys, has used.

    The row for the whole channel is also a lock. A claim takes that lock if claims on the channel
    must run one at a time: to keep a rate or a cap, or to sort deliveries that have an order key.
    """

    # The value of `share` in the row for the channel as a whole.
    WHOLE_CHANNEL = -1

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    # Whose rate the row is for: a hash of a fairness key, or `WHOLE_CHANNEL`.
    share = models.BigIntegerField(_("share"))
    # When the latest send was due to start under the rate, in nanoseconds since 1970, or 0 if none
    # has started. The number of sends that may start now is worked out from this time.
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
