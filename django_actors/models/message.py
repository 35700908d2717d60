from __future__ import annotations

from typing import Any, ClassVar
from uuid import UUID

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.authorization import UNSET
from django_actors.db import Database, database
from django_actors.db.fields import (
    DeadIndex,
    ExactCharField,
    ExactJSONField,
    ExactTextField,
    SparseIndex,
    UTCDateTimeField,
)
from django_actors.identifiers import MAX_ID_LENGTH, MAX_NAME_LENGTH, Address, Id
from django_actors.models.managers import PrimaryManager
from django_actors.models.reporting import Reporting
from django_actors.records import MessageStatus, Origin, Outcome
from django_actors.registry import typed_result


class MessageManager(PrimaryManager["Message"]):
    def find_by(
        self,
        *,
        request_id: UUID | str | None = None,
        idempotency_key: Id | None = None,
        reference: Any = None,
        authorization_context: Any = UNSET,
    ) -> Message | None:
        """The row that `django_actors.find_by` would refer to, under the same rules."""
        from django_actors.actors.lookup import find

        db = database(self._db or getattr(reference, "actor_database", None))
        return find(db, request_id, idempotency_key, reference, authorization_context)

    def of(self, db: Database, address: Address) -> models.QuerySet[Message]:
        return self.on(db).filter(actor_type=address.actor_type, actor_id=address.actor_id)


class Message(Reporting):
    """One request to an actor, and then its outcome."""

    request_id = models.UUIDField(_("request id"), unique=True)
    # No foreign key to the instance: on MySQL, an enqueue would wait for the running turn.
    actor_type = ExactCharField(_("actor type"), max_length=MAX_NAME_LENGTH)
    actor_id = ExactCharField(_("actor id"), max_length=MAX_ID_LENGTH)
    operation = ExactCharField(_("operation"), max_length=MAX_NAME_LENGTH)
    arguments = ExactJSONField(_("arguments"))
    # Of the pydantic models among the arguments. `codec.fields_set` explains it.
    fields_set = ExactJSONField(_("fields set"), null=True)
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH, null=True)
    # For a key that was sent over HTTP, a digest of its user. Nobody else may send or find it.
    key_owner = models.UUIDField(_("key owner"), null=True)
    is_query = models.BooleanField(_("query"), default=False, db_default=False)
    is_call = models.BooleanField(_("called"), default=False, db_default=False)
    origin = models.CharField(
        _("origin"),
        max_length=16,
        choices=Origin,
        default=Origin.CALLER,
        db_default=Origin.CALLER.value,
    )
    created_at = UTCDateTimeField(_("created at"))

    status = models.CharField(_("status"), max_length=16, choices=MessageStatus)
    # Set while it is in the mailbox; `db.mail` explains the numbers.
    position = models.BigIntegerField(_("position"), null=True)
    # NULL stands for 0.
    priority = models.SmallIntegerField(_("priority"), null=True)
    # 1 - priority while workers should look at it, and NULL while it is parked or blocked.
    ready = models.SmallIntegerField(_("ready"), null=True)
    # Since when it may run. NULL once it has finished.
    queued_at = UTCDateTimeField(_("queued at"), null=True)
    # When a scheduled message joins the mailbox, or a failed or parked one is ready again.
    due_at = UTCDateTimeField(_("due at"), null=True)
    # The name of the reminder whose next occurrence this is.
    reminder = ExactCharField(_("reminder"), max_length=MAX_ID_LENGTH, null=True)
    schedule = ExactJSONField(_("schedule"), null=True)

    attempts = models.IntegerField(_("attempts"), default=0, db_default=0)
    max_attempts = models.IntegerField(_("maximum attempts"), null=True)
    # Deadlocks, lock time-outs and lost connections inside its turn.
    conflicts = models.IntegerField(_("conflicts"), default=0, db_default=0)
    # NULL unless it is suspected of a crash; then, the runs on its own that never came back.
    crashes = models.SmallIntegerField(_("crashes"), null=True)

    result = ExactJSONField(_("result"), null=True)
    # Like `fields_set`, for the result.
    result_fields_set = ExactJSONField(_("fields set in the result"), null=True)
    error = ExactJSONField(_("error"), null=True)
    rejection = ExactJSONField(_("rejection"), null=True)
    finished_at = UTCDateTimeField(_("finished at"), null=True)

    # For a report, a digest of the delivery's recipient or of the message's sender. An erasure
    # finds the report by it, even when that delivery or message has been pruned.
    concerns = models.UUIDField(_("concerns"), null=True)
    # Set by an erasure: the JSON that replaces `arguments` when the message ends.
    erased_arguments = ExactTextField(_("arguments once erased"), null=True)

    objects: ClassVar[MessageManager] = MessageManager()

    class Meta:
        verbose_name = _("message")
        verbose_name_plural = _("messages")
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (
            ("retry_message", "Can retry message"),
            ("cancel_message", "Can cancel message"),
        )
        constraints = (
            models.UniqueConstraint(
                fields=["idempotency_key", "actor_type", "actor_id"], name="actors_message_key"
            ),
        )
        indexes = (
            models.Index(
                fields=["actor_type", "actor_id", "position", "id"], name="actors_message_mailbox"
            ),
            models.Index(fields=["status", "finished_at"], name="actors_message_status"),
            DeadIndex(fields=["status", "actor_type", "finished_at"], name="actors_message_dead"),
            SparseIndex(
                fields=["ready", "actor_type", "actor_id"],
                present="ready",
                name="actors_message_ready",
            ),
            SparseIndex(
                fields=["status", "actor_type", "queued_at"],
                present="queued_at",
                name="actors_message_backlog",
            ),
            SparseIndex(fields=["sent_by"], present="sent_by", name="actors_message_sender"),
            SparseIndex(fields=["sender", "id"], present="sender", name="actors_message_from"),
            SparseIndex(
                fields=["concerns", "id"], present="concerns", name="actors_message_concerns"
            ),
            SparseIndex(fields=["due_at", "id"], present="due_at", name="actors_message_due"),
            SparseIndex(
                fields=["actor_type", "actor_id", "reminder"],
                present="reminder",
                name="actors_message_reminder",
            ),
            SparseIndex(
                fields=["reply_type", "reply_id"], present="reply_id", name="actors_message_reply"
            ),
        )

    def __str__(self) -> str:
        return f"{self.address}.{self.operation}"

    @property
    def address(self) -> Address:
        return Address(self.actor_type, self.actor_id)

    def outcome(self) -> Outcome[Any]:
        """The outcome as it was when this row was read."""
        result = typed_result(self.actor_type, self.operation, self.result, self.result_fields_set)
        return Outcome.from_stored(self.status, result, self.error, self.rejection, self.attempts)
