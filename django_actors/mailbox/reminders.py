"""Reminders: operations that an actor schedules for itself, with `self.remind(...)`.

A reminder has no table of its own. It is stored as its next *occurrence*: a scheduled message with
the reminder's name in the column `reminder`. When an occurrence of a repeating reminder finishes,
the same transaction inserts the next one.

Only the actor's own *turns*, or runs of its operations, set and cancel its reminders, under the
actor's lock. So an occurrence cannot run while it is being moved. An occurrence that has failed its
last attempt is *dead*, and an operator can still retry it. So it keeps the name, and cancelling or
moving the reminder reaches it.
"""

from collections.abc import Iterable
from datetime import datetime

from django_actors.carried import sending
from django_actors.codec import fields_set, loads
from django_actors.codec.sealed import for_copying
from django_actors.current_turn import Turn
from django_actors.db import Database
from django_actors.db.turn_scope import reminder_statements
from django_actors.exceptions import NonRetryableError
from django_actors.identifiers import new_uuid
from django_actors.mailbox.store import occurrences
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.occurrences import Occurrence
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.records import MessageStatus, Origin
from django_actors.registry import Operation, Unrunnable, actor_types
from django_actors.registry.operations import Arguments
from django_actors.timing import clock, schedules


def first_occurrence(
    turn: Turn,
    name: str,
    operation: Operation,
    arguments: Arguments,
    due_at: datetime,
    schedule: str | None,
) -> MessageRow:
    """Build the message that `set_reminder` stores. `schedule` is set for a repeating reminder."""
    occurrence = MessageRow(turn.request_id, turn.address, operation.name, arguments.text)
    occurrence.priority, occurrence.fields_set = operation.options.priority, arguments.fields_set
    occurrence.reminder, occurrence.schedule, occurrence.due_at = name, schedule, due_at
    return occurrence


def set_reminder(turn: Turn, occurrence: MessageRow, *, replace: bool, is_named: bool) -> None:
    """Store the occurrence, in place of any earlier one with its name if `replace` is true.

    `is_named` says whether the project chose the name, which otherwise is the operation's. With
    that default name, an earlier reminder with other arguments is probably not meant to be lost, so
    the turn fails.
    """
    name = str(occurrence.reminder)
    turn.about_to_write()
    # A reminder is set in two steps, as in `self.remind(self.ring, after=60)(argument)`. The first
    # step put the name on this list, so that a turn which forgets the second step fails.
    turn.incomplete_reminders = tuple(other for other in turn.incomplete_reminders if other != name)
    with reminder_statements(turn.db):
        earlier = occurrences.named(turn.db, turn.address, name, with_content=not is_named)
    upcoming = [row for row in earlier if _will_run(turn, row)]
    if not is_named and not all(_has_same_content(row, occurrence) for row in upcoming):
        effect = "replace" if replace else "keep only"
        raise NonRetryableError(
            f"{turn} would {effect} the reminder {name!r}, which "
            "has other arguments and has not run. Give name= to remind(): a name for each to keep "
            f"both, or name={name!r} to {effect} the earlier one."
        )
    if upcoming and not replace:
        return
    if not is_named:
        # A dead occurrence with other arguments is separate work, and must stay retryable.
        earlier = [
            row
            for row in earlier
            if row.status != MessageStatus.DEAD or _has_same_content(row, occurrence)
        ]
    # `sending` opens a telemetry span, and captures the context values, such as the tenant, that
    # the occurrence will run with.
    with sending(occurrence.work) as occurrence.carried, reminder_statements(turn.db):
        _cancel(turn, earlier)
        _schedule(turn.db, occurrence, occurrence.due_at)


def _will_run(turn: Turn, row: Occurrence) -> bool:
    """Return whether a stored occurrence will run. The running one counts only if it repeats."""
    is_running = row.request_id == turn.request_id
    return row.status != MessageStatus.DEAD and (not is_running or bool(row.schedule))


def _has_same_content(row: Occurrence, new: MessageRow) -> bool:
    """Return whether a stored occurrence has the operation and arguments of the new one."""
    operation = actor_types[new.address.actor_type].operations[new.operation]
    new_fields_set = loads(new.fields_set) if new.fields_set else None
    return (
        row.operation == new.operation
        and operation.same_arguments(loads(str(row.arguments)), new.arguments)
        and (
            not (new_fields_set and row.fields_set)
            or fields_set.agree(loads(row.fields_set), new_fields_set)
        )
    )


def _schedule(db: Database, original: MessageRow, due_at: datetime | None) -> None:
    """Insert a copy of `original` as a new occurrence, with its own request id."""
    # `for_copying` encrypts any secret in the JSON with the project's newest key.
    arguments, reply_to = for_copying(original.arguments), original.reply_to
    if reply_to and reply_to.arguments:
        reply_to = reply_to._replace(arguments=for_copying(reply_to.arguments))
    occurrence = MessageRow(
        new_uuid(), original.address, original.operation, arguments, due_at=due_at
    )
    occurrence.reminder, occurrence.schedule = original.reminder, original.schedule
    occurrence.priority, occurrence.fields_set = original.priority, original.fields_set
    occurrence.carried, occurrence.reply_to = original.carried, reply_to
    occurrence.origin, occurrence.sent_by = Origin.REMINDER.value, original.request_id
    MessageStore(db).add(occurrence)


def cancel_reminder(turn: Turn, name: str) -> bool:
    """Cancel the reminder, and return whether it had an occurrence that was not dead."""
    turn.about_to_write()
    with reminder_statements(turn.db):
        return _cancel(turn, occurrences.named(turn.db, turn.address, name, with_content=False))


def _cancel(turn: Turn, stored: Iterable[Occurrence]) -> bool:
    store, found = MessageStore(turn.db), False
    for row in stored:
        if row.status == MessageStatus.DEAD:
            # If it stayed dead, an operator could retry it, and the old reminder would run.
            store.cancel(row.id, clock.now(turn.db))
            continue
        if row.request_id == turn.request_id:
            store.detach_reminder(row.id)
        else:
            # Deleting a message normally stores a hash of its idempotency key, so that the key
            # cannot run again. An occurrence has no key.
            store.delete_without_key_hashes([row.id])
            # The batch may already have read a pending message, and must learn that it is gone.
            turn.changed_reminders |= row.status == MessageStatus.PENDING
        found = True
    return found


def require_known_schedule(stored: str) -> None:
    """Raise `Unrunnable` if this process lacks the time zone of a repeating reminder."""
    try:
        schedules.from_stored(stored).next_after(clock.now())
    except LookupError as error:
        raise Unrunnable(f"the reminder's time zone is not known: {error}") from error


def schedule_next_occurrences(db: Database, attempts: Iterable[Attempt], now: datetime) -> None:
    """Insert the next occurrence of each repeating reminder that these attempts have finished.

    A reminder that its own turn moved or cancelled no longer has its name, and is left alone.
    """
    finished = (attempt.message for attempt in attempts if attempt.finished)
    repeating = {
        message.id: message for message in finished if message.reminder and message.schedule
    }
    if not repeating:
        return
    for id_, (was_due, set_at, has_reply_to) in occurrences.timings(db, list(repeating)).items():
        ended = repeating[id_]
        # The `reply_to` actor may have been destroyed during the turn.
        ended.reply_to = ended.reply_to if has_reply_to else None
        # The next time is counted from now, so that missed occurrences do not each run. If this
        # occurrence ran early, it is counted from the due time, so that the occurrence does not
        # run twice. If a clock that was far ahead set the reminder, the series restarts now.
        timing = schedules.from_stored(str(ended.schedule))
        since = max(clock.due_cutoff(now), was_due)
        if set_at > now + clock.LARGEST_SKEW:
            timing, since = timing.begun_by(now), now
            ended.schedule = timing.stored()
        if due_at := timing.next_after(since):
            _schedule(db, ended, due_at)
