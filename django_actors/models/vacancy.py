from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.models.managers import PrimaryManager


class Vacancy(models.Model):
    """A convoy that may need a leader, which the next claim on its channel gives it.

    It is left by whoever could only have appointed one by waiting for another's transaction.
    """

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    convoy = models.BigIntegerField(_("convoy"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("vacancy")
        verbose_name_plural = _("vacancies")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.channel)
