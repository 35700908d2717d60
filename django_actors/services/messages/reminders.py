"""A reminder is its next occurrence: a scheduled message that carries the reminder's name.

Only the actor's own turns change them, under its lock, so none can be run while it is moved.
A dead occurrence keeps the name, so that a cancel or a move reaches it too.
"""

from collections.abc import Iterable
from datetime import datetime

from django_actors.codec.sealed import copied
from django_actors.db import Database
from django_actors.db.rows import Attempt, MessageRow
from django_actors.identifiers import new_uuid
from django_actors.models import Message
from django_actors.models.mailboxes import Mailboxes
from django_actors.records import MessageStatus, Origin
from django_actors.registry import Operation, Unrunnable
from django_actors.registry.operations import Arguments
from django_actors.services.sending import sending
from django_actors.timing import clock, schedules
from django_actors.turn import Turn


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


def set_reminder(turn: Turn, occurrence: MessageRow, *, replace: bool) -> None:
    name = str(occurrence.reminder)
    turn.about_to_write()
    turn.unset_reminders = tuple(other for other in turn.unset_reminders if other != name)
    if replace or not _is_set(turn, name):
        with sending(occurrence.work) as occurrence.carried:
            cancel_reminder(turn, name)
            _schedule(turn.db, occurrence, occurrence.due_at)


def _is_set(turn: Turn, name: str) -> bool:
    """Whether it has an occurrence to come. The one that is running has, only if it repeats."""
    named = Message.objects.of(turn.db, turn.address).filter(reminder=name)
    return any(
        status != MessageStatus.DEAD and (request_id != turn.request_id or schedule)
        for request_id, status, schedule in named.values_list("request_id", "status", "schedule")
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
    Mailboxes(db).add(occurrence)


def cancel_reminder(turn: Turn, name: str) -> bool:
    turn.about_to_write()
    mailboxes, found = Mailboxes(turn.db), False
    named = Message.objects.of(turn.db, turn.address).filter(reminder=name)
    for id_, request_id, status in named.values_list("pk", "request_id", "status"):
        if status == MessageStatus.DEAD:
            # Left dead, it could be retried, and so run as it was.
            mailboxes.cancel(id_, clock.now())
            continue
        if request_id == turn.request_id:
            mailboxes.detach_reminder(id_)
        else:
            mailboxes.delete([id_])
            turn.changed_reminders |= status == MessageStatus.PENDING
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
        for was_due, listener in still_set.values_list("queued_at", "reply_id"):
            # Destroying an actor clears the reports that it is owed.
            ended.reply_to = ended.reply_to if listener else None
            # Counted from now, so that missed occurrences collapse into the one that ran. But this
            # host's clock may be behind that of the host which woke it.
            since = max(now, clock.utc(was_due))
            if due_at := schedules.from_stored(ended.schedule).next_after(since):
                _schedule(db, ended, due_at)
