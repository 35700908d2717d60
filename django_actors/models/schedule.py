from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import ExactCharField, ExactJSONField, ExactTextField, UTCDateTimeField
from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.managers import PrimaryManager


class Schedule(models.Model):
    """How far a schedule has got. What it runs, and when, is in the code that declares it."""

    name = ExactCharField(_("name"), max_length=MAX_ID_LENGTH, unique=True)
    created_at = UTCDateTimeField(_("created at"))
    last_run_at = UTCDateTimeField(_("last run at"), null=True)

    # For operators, as a worker last declared it.
    runs = ExactTextField(_("runs"))
    timing = ExactJSONField(_("timing"))
    next_run_at = UTCDateTimeField(_("next run at"), null=True)
    declared_at = UTCDateTimeField(_("declared at"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)
