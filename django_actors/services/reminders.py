"""A reminder is its next occurrence: a scheduled message that carries the reminder's name.

Only the actor's own turns change them, under its lock, so none can be run while it is moved.
A dead occurrence keeps the name, so that a cancel or a move reaches it too.
"""

from __future__ import annotations

from datetime import datetime

from django_actors.db import Database, database
from django_actors.db.rows import MESSAGE, MessageRow, finished_columns
from django_actors.identifiers import new_uuid
from django_actors.models import Message
from django_actors.records import MessageStatus, Origin
from django_actors.registry import Unrunnable
from django_actors.timing import clock, schedules
from django_actors.turn import Turn


def set_reminder(
    turn: Turn, name: str, operation: str, arguments: str, due_at: datetime, schedule: str | None
) -> None:
    turn.unset_reminders = tuple(other for other in turn.unset_reminders if other != name)
    cancel_reminder(turn, name)
    occurrence = MessageRow(
        new_uuid(),
        turn.address,
        operation,
        arguments,
        due_at=due_at,
        reminder=name,
        schedule=schedule,
        origin=Origin.REMINDER.value,
        sent_by=turn.request_id,
    )
    database().insert(MESSAGE, occurrence.columns(clock.now()))


def cancel_reminder(turn: Turn, name: str) -> bool:
    turn.about_to_write()
    db = database()
    named = Message.objects.of(turn.address).filter(reminder=name)
    found = False
    for id_, request_id, position, status in named.values_list(
        "pk", "request_id", "position", "status"
    ):
        if status == MessageStatus.DEAD:
            # Left dead, it could be retried, and so run as it was.
            db.update(MESSAGE, [id_], finished_columns(MessageStatus.CANCELLED, clock.now()))
            continue
        if request_id == turn.request_id:
            db.update(MESSAGE, [id_], {"reminder": None})
        else:
            db.delete(MESSAGE, [id_])
            turn.changed_reminders |= position is not None
        found = True
    return found


def require_known_schedule(stored: str) -> None:
    try:
        schedules.from_stored(stored).next_after(clock.now())
    except LookupError as error:
        raise Unrunnable(f"the reminder's time zone is not known: {error}") from error


def repeat(db: Database, ended: MessageRow, now: datetime) -> None:
    """Schedule what follows an occurrence, unless its own turn moved or cancelled the reminder."""
    unchanged = Message.objects.filter(request_id=ended.request_id, reminder=ended.reminder)
    if ended.schedule is None or not unchanged.exists():
        return
    # Counted from now, so that the occurrences that were missed collapse into the one that ran.
    if due_at := schedules.from_stored(ended.schedule).next_after(now):
        following = MessageRow(
            new_uuid(),
            ended.address,
            ended.operation,
            ended.arguments,
            due_at=due_at,
            reminder=ended.reminder,
            schedule=ended.schedule,
            origin=Origin.REMINDER.value,
            sent_by=ended.request_id,
        )
        db.insert(MESSAGE, following.columns(now))
