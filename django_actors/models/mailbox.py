"""The tables of the mailbox engine, which runs actors. `django_actors.mailbox` writes them.

An actor's mailbox is its pending messages, which run in order. A turn is one run of an operation.
A report is a message that tells an actor how a message or a delivery ended. Pruning deletes
finished messages after their retention time. A purge deletes an actor and all that its turns sent.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self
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
from django_actors.models.base import PrimaryManager, Reporting
from django_actors.records import MessageStatus, Origin, Outcome
from django_actors.registry import typed_result


class Instance(models.Model):
    """One actor, with its state.

    Every turn locks this row first, which is what makes an actor's turns run one at a time.
    """

    actor_type = ExactCharField(_("actor type"), max_length=MAX_NAME_LENGTH)
    actor_id = ExactCharField(_("actor id"), max_length=MAX_ID_LENGTH)
    # NULL until an operation has completed, because the first turn already needs a row to lock.
    state = ExactJSONField(_("state"), null=True)
    # The class's `state_version` when the state was stored, or 0 while there is no state.
    state_version = models.IntegerField(_("state version"), default=0, db_default=0)
    # `[checksum, tree]`. The tree says which fields were explicitly set in the state's pydantic
    # models (see `codec.fields_set`). The tree applies only if the checksum matches the text of
    # `state`.
    fields_set = ExactJSONField(_("fields set"), null=True)
    # The actor's latest idempotency keys, oldest first, each with its operation and arguments. The
    # entries outlive their messages.
    remembered_keys = ExactJSONField(_("remembered keys"), default=list)
    # The tenant that owns the actor: the value of each isolating carrier, by the carrier's name.
    # NULL if no tenant owns the actor.
    tenant = ExactJSONField(_("tenant"), null=True)
    # The start marker: which worker is about to run the actor's messages, and since when. The
    # worker commits the marker first, and the commit of the turns clears it. So an old marker on an
    # unlocked row shows that its worker crashed or hung.
    started_by = ExactCharField(_("started by"), max_length=MAX_ID_LENGTH, null=True)
    started_at = UTCDateTimeField(_("started at"), null=True)
    # The most messages that the worker may run under this marker. After a crash, that many messages
    # at the front of the mailbox are suspected of having caused it.
    started_turns = models.SmallIntegerField(_("started turns"), null=True)
    # How many commits have completed an operation, so that watchers notice every change. Counted
    # only for an actor type that has a live query. Never NULL.
    revision = models.BigIntegerField(_("revision"), null=True, db_default=models.Value(0))
    created_at = UTCDateTimeField(_("created at"))
    # When an operation last completed, or else when the row was created.
    updated_at = UTCDateTimeField(_("updated at"))
    # The value of `updated_at` when the expiry of idle actors last checked this actor, or NULL
    # before the first check. Expiry searches by this copy, since an index on `updated_at` would
    # slow every turn.
    seen_at = UTCDateTimeField(_("seen at"), null=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("instance")
        verbose_name_plural = _("instances")
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (
            ("destroy_instance", "Can destroy instance"),
            ("purge_instance", "Can purge instance"),
        )
        constraints = (
            models.UniqueConstraint(fields=["actor_type", "actor_id"], name="actors_instance_key"),
        )
        indexes = (
            # For the expiry of idle actors. Every row has a `created_at`. The condition only stops
            # query planners from using this index, instead of the unique one, to find one actor.
            SparseIndex(
                fields=["actor_type", "seen_at", "created_at", "id"],
                present="created_at",
                name="actors_instance_idle",
            ),
        )

    def __str__(self) -> str:
        return str(self.address)

    @property
    def address(self) -> Address:
        return Address(self.actor_type, self.actor_id)


class MessageManager(PrimaryManager["Message"]):
    def find_by(
        self,
        *,
        request_id: UUID | str | None = None,
        idempotency_key: Id | None = None,
        reference: Any = None,
        authorization_context: Any = UNSET,
    ) -> Message | None:
        """Return the row that `django_actors.find_by` would refer to, under the same rules."""
        # Imported here, because the lookup code imports these models.
        from django_actors.actors.lookup import find

        db = database(self._db or getattr(reference, "actor_database", None))
        return find(db, request_id, idempotency_key, reference, authorization_context)

    def of(self, db: Database, address: Address) -> models.QuerySet[Message]:
        """Return all messages to one actor, finished or not."""
        return self.on(db).filter(actor_type=address.actor_type, actor_id=address.actor_id)


class Message(Reporting):
    """One request to run an actor's operation, and later the outcome of that request.

    A reminder's next occurrence is a message too, and so is a report.
    """

    # The id by which a project refers to the message.
    request_id = models.UUIDField(_("request id"), unique=True)
    # The receiving actor. This is no foreign key to `Instance`, because on MySQL an enqueue would
    # then wait for the actor's running turn.
    actor_type = ExactCharField(_("actor type"), max_length=MAX_NAME_LENGTH)
    actor_id = ExactCharField(_("actor id"), max_length=MAX_ID_LENGTH)
    operation = ExactCharField(_("operation"), max_length=MAX_NAME_LENGTH)
    # The operation's arguments, by parameter name.
    arguments = ExactJSONField(_("arguments"))
    # Which fields were explicitly set in the pydantic models among the arguments. See
    # `codec.fields_set`.
    fields_set = ExactJSONField(_("fields set"), null=True)
    # Unique for each actor. Sending the key again returns this message, and runs nothing.
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH, null=True)
    # If the key was sent over HTTP, a hash of the user who sent it. No other user may resend the
    # key or look it up.
    key_owner = models.UUIDField(_("key owner"), null=True)
    # Whether the operation is a `@query`, which decides the hook that authorizes a lookup.
    is_query = models.BooleanField(_("query"), default=False, db_default=False)
    # Whether the sender called the operation and waited for the result, instead of enqueuing it.
    is_call = models.BooleanField(_("called"), default=False, db_default=False)
    # What created the message: code outside any actor, a turn, a reminder or a report.
    origin = models.CharField(
        _("origin"),
        max_length=16,
        choices=Origin,
        default=Origin.CALLER,
        db_default=Origin.CALLER.value,
    )
    created_at = UTCDateTimeField(_("created at"))

    status = models.CharField(_("status"), max_length=16, choices=MessageStatus)
    # The place in the mailbox, or NULL unless the message is pending. Most messages have 0, which
    # means "in the order of `id`". A message that joined late, because it was scheduled or was
    # retried after it died, has a number that sorts between two ids.
    position = models.BigIntegerField(_("position"), null=True)
    # Workers take actors with higher-priority messages first. Read NULL as 0: release 0.2 stored 0
    # as NULL, and its web processes can still do so during an upgrade.
    priority = models.SmallIntegerField(_("priority"), null=True, db_default=models.Value(0))
    # `1 - priority` while workers should pick the message up, so that an ascending index starts
    # with the highest priority. NULL while the message is scheduled, waits for its next attempt, is
    # parked behind a message that waits, or has finished.
    ready = models.SmallIntegerField(_("ready"), null=True)
    # When the message was enqueued or retried, or for a scheduled message, when it comes due. NULL
    # once the message has finished, and never before.
    queued_at = UTCDateTimeField(_("queued at"), null=True)
    # When a scheduled message joins the mailbox, or a failed or parked one is ready again.
    due_at = UTCDateTimeField(_("due at"), null=True)
    # The name of the reminder that this message is an occurrence of. Cleared when the message ends,
    # unless it is dead: cancelling the reminder must still find an occurrence that could be
    # retried.
    reminder = ExactCharField(_("reminder"), max_length=MAX_ID_LENGTH, null=True)
    # For a repeating reminder, the interval or cron expression that gives the next occurrence.
    schedule = ExactJSONField(_("schedule"), null=True)

    # How many attempts have ended.
    attempts = models.IntegerField(_("attempts"), default=0, db_default=0)
    # The sender's limit on attempts, or NULL for the limit of the operation or the actor class.
    max_attempts = models.IntegerField(_("maximum attempts"), null=True)
    # How many of its turns met a deadlock, a lock time-out or a lost connection. The first few cost
    # no attempt.
    conflicts = models.IntegerField(_("conflicts"), default=0, db_default=0)
    # NULL unless the message is a suspect, which means that it may have been running when a worker
    # died. A suspect is rerun alone in a child process, and this counts the reruns that never
    # ended.
    crashes = models.SmallIntegerField(_("crashes"), null=True)

    # What the operation returned.
    result = ExactJSONField(_("result"), null=True)
    # Like `fields_set`, for the result.
    result_fields_set = ExactJSONField(_("fields set in the result"), null=True)
    # The exception of the latest failed attempt. Cleared if a later attempt gets past it.
    error = ExactJSONField(_("error"), null=True)
    # The code, message and details of the `Rejected` that the operation raised.
    rejection = ExactJSONField(_("rejection"), null=True)
    finished_at = UTCDateTimeField(_("finished at"), null=True)

    # In a report: a hash of the reported delivery's recipient, or of the reported message's sender.
    # An erasure or a purge finds the report by this hash, even after the reported row has been
    # deleted.
    concerns = models.UUIDField(_("concerns"), null=True)
    # Set when an erasure or a purge reaches the message. An unfinished message still needs its
    # arguments to run, so the UPDATE that ends the message replaces `arguments` with this JSON
    # text.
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
            # One actor's messages, in mailbox order.
            models.Index(
                fields=["actor_type", "actor_id", "position", "id"], name="actors_message_mailbox"
            ),
            # For pruning, and for operators' lists of finished messages.
            models.Index(fields=["status", "finished_at"], name="actors_message_status"),
            # The dead messages of each actor type.
            DeadIndex(fields=["status", "actor_type", "finished_at"], name="actors_message_dead"),
            # What workers poll for the next actor to run.
            SparseIndex(
                fields=["ready", "actor_type", "actor_id"],
                present="ready",
                name="actors_message_ready",
            ),
            # For counting the unfinished messages of each actor type, and finding the oldest.
            SparseIndex(
                fields=["status", "actor_type", "queued_at"],
                present="queued_at",
                name="actors_message_backlog",
            ),
            # The next three find what a turn sent, or what an erasure or a purge must reach.
            SparseIndex(fields=["sent_by"], present="sent_by", name="actors_message_sender"),
            SparseIndex(fields=["sender", "id"], present="sender", name="actors_message_from"),
            SparseIndex(
                fields=["concerns", "id"], present="concerns", name="actors_message_concerns"
            ),
            # What workers poll for the messages that have come due.
            SparseIndex(fields=["due_at", "id"], present="due_at", name="actors_message_due"),
            # For sharing a backlog of due messages between priorities and actor types.
            SparseIndex(
                fields=["priority", "actor_type", "due_at", "id"],
                present="due_at",
                name="actors_message_due_group",
            ),
            # One actor's messages that have a due time, without all of its finished ones.
            SparseIndex(
                fields=["actor_id", "actor_type", "due_at"],
                present="due_at",
                name="actors_message_due_actor",
            ),
            # For moving or cancelling a reminder by its name.
            SparseIndex(
                fields=["actor_type", "actor_id", "reminder"],
                present="reminder",
                name="actors_message_reminder",
            ),
            # The messages that owe a report to one actor.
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
        """Return the outcome as it was when this row was read."""
        result = typed_result(self.actor_type, self.operation, self.result, self.result_fields_set)
        return Outcome.from_stored(self.status, result, self.error, self.rejection, self.attempts)


class PrunedKey(models.Model):
    """Records which actor sent an idempotency key, once the key's message has been pruned.

    The receiving actor still has the key and its arguments in `Instance.remembered_keys`. With this
    table, a purge of the sender can find and remove that entry without reading every actor.
    """

    # The primary key of the receiving actor's `Instance`.
    instance_id = models.BigIntegerField(_("instance"))
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH)
    # The deleted message's `sender`: a hash of the actor whose turn sent the key.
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
