"""The table of pending promotions, for deliveries that have an order key."""

from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.models.reporting import PrimaryManager


class Vacancy(models.Model):
    """A pending promotion: a note that an order group may have been left without a head.

    An order group is the unfinished deliveries of one channel and order key. Only its head may be
    sent, and the transaction that ends the head normally promotes the next delivery. If that
    delivery is locked, the transaction stores this note instead of waiting. A later claim on the
    channel then promotes the delivery, and deletes the note.
    """

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    # The order group's number, as in `Delivery.convoy`.
    convoy = models.BigIntegerField(_("convoy"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("vacancy")
        verbose_name_plural = _("vacancies")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.channel)
