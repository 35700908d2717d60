"""How an attempt ended, and what follows when that ends its message."""

import logging
import threading
from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum
from functools import partial
from typing import Any

from django_actors.codec import dumps, encode_plain, loads
from django_actors.codec.redaction import OpenedSecrets
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.execution_context import AfterCommit, ExecutionContext, tell_receivers
from django_actors.exceptions import InvalidPayload, NonRetryableError, Rejected, UndecodableValue
from django_actors.interrupts import is_from_signal
from django_actors.logs import logger
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.models import Message
from django_actors.records import MessageStatus, Outcome, stored_error
from django_actors.registry import actor_types, typed_result
from django_actors.reports import Subject, emptied, enqueue_report
from django_actors.signals import message_finished
from django_actors.telemetry import telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import backoff

#: Deadlocks and the like that one message may meet before each further one costs an attempt.
FREE_CONFLICTS = 10

_LOG_LEVELS = {MessageStatus.DEAD: logging.ERROR, MessageStatus.PENDING: logging.WARNING}


class Unstorable(Exception):
    """What a turn made cannot be stored, and another attempt would make the same."""


def stopping_cause(
    error: BaseException, own: bool, handled: BaseException | None
) -> BaseException | None:
    """An exit in the caller's own turn, or a signal. Another's message may not end this process.

    A signal in the middle of a statement also fails the rollback, whose error then hides it.
    `handled` is what the caller was handling before the turn began.
    """
    if own and not isinstance(error, Exception):
        return error
    link = error if threading.current_thread() is threading.main_thread() else None
    while link is not None and link is not handled:
        is_own_failure = own and isinstance(link, Exception)
        if isinstance(link, KeyboardInterrupt) or (not is_own_failure and is_from_signal(link)):
            return link
        link = link.__context__
    return None


def raised(
    db: Database, message: MessageRow, error: BaseException, secrets: OpenedSecrets
) -> Attempt:
    """Return the attempt of a turn that raised. The attempt quotes none of the turn's secrets."""
    if isinstance(error, Rejected):
        return _rejected(db, message, error, secrets)
    final = isinstance(error, NonRetryableError | Unstorable)
    cause = error.args[0] if isinstance(error, Unstorable) else error
    return failed(db, message, secrets.masked_error(cause), final=final)


def _rejected(
    db: Database, message: MessageRow, error: Rejected, secrets: OpenedSecrets
) -> Attempt:
    def encode(code: str, text: str, details: Any) -> str:
        return encode_plain(
            {"code": code, "message": text, "details": details},
            place=f"{message.address.actor_type}.{message.operation}: rejection",
            limit=settings.MAX_PAYLOAD_BYTES,
        )

    try:
        code = error.code.value if isinstance(error.code, Enum) else error.code
        rejection = encode(str(code), str(error.message), error.details)
        if secrets:
            # Masked after encoding, which turns each subclass of dict, list or str into plain JSON.
            rejection = encode(*secrets.masked_rejection(**loads(rejection)))
    except Exception as unstorable:
        return failed(db, message, secrets.masked_error(unstorable), final=True)
    status, cause = MessageStatus.REJECTED, secrets.masked_error(error)
    return Attempt(message, status, message.attempts + 1, rejection=rejection, exception=cause)


def failed(
    db: Database, message: MessageRow, error: BaseException, *, final: bool = False
) -> Attempt:
    count = message.attempts + 1
    attempt = Attempt(message, MessageStatus.DEAD, count, exception=error)
    attempt.error = dumps(stored_error(error))
    if final:
        return attempt
    kind = actor_types[message.address.actor_type]
    options = kind.operations[message.operation].options
    if count < (message.max_attempts or options.max_attempts or kind.cls.max_attempts):
        first = options.backoff or settings.RETRY_BACKOFF
        wait = backoff(count, first, max(options.backoff or 0, settings.MAX_RETRY_BACKOFF))
        attempt.status, attempt.retry_at = MessageStatus.PENDING, _in(db, wait)
    return attempt


def conflicted(db: Database, message: MessageRow, error: BaseException) -> Attempt:
    if message.conflicts >= FREE_CONFLICTS:
        return failed(db, message, error)
    attempt = Attempt(message, MessageStatus.PENDING, message.attempts, exception=error)
    attempt.error = dumps(stored_error(error))
    attempt.retry_at = _in(db, backoff(message.conflicts + 1, 0.01, 1))
    attempt.conflicted = True
    return attempt


def _in(db: Database, seconds: float) -> datetime:
    return clock.now(db) + timedelta(seconds=seconds)


def _stored(attempt: Attempt) -> dict[str, Any]:
    error = attempt.error and loads(attempt.error)
    return {
        "status": attempt.status.value,
        "result": attempt.result and loads(attempt.result),
        "error": error and {"name": error["name"], "message": error["message"]},
        "rejection": attempt.rejection and loads(attempt.rejection),
        "attempts": attempt.count,
    }


def outcome(attempt: Attempt) -> Outcome[Any]:
    stored, message = _stored(attempt), attempt.message
    tree = attempt.result_fields_set and loads(attempt.result_fields_set)
    result = typed_result(message.address.actor_type, message.operation, stored.pop("result"), tree)
    return Outcome.from_stored(result=result, **stored)


def report(db: Database, attempt: Attempt) -> None:
    """Enqueue the report that this attempt owes, if it owes one."""
    message = attempt.message
    if message.reply_to is None or not attempt.finished:
        return
    sender, is_erased = message.sender, False
    if message.id:
        # Read again, under the row lock: destroying an actor clears the reports that it is owed,
        # and purging the sender erases the message.
        row = Message.objects.on(db).filter(pk=message.id).select_for_update()
        found = list(row.values_list("reply_id", "sender", "erased_arguments"))
        if not found or found[0][0] is None:
            return
        sender, is_erased = found[0][1], found[0][2] is not None
    content = {
        "request_id": str(message.request_id),
        "actor_type": message.address.actor_type,
        "operation": message.operation,
        "outcome": _stored(attempt),
    }
    if attempt.result_fields_set:
        content["result_fields_set"] = loads(attempt.result_fields_set)
    about = Subject(
        message.request_id,
        message.address.digest,
        message.carried,
        message.priority,
        sender,
        is_erased,
    )
    enqueue_report(
        db, message.reply_to, about, emptied(content) if is_erased else content, clock.now(db)
    )


def announce(db: Database, attempts: Sequence[Attempt]) -> None:
    """Log and signal these attempts, once they are committed."""
    if not (message_finished.receivers or logger.isEnabledFor(logging.DEBUG) or telemetry().is_on):
        attempts = [attempt for attempt in attempts if attempt.status in _LOG_LEVELS]
    for attempt in attempts:
        # A caller that only helped with another's message keeps its surroundings to itself.
        own = not attempt.message.id
        around = attempt.around or (ExecutionContext.present() if own else ExecutionContext.clean())
        db.connection.on_commit(AfterCommit(around.on(db.alias), _signal, attempt))


def record(attempt: Attempt) -> None:
    """Log and count it."""
    message = attempt.message
    telemetry().committed(message.work, attempt.status)
    level = _LOG_LEVELS.get(attempt.status, logging.DEBUG)
    error = attempt.exception if level > logging.DEBUG else None
    logger.log(
        level,
        "%s.%s (%s) %s on attempt %d%s.",
        message.address,
        message.operation,
        message.request_id,
        f"ended {attempt.status}" if attempt.finished else "failed, and will run again,",
        attempt.count + attempt.conflicted,
        f", with {type(error).__name__}" if error is not None else "",
        # The codec's errors quote the value at fault. The row has their text.
        exc_info=None if isinstance(error, InvalidPayload | UndecodableValue) else error,
        extra={
            "request_id": str(message.request_id),
            **message.address._asdict(),
            "operation": message.operation,
            "attempt": attempt.count + attempt.conflicted,
        },
    )


def _signal(attempt: Attempt) -> None:
    record(attempt)
    if attempt.finished and message_finished.receivers:
        message = attempt.message
        kind = actor_types.get(message.address.actor_type)
        send = partial(
            message_finished.send_robust,
            kind and kind.cls,
            request_id=message.request_id,
            **message.address._asdict(),
            operation=message.operation,
            outcome=outcome(attempt),
        )
        tell_receivers(message.carried.values, send)
