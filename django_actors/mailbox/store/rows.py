"""The plain objects that the mailbox store reads and writes.

They stand in for the models `Instance` and `Message` on the path of every call, where building a
model would be too slow. Their JSON columns stay text until some code needs the value. The models
describe each column.
"""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django_actors.carried import NOTHING, Carried
from django_actors.db.execution_context import ExecutionContext
from django_actors.identifiers import Address
from django_actors.records import MessageStatus, Origin, ReplyTo

#: A WHERE clause for one actor's rows. It takes an `Address` as its parameters.
ONE_ACTOR = "actor_type = %s AND actor_id = %s"
#: A *purge* erases all that an actor has sent. A message that has yet to run still needs its
#: arguments, so it gets this value in `erased_arguments`, and is deleted when it finishes.
NO_ARGUMENTS = "{}"


@dataclass(slots=True)
class InstanceRow:
    """An actor's row, and what the statement that read the row also found out."""

    id: int
    state: str | None = None
    state_version: int = 0
    #: A JSON list of the latest idempotency keys that the actor has run.
    remembered_keys: str = "[]"
    #: The worker whose start marker is on the row. `mailbox.start_markers` explains markers.
    started_by: str | None = None
    #: Which fields of the state's pydantic models were set explicitly.
    fields_set: str | None = None
    tenant: str | None = None
    #: Whether the actor's mailbox has a message.
    has_pending: bool = False
    #: Whether a caller is waiting to lock the actor.
    has_waiters: bool = False
    #: True if the statement looked up an idempotency key, and found neither a message with the key
    #: nor the hash of the key that a deleted message leaves.
    looked_up_key_is_absent: bool = False
    #: Whether this transaction has just inserted the row.
    created: bool = False
    #: The age of the start marker in seconds, and the most turns that the marked batch may hold.
    marker_age: float = 0.0
    started_turns: int = 0
    #: Read only for marking: the size of the stored state, and the operation and `isolated_by` of a
    #: pending message. The operation is None if the mailbox is empty.
    state_bytes: int = 0
    next_operation: str | None = None
    next_isolated_by: str | None = None


@dataclass(slots=True)
class MessageRow:
    """An unfinished message: either a stored one, or a new one whose `id` is still 0."""

    request_id: UUID
    address: Address
    operation: str
    arguments: str
    idempotency_key: str | None = None
    max_attempts: int | None = None
    reply_to: ReplyTo | None = None
    #: For a new message, when to join the mailbox. For a stored one, when to try it again.
    due_at: datetime | None = None
    reminder: str | None = None
    schedule: str | None = None
    origin: str = Origin.CALLER.value
    #: If an actor sent this message: the request id of that actor's own message, and a hash of the
    #: actor's type and id.
    sent_by: UUID | None = None
    sender: UUID | None = None
    #: If the key was sent over HTTP, a hash of the user who sent it.
    key_owner: UUID | None = None
    #: If this message reports how other work ended: a hash of that delivery's recipient, or of that
    #: message's sender. An erasure of that person's data finds the report by it.
    concerns: UUID | None = None
    #: Set by an erasure of personal data: what replaces `arguments` once the message has run.
    erased_arguments: str | None = None
    is_query: bool = False
    is_call: bool = False
    priority: int = 0
    fields_set: str | None = None
    #: The sender's context values, such as its tenant, which are restored when the message runs.
    carried: Carried = NOTHING
    id: int = 0
    #: A mailbox runs in the order of this number. See `pending.sort_key`.
    sort_key: int = 0
    #: Whether the polls of workers can see the message.
    ready: bool = True
    attempts: int = 0
    #: How many turns were rolled back by a deadlock, a lock time-out or a lost connection.
    conflicts: int = 0
    #: None, unless the message is suspected of crashing a worker. See `mailbox.suspects`.
    crashes: int | None = None
    #: Read only if telemetry is on.
    queued_at: datetime | None = None

    @property
    def work(self) -> tuple[str, str]:
        """The actor type and the operation, by which telemetry groups messages."""
        return self.address.actor_type, self.operation

    @property
    def is_suspect(self) -> bool:
        return self.crashes is not None

    @property
    def is_deleted_when_finished(self) -> bool:
        """True if the actor that sent the message was purged while the message waited."""
        return self.erased_arguments == NO_ARGUMENTS


@dataclass(slots=True)
class Attempt:
    """How one *turn*, or run of an operation, ended. The status `PENDING` means that the message
    runs again at `retry_at`.
    """

    message: MessageRow
    status: MessageStatus
    #: How many attempts the message has had, including this one unless it `conflicted`.
    count: int
    result: str | None = None
    error: str | None = None
    rejection: str | None = None
    #: What the turn raised, with secrets masked, for the log and for the caller's traceback.
    exception: BaseException | None = None
    retry_at: datetime | None = None
    #: Whether a deadlock, a lock time-out or a lost connection rolled the turn back.
    conflicted: bool = False
    #: Whether the turn deleted a reminder's message from the actor's mailbox.
    changed_reminders: bool = False
    result_fields_set: str | None = None
    #: The context variables, and any database schema of django-tenants, as the turn left them.
    #: Receivers of the turn's signal run with the same.
    context: ExecutionContext | None = None
    #: How long the turn took, and whether the project's code ran SQL on the turn's connection.
    seconds: float = 0.0
    used_connection: bool = False

    @property
    def finished(self) -> bool:
        return self.status is not MessageStatus.PENDING
