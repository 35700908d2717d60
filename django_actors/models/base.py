"""What the library's models have in common: their manager, and the columns of any sent work."""

from typing import TypeVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.codec import dumps
from django_actors.db import Database, write_alias
from django_actors.db.fields import ExactCharField, ExactJSONField, ExactTextField
from django_actors.identifiers import MAX_ID_LENGTH, MAX_NAME_LENGTH
from django_actors.records import ReplyTo

M = TypeVar("M", bound=models.Model)


class PrimaryManager(models.Manager[M]):
    """A manager that reads from the database that takes the writes, and never from a replica.

    A replica that lags behind could report that work was never sent, although the work has run.
    """

    def get_queryset(self) -> models.QuerySet[M]:
        # Django passes a model instance as a hint when it refreshes the instance or loads one of
        # its deferred fields. That read must go to the database that the instance came from.
        row = self._hints.get("instance")  # type: ignore[attr-defined]
        row_alias = row._state.db if isinstance(row, self.model) else None
        return super().get_queryset().using(self._db or row_alias or write_alias())

    def on(self, db: Database) -> models.QuerySet[M]:
        """Return all rows on this database, without asking a router."""
        return models.QuerySet(self.model, using=db.alias)


class Reporting(models.Model):
    """The columns that messages and deliveries share: who sent the work, and who hears of its end.

    A report is a message that tells an actor how a message or a delivery ended. A turn is one run
    of an actor's operation.
    """

    # The actor and operation that get the report, as given in `reply_to=`. Destroying that actor
    # clears all but `reply_operation`, by which a resent idempotency key is still recognised.
    reply_type = ExactCharField(_("reply to type"), max_length=MAX_NAME_LENGTH, null=True)
    reply_id = ExactCharField(_("reply to id"), max_length=MAX_ID_LENGTH, null=True)
    reply_operation = ExactCharField(_("reply to operation"), max_length=MAX_NAME_LENGTH, null=True)
    # The further arguments that a `functools.partial` bound. See `records.ReplyTo`.
    reply_arguments = ExactJSONField(_("reply to arguments"), null=True)
    # The request id of the message whose turn sent this row, or NULL if no turn did. In a report,
    # the request id or delivery id of the work that the report is about.
    sent_by = models.UUIDField(_("sent by"), null=True)
    # A hash (`Address.digest`) of the actor whose turn sent this row. A purge of that actor finds
    # the row by the hash, even after the `sent_by` message has been deleted. In a report, the hash
    # of the actor whose data the report repeats. NULL in a reminder, which never leaves its actor.
    sender = models.UUIDField(_("sender"), null=True)
    # The context in which the work was sent, such as its tenant or language: each carrier's value,
    # by the carrier's name. The values are restored while the work runs.
    carried = ExactJSONField(_("carried values"), null=True)
    # A hash of the carried values that name a tenant, followed by the names of their carriers. With
    # it, SQL can tell which rows belong to one tenant, and which carriers a process needs to run
    # them.
    isolated_by = ExactTextField(_("isolated by"), null=True)
    # The sender's W3C trace context, if the setting `TELEMETRY` is on.
    trace = ExactTextField(_("trace"), null=True)

    class Meta:
        abstract = True

    @property
    def reply_to(self) -> ReplyTo | None:
        """The operation that is owed a report, or None if no report is owed."""
        if self.reply_type is None:
            return None
        bound = self.reply_arguments and dumps(self.reply_arguments)
        return ReplyTo(self.reply_type, self.reply_id, self.reply_operation, bound)
