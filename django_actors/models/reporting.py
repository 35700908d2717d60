from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.codec import dumps
from django_actors.db.fields import ExactCharField, ExactJSONField, ExactTextField
from django_actors.identifiers import MAX_ID_LENGTH, MAX_NAME_LENGTH
from django_actors.records import ReplyTo


class Reporting(models.Model):
    """Work that may owe a report, may have been sent by a turn, and may carry values."""

    reply_type = ExactCharField(_("reply to type"), max_length=MAX_NAME_LENGTH, null=True)
    reply_id = ExactCharField(_("reply to id"), max_length=MAX_ID_LENGTH, null=True)
    reply_operation = ExactCharField(_("reply to operation"), max_length=MAX_NAME_LENGTH, null=True)
    # What a `functools.partial` bound. `records.ReplyTo` explains it.
    reply_arguments = ExactJSONField(_("reply to arguments"), null=True)
    # The request id of the turn that sent it. For a report, the id of what it reports on.
    sent_by = models.UUIDField(_("sent by"), null=True)
    # The `Address.digest` of that turn's actor, which outlasts the turn's message. For a report,
    # that of the actor whose data it repeats.
    sender = models.UUIDField(_("sender"), null=True)
    # What travels with it. `carried.Carried` explains the three.
    carried = ExactJSONField(_("carried values"), null=True)
    isolated_by = ExactTextField(_("isolated by"), null=True)
    trace = ExactTextField(_("trace"), null=True)

    class Meta:
        abstract = True

    @property
    def reply_to(self) -> ReplyTo | None:
        if self.reply_type is None:
            return None
        bound = self.reply_arguments and dumps(self.reply_arguments)
        return ReplyTo(self.reply_type, self.reply_id, self.reply_operation, bound)
