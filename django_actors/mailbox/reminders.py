"""A reminder is its next occurrence: a scheduled message that carries the reminder's name.

Only the actor's own turns change them, under its lock, so none can be run while it is moved.
A dead occurrence keeps the name, so that a cancel or a move reaches it too.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django_actors.codec import fields_set, loads
from django_actors.codec.sealed import copied
from django_actors.current_turn import Turn
from django_actors.db import Database
from django_actors.exceptions import NonRetryableError
from django_actors.identifiers import new_uuid
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.models import Message
from django_actors.records import MessageStatus, Origin
from django_actors.registry import Operation, Unrunnable, actor_types
from django_actors.registry.operations import Arguments
from django_actors.sending import sending
from django_actors.timing import clock, schedules

_CONTENT = "operation", "arguments", "fields_set"


def first_occurrence(
    turn: Turn,
    name: str,
    operation: Operation,
    arguments: Arguments,
    due_at: datetime,
    schedule: str | None,
) -> MessageRow:
    occurrence = MessageRow(turn.request_id, turn.address, operation.name, arguments.text)
    occurrence.priority, occurrence.fields_set = operation.options.priority, arguments.fields_set
    occurrence.reminder, occurrence.schedule, occurrence.due_at = name, schedule, due_at
    return occurrence


def set_reminder(turn: Turn, occurrence: MessageRow, *, replace: bool, is_named: bool) -> None:
    """Schedule the occurrence. Only a name that was given may replace another's arguments."""
    name = str(occurrence.reminder)
    turn.about_to_write()
    turn.unset_reminders = tuple(other for other in turn.unset_reminders if other != name)
    earlier = _occurrences(turn, name, *(() if is_named else _CONTENT))
    to_come = [row for row in earlier if _is_to_come(turn, row)]
    if not is_named and not all(_has_same_content(row, occurrence) for row in to_come):
        effect = "replace" if replace else "keep only"
        raise NonRetryableError(
            f"{turn} would {effect} the reminder {name!r}, which "
            "has other arguments and has not run. Give name= to remind(): a name for each to keep "
            f"both, or name={name!r} to {effect} the earlier one."
        )
    if to_come and not replace:
        return
    if not is_named:
        # A dead occurrence with other arguments is other work, which can still be retried.
        earlier = [
            row
            for row in earlier
            if row.status != MessageStatus.DEAD or _has_same_content(row, occurrence)
        ]
    with sending(occurrence.work) as occurrence.carried:
        _cancel(turn, earlier)
        _schedule(turn.db, occurrence, occurrence.due_at)


def _occurrences(turn: Turn, name: str, *more_columns: str) -> list[Any]:
    named = Message.objects.of(turn.db, turn.address).filter(reminder=name)
    columns = "id", "request_id", "status", "schedule", *more_columns
    return list(named.values_list(*columns, named=True))


def _is_to_come(turn: Turn, row: Any) -> bool:
    """Whether a stored occurrence will run. The running one will again, only if it repeats."""
    is_running = row.request_id == turn.request_id
    return row.status != MessageStatus.DEAD and (not is_running or bool(row.schedule))


def _has_same_content(row: Any, new: MessageRow) -> bool:
    operation = actor_types[new.address.actor_type].operations[new.operation]
    tree = loads(new.fields_set) if new.fields_set else None
    return (
        row.operation == new.operation
        and operation.same_arguments(row.arguments, new.arguments)
        and (not (tree and row.fields_set) or fields_set.agree(row.fields_set, tree))
    )


def _schedule(db: Database, like: MessageRow, due_at: datetime | None) -> None:
    """An occurrence like this one, and sent by it."""
    arguments, reply_to = copied(like.arguments), like.reply_to
    if reply_to and reply_to.arguments:
        reply_to = reply_to._replace(arguments=copied(reply_to.arguments))
    occurrence = MessageRow(new_uuid(), like.address, like.operation, arguments, due_at=due_at)
    occurrence.reminder, occurrence.schedule = like.reminder, like.schedule
    occurrence.priority, occurrence.fields_set = like.priority, like.fields_set
    occurrence.carried, occurrence.reply_to = like.carried, reply_to
    occurrence.origin, occurrence.sent_by = Origin.REMINDER.value, like.request_id
    MessageStore(db).add(occurrence)


def cancel_reminder(turn: Turn, name: str) -> bool:
    turn.about_to_write()
    return _cancel(turn, _occurrences(turn, name))


def _cancel(turn: Turn, occurrences: Iterable[Any]) -> bool:
    mailboxes, found = MessageStore(turn.db), False
    for row in occurrences:
        if row.status == MessageStatus.DEAD:
            # Left dead, it could be retried, and so run as it was.
            mailboxes.cancel(row.id, clock.now(turn.db))
            continue
        if row.request_id == turn.request_id:
            mailboxes.detach_reminder(row.id)
        else:
            mailboxes.delete_without_trace([row.id])
            turn.changed_reminders |= row.status == MessageStatus.PENDING
        found = True
    return found


def require_known_schedule(stored: str) -> None:
    try:
        schedules.from_stored(stored).next_after(clock.now())
    except LookupError as error:
        raise Unrunnable(f"the reminder's time zone is not known: {error}") from error


def repeat(db: Database, attempts: Iterable[Attempt], now: datetime) -> None:
    """Schedule what follows an occurrence, unless its own turn moved or cancelled the reminder."""
    for ended in (attempt.message for attempt in attempts if attempt.finished):
        if ended.reminder is None or ended.schedule is None:
            continue
        still_set = Message.objects.on(db).filter(pk=ended.id, reminder=ended.reminder)
        for was_due, set_at, listener in still_set.values_list(
            "queued_at", "created_at", "reply_id"
        ):
            # Destroying an actor clears the reports that it is owed.
            ended.reply_to = ended.reply_to if listener else None
            # Counted from now, so that missed occurrences collapse into the one that ran. One that
            # ran early is not repeated, unless a clock that was ahead had set its due time too.
            timing = schedules.from_stored(ended.schedule)
            since = max(clock.for_waking(now), clock.utc(was_due))
            if clock.utc(set_at) > now + clock.LARGEST_SKEW:
                timing, since = timing.begun_by(now), now
                ended.schedule = timing.stored()
            if due_at := timing.next_after(since):
                _schedule(db, ended, due_at)
