"""The small tables that belong to neither the mailbox engine nor the deliveries engine."""

from datetime import datetime, timedelta
from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db import Database
from django_actors.db.fields import ExactCharField, ExactJSONField, ExactTextField, UTCDateTimeField
from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.base import PrimaryManager

#: Seconds between a worker's heartbeats.
HEARTBEAT_SECONDS = 5
#: A worker counts as alive for this many seconds after its latest heartbeat.
LIVE_SECONDS = 30


def live_at(now: datetime) -> models.Q:
    """Return a filter for the workers that are alive at `now`.

    A heartbeat far in the future does not count, because it was written under a wrong clock.
    """
    window = timedelta(seconds=LIVE_SECONDS)
    return models.Q(heartbeat_at__range=(now - window, now + window))


class Worker(models.Model):
    """A worker process and its latest heartbeat.

    Operators use the table to see which workers are alive. The engines read it only to tell a
    deploy from a crash, and to decide whether a caller can leave a long backlog to a worker.
    """

    name = ExactCharField(_("name"), max_length=MAX_ID_LENGTH, unique=True)
    # The names of the actor types and of the channels that the worker serves.
    actor_types = ExactJSONField(_("actor types"), default=list)
    channels = ExactJSONField(_("channels"), default=list)
    # All times are read from the database's clock.
    started_at = UTCDateTimeField(_("started at"))
    heartbeat_at = UTCDateTimeField(_("last heartbeat"))
    # When the worker was told to stop, or NULL. If a worker is killed after that, the work that it
    # was running counts no crash.
    stopping_at = UTCDateTimeField(_("stopping since"), null=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("worker")
        verbose_name_plural = _("workers")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)


def was_stopping(db: Database, worker_name: str) -> bool:
    """Return True if the worker of this name had been told to stop, as in a deploy."""
    return Worker.objects.on(db).filter(name=worker_name, stopping_at__isnull=False).exists()


class Schedule(models.Model):
    """The progress of a recurring job that `django_actors.schedule()` declares.

    What the job runs, and when, is defined by the declaring code and not by this row. A worker
    updates the row in the transaction that enqueues an occurrence, so none is enqueued twice.
    """

    name = ExactCharField(_("name"), max_length=MAX_ID_LENGTH, unique=True)
    # When a worker first saw the schedule. No earlier occurrence is run.
    created_at = UTCDateTimeField(_("created at"))
    # When an occurrence was last enqueued, or NULL before the first.
    last_run_at = UTCDateTimeField(_("last run at"), null=True)

    # The rest is a copy of the declaration, for operators: a description of what the job runs, its
    # interval or cron expression, its next occurrence, and when a worker last confirmed the copy.
    runs = ExactTextField(_("runs"))
    # What the job runs, as `Declaration.target`. The admin decides by it who may see the schedule.
    # NULL until a worker of release 0.3 or later has declared the schedule.
    target = ExactJSONField(_("target"), null=True)
    timing = ExactJSONField(_("timing"))
    next_run_at = UTCDateTimeField(_("next run at"), null=True)
    declared_at = UTCDateTimeField(_("declared at"))
    # The settings module of the worker that last declared the schedule, and when a worker with that
    # module was then found to lack the schedule. See `schedules/removal.py`.
    settings_module = ExactTextField(_("settings module"), null=True)
    removed_at = UTCDateTimeField(_("removed at"), null=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)


class Logout(models.Model):
    """A logout from a session that is kept in a signed cookie.

    Such a logout only deletes the browser's cookie, and leaves no trace on the server. The login's
    open streams of live queries look for this row, so that they end too.
    """

    # The id that the library gave to the login.
    login = models.UUIDField(_("login"), db_index=True)
    created_at = UTCDateTimeField(_("created at"), db_index=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("logout")
        verbose_name_plural = _("logouts")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.login)
