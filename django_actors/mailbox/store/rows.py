from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django_actors.carried import NOTHING, Carried
from django_actors.db.execution_context import ExecutionContext
from django_actors.db.tables import ACTOR, INSTANCE
from django_actors.identifiers import Address
from django_actors.records import MessageStatus, Origin, ReplyTo

#: The `erased_arguments` of any erased message but a report, which keeps how its work ended.
NO_ARGUMENTS = "{}"
REMEMBERED = f"SELECT remembered_keys FROM {INSTANCE} WHERE {ACTOR}"


@dataclass(slots=True)
class InstanceRow:
    id: int
    state: str | None = None
    state_version: int = 0
    remembered_keys: str = "[]"
    started_by: str | None = None
    fields_set: str | None = None
    tenant: str | None = None
    has_mail: bool = False
    #: A caller stands in line for it.
    awaited: bool = False
    #: The key that its lock asked about has no message, and has left no hash.
    lacks_key: bool = False
    created: bool = False
    mark_age: float = 0.0
    started_turns: int | None = None


@dataclass(slots=True)
class MessageRow:
    """An unfinished message. Until it is stored, its `id` is 0."""

    request_id: UUID
    address: Address
    operation: str
    arguments: str
    idempotency_key: str | None = None
    max_attempts: int | None = None
    reply_to: ReplyTo | None = None
    due_at: datetime | None = None
    reminder: str | None = None
    schedule: str | None = None
    origin: str = Origin.CALLER.value
    sent_by: UUID | None = None
    sender: UUID | None = None
    #: `Message` explains these three.
    key_owner: UUID | None = None
    concerns: UUID | None = None
    erased_arguments: str | None = None
    is_query: bool = False
    is_call: bool = False
    priority: int = 0
    fields_set: str | None = None
    carried: Carried = NOTHING
    id: int = 0
    #: What its mailbox is sorted by.
    place: int = 0
    ready: bool = True
    attempts: int = 0
    conflicts: int = 0
    crashes: int | None = None
    #: Read only for telemetry.
    queued_at: datetime | None = None

    @property
    def work(self) -> tuple[str, str]:
        return self.address.actor_type, self.operation

    @property
    def is_deleted_when_finished(self) -> bool:
        """True if its sender was purged while it waited."""
        return self.erased_arguments == NO_ARGUMENTS


@dataclass(slots=True)
class Attempt:
    """What one try at a message came to. A status of pending means "again at `retry_at`"."""

    message: MessageRow
    status: MessageStatus
    #: How many the message has had by now. A conflict does not count.
    count: int
    result: str | None = None
    error: str | None = None
    rejection: str | None = None
    exception: BaseException | None = None
    retry_at: datetime | None = None
    conflicted: bool = False
    changed_reminders: bool = False
    result_fields_set: str | None = None
    #: The turn's, as it left them, for what follows its commit.
    around: ExecutionContext | None = None

    @property
    def finished(self) -> bool:
        return self.status is not MessageStatus.PENDING
