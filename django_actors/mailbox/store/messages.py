"""Every change to a message. Nothing else writes to that table.

Whoever changes a stored, unfinished message holds its actor. Waking one that is due and
erasing one are the exceptions, and take only the message's own lock. A mailbox with anything
in it always has a message that is ready or has a due time, so that workers come to it.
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
from django_actors.db.statements import SQL, Columns, Statement
from django_actors.db.tables import DROPPED_REPLY, HASH_OF_KEY, MESSAGE, reply_columns
from django_actors.identifiers import MAX_PRIORITY, Address
from django_actors.mailbox.store import pending as mail
from django_actors.mailbox.store.rows import REMEMBERED, Attempt, MessageRow
from django_actors.models.key_hash import hash_message_keys
from django_actors.models.message import Message
from django_actors.records import MessageStatus, erased_error, erased_rejection
from django_actors.timing import clock

PARK_CHUNK = 1000

_READY = {"ready": SQL("1 - COALESCE(priority, 0)"), "due_at": None}
_RANKS = range(1 - MAX_PRIORITY, 2 + MAX_PRIORITY)
_WAITING = dict.fromkeys(["queued_at", "position", "ready", "due_at", "crashes", "reminder"])

# An erasure can mark a message while its turn runs, so the UPDATE that ends the message decides.
_NOT_ERASED = "erased_arguments IS NULL"
_PERSONAL = "fields_set", "carried", "reply_arguments", "sender", "concerns"
_FINISH_ERASURE = {
    "arguments": SQL("COALESCE(erased_arguments, arguments)"),
    **{name: SQL(f"CASE WHEN {_NOT_ERASED} THEN {name} END") for name in _PERSONAL},
}


class MessageStore:
    def __init__(self, db: Database) -> None:
        self.db = db

    # Arriving

    def add(self, message: MessageRow, now: datetime | None = None) -> None:
        """Store it: at the end of its mailbox, or as scheduled if it has a due time."""
        columns = _new(message, now or clock.now(self.db))
        if buffer := Buffer.of(self.db):
            buffer.add(Message, columns)
        else:
            self.db.execute(*self.db.inserting(MESSAGE, columns))
            self._hint(message)

    def add_unless_taken(self, message: MessageRow) -> int | None:
        """The same, giving its id. None if its key or its request id has a row already."""
        id_ = self.db.insert(MESSAGE, _new(message, clock.now(self.db)), unique=True)
        if id_:
            self._hint(message)
        return id_

    def add_with_new_key(self, message: MessageRow, key: str, mention: str) -> bool:
        """Store a keyed message in one round trip, and return whether that worked.

        Nothing is stored if the key has a message or a hash, or if the actor's remembered keys
        contain `mention`.
        """
        db, address, columns = self.db, message.address, _new(message, clock.now(self.db))
        # Looked at last, since until the INSERT another sender's could be run and pruned.
        was_pruned = (
            f"request_id = %s AND (EXISTS ({HASH_OF_KEY}) OR POSITION(%s IN ({REMEMBERED})) > 0)",
            [message.request_id.hex, address.key_digest(key).hex, mention, *address],
        )
        original = db.message_with(address, key)
        if id_ := db.insert_at_once(MESSAGE, columns, unless=original, undo_where=was_pruned):
            self._hint(message)
        return id_ is not None

    def _hint(self, message: MessageRow) -> None:
        if message.due_at is None:
            self.db.notify(MESSAGE)

    def join(self, address: Address, ids: Sequence[int]) -> None:
        """Put scheduled messages at the end of their mailbox, in this order."""
        pending = {"status": MessageStatus.PENDING.value, **_READY}
        for position, id_ in enumerate(ids, start=mail.next_position(self.db, address)):
            self.db.update(MESSAGE, [id_], {**pending, "position": position})

    def revive(self, address: Address, id_: int) -> bool:
        """Put a message at the end of its mailbox with its attempts back, if it is dead.

        An erased message stays dead, since it has lost arguments that it needs to run.
        """
        afresh = {"attempts": 0, "conflicts": 0, "error": None, "finished_at": None}
        # With no schedule: the series of a reminder went on when this occurrence died.
        columns = {**afresh, "queued_at": clock.now(self.db), "schedule": None}
        if not self.db.update(
            MESSAGE, [id_], columns, where=(f"status = 'dead' AND {_NOT_ERASED}", ())
        ):
            return False
        self.join(address, [id_])
        self.db.notify(MESSAGE)
        return True

    # Waiting

    def make_ready(self, ids: Sequence[int]) -> None:
        """Failed or parked messages have waited long enough."""
        self.db.update(MESSAGE, ids, _READY)

    def reschedule(self, id_: int, due_at: datetime, schedule: str, now: datetime) -> None:
        """Correct a reminder that a wrong clock had set. The message's own lock is enough."""
        times = {"due_at": due_at, "queued_at": due_at, "created_at": now}
        self.db.update(MESSAGE, [id_], {**times, "schedule": schedule})

    def park(self, head: MessageRow) -> None:
        """Hide some of the mail behind a blocked message from polls, which it would only slow."""
        ready = Message.objects.of(self.db, head.address).filter(ready__in=_RANKS)
        rows = list(ready.order_by("ready").values_list("pk", "priority")[:PARK_CHUNK])
        # The head may have been woken since it was read.
        behind = {id_: priority or 0 for id_, priority in rows if id_ != head.id}
        self.db.update(MESSAGE, list(behind), {"ready": None})
        if len({head.priority, *behind.values()}) > 1:
            # The last of each priority comes back with the head, and still lifts the mail ahead.
            last = {behind[id_]: id_ for id_ in sorted(behind)}
            self.db.update(MESSAGE, list(last.values()), {"due_at": head.due_at})

    def unpark_urgent(self, cancelled: Message) -> None:
        """Those that were to come back with this head come back now."""
        if cancelled.status == MessageStatus.PENDING and cancelled.due_at:
            with_it = Message.objects.of(self.db, cancelled.address).filter(
                due_at=cancelled.due_at, status=MessageStatus.PENDING, attempts=0, conflicts=0
            )
            self.make_ready(list(with_it.values_list("pk", flat=True)))

    def unpark(self, front: Sequence[MessageRow]) -> None:
        """Whatever takes away the head of a mailbox calls this with what is left."""
        self.make_ready([head.id for head in front[:1] if not head.ready and not head.due_at])

    def suspect(self, ids: Sequence[int]) -> None:
        """They may have been running when a worker died."""
        self.db.update(MESSAGE, ids, {"crashes": 0})

    def charge(self, id_: int, crashes: int) -> None:
        """Count a crash before a suspect runs. It is safe to write twice."""
        self.db.update(MESSAGE, [id_], {"crashes": crashes})

    def acquit(self, id_: int, crashes: int) -> None:
        """Take that charge back, if it still stands."""
        self.db.update(MESSAGE, [id_], {"crashes": crashes - 1}, where=("crashes = %s", [crashes]))

    def reencrypt(self, id_: int, columns: dict[str, str]) -> None:
        """The same values, with their secrets under another key. Its own lock is enough."""
        self.db.update(MESSAGE, [id_], columns)

    def detach_reminder(self, id_: int) -> None:
        """The running occurrence is its reminder's last."""
        self.db.update(MESSAGE, [id_], {"reminder": None})

    def forget_reports(self, ids: Sequence[int]) -> None:
        self.db.update(MESSAGE, ids, DROPPED_REPLY)

    # Ending

    def record(
        self, attempts: Sequence[Attempt], first: Sequence[Statement], now: datetime
    ) -> bool:
        """Write what these attempts came to, after `first`, as a transaction's last step.

        False if the key of a call that had no row was taken while it ran.
        """
        db = self.db
        if not attempts or attempts[0].message.id:
            db.end_with(*first, *self._updates(attempts, now))
            return True
        [call] = attempts
        columns = {**_new(call.message, now), **_after(call, now)}
        if call.message.idempotency_key is None:
            db.end_with(*first, db.inserting(MESSAGE, columns))
            return True
        return db.end_with_insert(first, MESSAGE, columns)

    def _updates(self, attempts: Sequence[Attempt], now: datetime) -> Iterator[Statement]:
        """Those that completed, which is most, share one statement."""
        completed = {}
        for attempt in attempts:
            if attempt.status is MessageStatus.COMPLETED and not attempt.result_fields_set:
                completed[attempt.message.id] = attempt.result
            else:
                columns = _after(attempt, now) | _unless_erased(attempt)
                yield self.db.updating(MESSAGE, [attempt.message.id], columns)
        if completed:
            columns = {"error": None, "attempts": SQL("attempts + 1")}
            columns |= _ended(MessageStatus.COMPLETED, now) | _FINISH_ERASURE
            yield self.db.updating_each(MESSAGE, columns, "result", completed, _NOT_ERASED)

    def cancel(self, id_: int, now: datetime) -> None:
        """It keeps its last error. One that was dead can no longer be retried."""
        self.db.update(MESSAGE, [id_], _ended(MessageStatus.CANCELLED, now) | _FINISH_ERASURE)

    # Being forgotten

    def name_sender(self, ids: Sequence[int], sender: UUID) -> None:
        self.db.update(MESSAGE, ids, {"sender": sender})

    def erase(self, id_: int, left: Columns, *, finished: bool) -> None:
        """Write what an erasure leaves of a message's arguments and outcome.

        An unfinished message keeps what it needs to run. The UPDATE that ends it removes the rest.
        """
        unneeded = ["result_fields_set", *(_PERSONAL if finished else ())]
        self.db.update(MESSAGE, [id_], {**left, **dict.fromkeys(unneeded)})

    def remove_address(self, id_: int, columns: Columns) -> None:
        """Write a report on a mail without an address that the mail was copied to."""
        self.db.update(MESSAGE, [id_], columns)

    def delete(self, ids: Sequence[int]) -> int:
        """Delete messages, and leave a hash of each one's key so that it cannot run again."""
        hash_message_keys(self.db, ids)
        return self.delete_without_trace(ids)

    def delete_without_trace(self, ids: Sequence[int]) -> int:
        """Delete messages, and leave no hashes of their keys."""
        return self.db.delete(MESSAGE, ids)


def _new(message: MessageRow, now: datetime) -> dict[str, Any]:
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
        # None is left out of the INSERT, for the column's default.
        "origin": None if message.origin == "caller" else message.origin,
        "is_query": message.is_query or None,
        "is_call": message.is_call or None,
        "created_at": stamp,
        "queued_at": message.due_at or stamp,
        **reply_columns(message.reply_to),
    }
    if message.carried != NOTHING:
        columns.update(message.carried._asdict())
    if message.due_at is None:
        rank = 1 - message.priority
        columns.update(status=MessageStatus.PENDING.value, position=mail.BY_ID, ready=rank)
    else:
        columns.update(status=MessageStatus.SCHEDULED.value, due_at=message.due_at)
    return columns


def _after(attempt: Attempt, now: datetime) -> dict[str, Any]:
    message = attempt.message
    columns: dict[str, Any] = {"attempts": attempt.count, "error": attempt.error}
    if not attempt.finished:
        waiting = {"ready": None, "due_at": attempt.retry_at, "crashes": None}
        return {**columns, **waiting, "conflicts": message.conflicts + attempt.conflicted}
    columns.update(_ended(attempt.status, now), result=attempt.result, rejection=attempt.rejection)
    if attempt.result_fields_set:
        columns["result_fields_set"] = attempt.result_fields_set
    if attempt.status is MessageStatus.DEAD:
        # A dead occurrence can be retried, so cancelling its reminder must still find it.
        columns["reminder"] = message.reminder
    return columns


def _unless_erased(attempt: Attempt) -> dict[str, Any]:
    """Return the outcome's columns as expressions, which store no text in an erased message."""
    columns: dict[str, Any] = dict(_FINISH_ERASURE) if attempt.finished else {}
    for name in "result", "result_fields_set":
        if text := getattr(attempt, name):
            columns[name] = SQL(f"CASE WHEN {_NOT_ERASED} THEN %s END", text)
    for name, text, erased in (
        ("error", attempt.error, erased_error),
        ("rejection", attempt.rejection, erased_rejection),
    ):
        if text:
            choice = f"CASE WHEN {_NOT_ERASED} THEN %s ELSE %s END"
            columns[name] = SQL(choice, text, dumps(erased(loads(text))))
    return columns


def _ended(status: MessageStatus, now: datetime) -> dict[str, Any]:
    """Takes a message out of its mailbox, and off every list of waiting work."""
    return {"status": status.value, "finished_at": now, **_WAITING}
