"""The statements that insert and change messages, apart from those in `due` and `maintenance`.

Whoever changes a stored, unfinished message has locked its actor. Only waking a message that
is due, and undoing a crash count, need no more than the lock on the message's own row.

Workers find a mailbox through two columns. `ready` is NULL, or else a *rank* that sorts the
messages that can run by priority (see `polls`). `due_at` says when a waiting message becomes ready.
When the first message of a mailbox is waiting for a retry, the messages behind it are *parked*:
their `ready` is NULL, so that polls do not read them again and again. One rule keeps workers from
losing a mailbox: if it has any message, then one of its messages is ready or has a due time.

A *call* is a message that its sender runs at once, and that is inserted only together with its
outcome. A *turn* is one run of an operation, and a *batch* is the turns that share a transaction. A
*reminder* is a scheduled message that an actor has sent to itself, under a name.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django_actors.carried import NOTHING
from django_actors.codec import dumps, loads
from django_actors.db import Database
from django_actors.db.buffer import Buffer
from django_actors.db.fields import stored_time
from django_actors.db.statements import SQL, Statement, as_uuid
from django_actors.db.tables import HASH_OF_KEY, MESSAGE, reply_columns
from django_actors.identifiers import Address
from django_actors.mailbox.store import due, instances, pending, polls
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.models import Message
from django_actors.models.key_hash import hash_message_keys
from django_actors.records import MessageStatus, Origin, erased_error, erased_rejection
from django_actors.timing import clock

#: The most messages that one call of `park` changes.
MAX_PARKED_AT_ONCE = 1000
#: The columns that only an unfinished message has.
_NO_LONGER_WAITING = dict.fromkeys(
    ["queued_at", "position", "ready", "due_at", "crashes", "reminder"]
)

# An erasure removes a person's data. An unfinished message still needs its arguments, so the
# erasure only stores their future replacement in `erased_arguments`, possibly while the message's
# turn is running. The UPDATE that finishes the message reads that column, and completes the
# erasure.
_NOT_ERASED = "erased_arguments IS NULL"
#: What an erasure clears besides the arguments. `sender` and `concerns` are hashes that identify an
#: actor or a recipient, and `carried` has context values of the sender.
PERSONAL_COLUMNS = "fields_set", "carried", "reply_arguments", "sender", "concerns"
_COMPLETE_ERASURE = {
    "arguments": SQL("COALESCE(erased_arguments, arguments)"),
    **{name: SQL(f"CASE WHEN {_NOT_ERASED} THEN {name} END") for name in PERSONAL_COLUMNS},
}


class MessageStore:
    """Writes the message table, on one database connection."""

    def __init__(self, db: Database) -> None:
        self.db = db

    # Entering a mailbox

    def add(self, message: MessageRow, now: datetime | None = None) -> None:
        """Insert a message: at the end of its mailbox, or as scheduled if it has a due time.

        Inside `bulk()` or a worker's turn, the row waits in a buffer, to be inserted with others.
        """
        columns = _new_columns(message, now or clock.now(self.db))
        if buffer := Buffer.of(self.db):
            buffer.add(Message, columns)
        else:
            self.db.execute(*self.db.insert_statement(MESSAGE, columns))
            self._notify_workers(message)

    def add_unless_taken(self, message: MessageRow) -> int | None:
        """Insert a message and return its id, or None if its key or request id is taken."""
        id_ = self.db.insert(MESSAGE, _new_columns(message, clock.now(self.db)), unique=True)
        if id_:
            self._notify_workers(message)
        return id_

    def add_with_new_key(self, message: MessageRow, key: str, remembered_text: str) -> bool:
        """Insert a message with a new idempotency key in one round trip. Return True if stored.

        Nothing is stored if the key may have been used. A used key has a message or, if that was
        deleted as old, has left a hash of the key or an entry in the actor's JSON list of recent
        keys. `remembered_text` is the key as it would appear in that list. Nor is anything stored
        if this connection cannot send several statements at once.
        """
        db, address = self.db, message.address
        columns = _new_columns(message, clock.now(db))
        # This is tested after the INSERT. Until then, another sender's message with the key could
        # be stored, run and pruned.
        is_remembered = db.contains(f"({instances.SELECT_REMEMBERED_KEYS})")
        was_pruned = f"request_id = %s AND (EXISTS ({HASH_OF_KEY}) OR {is_remembered})"
        params = [message.request_id.hex, address.key_digest(key).hex, remembered_text, *address]
        original = instances.message_id_statement(db, address, key)
        id_ = db.insert_in_one_round_trip(
            MESSAGE, columns, unless=original, undo_where=(was_pruned, params)
        )
        if id_:
            self._notify_workers(message)
        return id_ is not None

    def _notify_workers(self, message: MessageRow) -> None:
        if message.due_at is None:
            self.db.notify(MESSAGE)

    def revive(self, address: Address, id_: int) -> bool:
        """Put a dead message at the end of its mailbox, and reset its count of attempts.

        Return False if the message is not dead, or has been erased and so has lost its arguments.
        """
        columns = {
            "attempts": 0,
            "conflicts": 0,
            "error": None,
            "finished_at": None,
            "queued_at": clock.now(self.db),
            # If this is a repeating reminder, the next occurrence was scheduled when this one died.
            "schedule": None,
        }
        is_dead = f"status = 'dead' AND {_NOT_ERASED}", ()
        if not self.db.update(MESSAGE, [id_], columns, where=is_dead):
            return False
        due.append_to_mailboxes(self.db, {address: [id_]})
        self.db.notify(MESSAGE)
        return True

    # Waiting in a mailbox

    def make_ready(self, ids: Sequence[int]) -> None:
        """Let polls see messages that were parked, or were waiting for a retry."""
        self.db.update(MESSAGE, ids, due.READY)

    def park(self, head: MessageRow) -> None:
        """Hide from polls the messages behind `head`, which is waiting for a retry."""
        ready = Message.objects.of(self.db, head.address).filter(ready__in=polls.ALL_RANKS)
        rows = list(ready.order_by("ready").values_list("pk", "priority")[:MAX_PARKED_AT_ONCE])
        # The head may have become ready since it was read, and must then stay so.
        priorities = {id_: priority or 0 for id_, priority in rows if id_ != head.id}
        self.db.update(MESSAGE, list(priorities), {"ready": None})
        if len({head.priority, *priorities.values()}) > 1:
            # Workers serve a mailbox at the highest priority among its ready messages. So that no
            # priority is lost, the last message of each becomes ready again together with the head.
            # Being the last, it keeps the mailbox at that priority until all messages with the
            # priority have run.
            last_of_each = {priorities[id_]: id_ for id_ in sorted(priorities)}
            self.db.update(MESSAGE, list(last_of_each.values()), {"due_at": head.due_at})

    def unpark_with(self, cancelled: Message) -> None:
        """Make ready the messages to which `park` gave the due time of a head that is cancelled."""
        if cancelled.status == MessageStatus.PENDING and cancelled.due_at:
            parked = Message.objects.of(self.db, cancelled.address).filter(
                due_at=cancelled.due_at, status=MessageStatus.PENDING, attempts=0, conflicts=0
            )
            self.make_ready(list(parked.values_list("pk", flat=True)))

    def unpark_head(self, remaining: Sequence[MessageRow]) -> None:
        """Make the first of a mailbox's remaining messages ready, if it is parked.

        Whatever removes the first message of a mailbox must call this.
        """
        self.make_ready([head.id for head in remaining[:1] if not head.ready and not head.due_at])

    def flag_suspects(self, ids: Sequence[int]) -> None:
        """Record that these messages may have been running when a worker died.

        `crashes` is NULL for an ordinary message, so even the count 0 makes a message a suspect.
        """
        self.db.update(MESSAGE, ids, {"crashes": 0})

    def set_crash_count(self, id_: int, crashes: int) -> None:
        self.db.update(MESSAGE, [id_], {"crashes": crashes})

    def undo_crash_count(self, id_: int, crashes: int) -> None:
        """Subtract one from the crash count, if the count is still `crashes`.

        The count is increased before a suspect is rerun. This undoes that for a rerun that never
        began.
        """
        self.db.update(MESSAGE, [id_], {"crashes": crashes - 1}, where=("crashes = %s", [crashes]))

    def detach_reminder(self, id_: int) -> None:
        """Remove the reminder's name from its running occurrence, so that none follows."""
        self.db.update(MESSAGE, [id_], {"reminder": None})

    # Finishing

    def lock_if_report_is_owed(self, id_: int) -> tuple[UUID | None, bool] | None:
        """Lock a message, and return its `sender` and whether it has been erased.

        Return None if the message is gone, or no longer has a `reply_to` actor to report to.
        """
        columns, is_owed = f"sender, NOT ({_NOT_ERASED})", ("reply_id IS NOT NULL", ())
        for sender, is_erased in self.db.lock(MESSAGE, [id_], columns, is_owed):
            return sender and as_uuid(sender), bool(is_erased)
        return None

    def outcome_statements(self, attempts: Sequence[Attempt], now: datetime) -> Iterator[Statement]:
        """Build the UPDATEs that store a batch's attempts. Completed messages share one UPDATE."""
        results = {}
        for attempt in attempts:
            if attempt.status is MessageStatus.COMPLETED and not attempt.result_fields_set:
                results[attempt.message.id] = attempt.result
            else:
                columns = _attempt_columns(attempt, now) | _outcome_unless_erased(attempt)
                yield self.db.update_statement(MESSAGE, [attempt.message.id], columns)
        if results:
            columns = {"error": None, "attempts": SQL("attempts + 1")}
            columns |= _finished_columns(MessageStatus.COMPLETED, now) | _COMPLETE_ERASURE
            yield self.db.update_each_statement(MESSAGE, columns, "result", results, _NOT_ERASED)

    def end_transaction_with_call(
        self, statements: Sequence[Statement], call: Attempt, now: datetime
    ) -> bool:
        """Run the statements, and insert a call with its outcome, as a transaction's last step.

        Return False if another message took the call's idempotency key while the call ran. The
        transaction must then be rolled back.
        """
        columns = {**_new_columns(call.message, now), **_attempt_columns(call, now)}
        if call.message.idempotency_key is None:
            self.db.execute_last(*statements, self.db.insert_statement(MESSAGE, columns))
            return True
        return self.db.execute_last_with_insert(statements, MESSAGE, columns)

    def cancel(self, id_: int, now: datetime) -> None:
        """Mark a message as cancelled, so that it cannot run or be retried. Its error stays."""
        columns = _finished_columns(MessageStatus.CANCELLED, now) | _COMPLETE_ERASURE
        self.db.update(MESSAGE, [id_], columns)

    def delete(self, ids: Sequence[int]) -> int:
        """Delete messages, and store a hash of each idempotency key so that it cannot run again."""
        hash_message_keys(self.db, ids)
        return self.delete_without_key_hashes(ids)

    def delete_without_key_hashes(self, ids: Sequence[int]) -> int:
        """Delete messages, and leave no hashes of their keys."""
        return self.db.delete(MESSAGE, ids)


def _new_columns(message: MessageRow, now: datetime) -> dict[str, Any]:
    """Return the columns of a new message. A None is left out of the INSERT, to keep it short."""
    stamp = stored_time(now)
    columns: dict[str, Any] = {
        "request_id": message.request_id,
        "actor_type": message.address.actor_type,
        "actor_id": message.address.actor_id,
        "operation": message.operation,
        "arguments": message.arguments,
        "fields_set": message.fields_set,
        "idempotency_key": message.idempotency_key,
        "key_owner": message.key_owner,
        "max_attempts": message.max_attempts,
        "priority": message.priority or None,
        "reminder": message.reminder,
        "schedule": message.schedule,
        "sent_by": message.sent_by,
        "sender": message.sender,
        "concerns": message.concerns,
        "erased_arguments": message.erased_arguments,
        "origin": None if message.origin == Origin.CALLER else message.origin,
        "is_query": message.is_query or None,
        "is_call": message.is_call or None,
        "created_at": stamp,
        "queued_at": message.due_at or stamp,
        **reply_columns(message.reply_to),
    }
    if message.carried != NOTHING:
        columns.update(message.carried._asdict())
    if message.due_at is None:
        rank = polls.rank_of(message.priority)
        columns.update(status=MessageStatus.PENDING.value, position=pending.BY_ID, ready=rank)
    else:
        columns.update(status=MessageStatus.SCHEDULED.value, due_at=message.due_at)
    return columns


def _attempt_columns(attempt: Attempt, now: datetime) -> dict[str, Any]:
    """Return the columns that an attempt changes."""
    message = attempt.message
    columns: dict[str, Any] = {"attempts": attempt.count, "error": attempt.error}
    if not attempt.finished:
        waiting = {"ready": None, "due_at": attempt.retry_at, "crashes": None}
        return {**columns, **waiting, "conflicts": message.conflicts + int(attempt.conflicted)}
    columns.update(_finished_columns(attempt.status, now))
    columns.update(result=attempt.result, rejection=attempt.rejection)
    if attempt.result_fields_set:
        columns["result_fields_set"] = attempt.result_fields_set
    if attempt.status is MessageStatus.DEAD:
        # A dead occurrence can be retried, so cancelling its reminder must still find it by name.
        columns["reminder"] = message.reminder
    return columns


def _outcome_unless_erased(attempt: Attempt) -> dict[str, Any]:
    """Return the outcome's columns as expressions, which store no text in an erased message."""
    columns: dict[str, Any] = dict(_COMPLETE_ERASURE) if attempt.finished else {}
    for name in "result", "result_fields_set":
        if text := getattr(attempt, name):
            columns[name] = SQL(f"CASE WHEN {_NOT_ERASED} THEN %s END", text)
    for name, text, erased in (
        ("error", attempt.error, erased_error),
        ("rejection", attempt.rejection, erased_rejection),
    ):
        if text:
            either = f"CASE WHEN {_NOT_ERASED} THEN %s ELSE %s END"
            columns[name] = SQL(either, text, dumps(erased(loads(text))))
    return columns


def _finished_columns(status: MessageStatus, now: datetime) -> dict[str, Any]:
    """Return the columns that take a message out of its mailbox and the indexes of waiting work."""
    return {"status": status.value, "finished_at": now, **_NO_LONGER_WAITING}
