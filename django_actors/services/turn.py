"""One turn: run an operation on an actor's state, and say how that ended. Nothing is saved here."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from enum import Enum
from typing import Any

from django.db import InterfaceError

from django_actors import turn as running
from django_actors.codec import encode_plain, same
from django_actors.conf import settings
from django_actors.db import Database, statements
from django_actors.db.isolation import TurnScope, fresh_context, watching_writes
from django_actors.db.rows import MessageRow
from django_actors.exceptions import (
    InvalidPayload,
    NonRetryableError,
    PayloadTooLarge,
    QueryMutatedState,
    Rejected,
)
from django_actors.models.reports import decode_report
from django_actors.records import CurrentMessage, MessageStatus
from django_actors.registry import Operation, Unrunnable
from django_actors.services.endings import Ending, failed
from django_actors.services.reminders import require_known_schedule
from django_actors.services.state import State


class Interrupted(Exception):
    """A turn met a deadlock, a lock time-out or a lost connection. The transaction is lost."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass(slots=True)
class Runnable:
    """A message that this process has the code for."""

    message: MessageRow
    operation: Operation
    state: State
    arguments: dict[str, Any] | Exception
    ended_before: int = 0
    unstorable: bool = False


def prepare(db: Database, message: MessageRow, state: State) -> Runnable:
    """Raises `Unrunnable` where the message is to be left for another process."""
    operation = state.kind.operations.get(message.operation)
    if operation is None:
        raise Unrunnable(f"{state.kind.name} has no operation {message.operation!r}")
    state.require_known_version()
    if message.schedule:
        require_known_schedule(message.schedule)
    text = statements.arguments_of(db, message)
    try:
        if operation.report_type:
            return Runnable(message, operation, state, decode_report(operation, text))
        return Runnable(message, operation, state, operation.decode_arguments(text))
    except Unrunnable:
        raise
    except Exception as error:
        return Runnable(message, operation, state, error)


def run_turn(db: Database, runnable: Runnable, *, own: bool) -> Ending:
    """Only the caller's `own` message sees the caller's context variables."""
    if own:
        return _run(db, runnable, own)
    return fresh_context(db).run(_run, db, runnable, own)


def _run(db: Database, runnable: Runnable, own: bool) -> Ending:
    message, operation = runnable.message, runnable.operation
    turn = running.Turn(message.address, message.request_id, operation.name, operation.is_query)
    turn.ended_before = runnable.ended_before
    token = running.current.set(turn)
    try:
        with TurnScope(db):
            result = _perform(db, runnable, turn)
    except BaseException as error:
        if _stops_the_process(error, own):
            raise
        if db.connection.closed_in_transaction and db.connection.in_atomic_block:
            raise Interrupted(
                InterfaceError("The connection was closed during the turn.")
            ) from error
        if db.is_transient(error):
            raise Interrupted(error) from error
        if isinstance(error, Rejected):
            return _rejected(runnable, error)
        final = runnable.unstorable or isinstance(error, NonRetryableError)
        return failed(message, error, final=final)
    finally:
        turn.over = True
        running.current.reset(token)
    ending = Ending(message, MessageStatus.COMPLETED, message.attempts + 1, result)
    ending.changed_reminders = turn.changed_reminders
    return ending


def _perform(db: Database, runnable: Runnable, turn: running.Turn) -> str | None:
    message, operation, state = runnable.message, runnable.operation, runnable.state
    if isinstance(runnable.arguments, Exception):
        raise runnable.arguments
    current = CurrentMessage(message.request_id, message.idempotency_key, message.attempts + 1)
    actor = state.kind.build(state.load(), actor_id=turn.address.actor_id, current_message=current)
    if operation.is_query:
        with watching_writes(turn.about_to_write):
            result = operation.function(actor, **runnable.arguments)
        _require_unchanged(state, vars(actor), turn)
    else:
        result = operation.function(actor, **runnable.arguments)
    db.require_unbroken()
    if turn.unset_reminders:
        raise NonRetryableError(
            f"{turn} never set the reminder {turn.unset_reminders[0]!r}. Call what remind() "
            "gives with the operation's arguments, as in self.remind(self.report, after=60)()."
        )
    try:
        text = operation.result.encode(result, limit=settings.MAX_PAYLOAD_BYTES)
        if not operation.is_query:
            state.store(vars(actor))
    except (InvalidPayload, PayloadTooLarge):
        runnable.unstorable = True
        raise
    return None if result is None else text


def _require_unchanged(state: State, after: dict[str, Any], turn: running.Turn) -> None:
    if turn.tried_to_write:
        turn.about_to_write()
    for name, before in state.load().items():
        if before != after[name] and not same(before, after[name]):
            raise QueryMutatedState(
                f"{turn} is a query, but changed the state field {name}. Make it an @operation."
            )


def _rejected(runnable: Runnable, error: Rejected) -> Ending:
    message = runnable.message
    try:
        code = error.code.value if isinstance(error.code, Enum) else error.code
        rejection = encode_plain(
            {"code": str(code), "message": str(error.message), "details": error.details},
            place=f"{runnable.operation.label}: rejection",
            limit=settings.MAX_PAYLOAD_BYTES,
        )
    except Exception as unstorable:
        return failed(message, unstorable, final=True)
    status = MessageStatus.REJECTED
    return Ending(message, status, message.attempts + 1, rejection=rejection, exception=error)


def _stops_the_process(error: BaseException, own: bool) -> bool:
    """Ctrl-C, or an exit in the caller's own turn. Another's message may not end this process."""
    if isinstance(error, KeyboardInterrupt):
        return own or threading.current_thread() is threading.main_thread()
    return own and not isinstance(error, Exception)
