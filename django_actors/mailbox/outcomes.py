"""Records how a *turn*, or run of an operation, has ended as an `Attempt`, and does what follows.

An attempt that failed is either retried after a backoff, or ends its message as dead. A finished
message may owe a *report*, which is a new message that tells its `reply_to` operation the outcome.
After the commit, each attempt is logged and the signal `message_finished` is sent.

A *call* is a message that its sender runs at once, and that is inserted only together with its
outcome. Until then its `id` is 0. A message's `carried` values are context of its sender, such as
the tenant. They travel on to its report, and are restored for the receivers of its signal.
"""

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
from django_actors.db.execution_context import (
    AfterCommit,
    ExecutionContext,
    send_with_carried_values,
)
from django_actors.exceptions import InvalidPayload, NonRetryableError, Rejected, UndecodableValue
from django_actors.interrupts import is_from_signal
from django_actors.logs import logger
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.records import MessageStatus, Outcome, stored_error
from django_actors.registry import actor_types, typed_result
from django_actors.reports import ReportSubject, emptied_report, enqueue_report
from django_actors.signals import message_finished
from django_actors.telemetry import telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import backoff

#: A *conflict* is a deadlock, a lock time-out or a lost connection during a turn. This many are not
#: counted as attempts of the message. Each further one is.
FREE_CONFLICTS = 10

_LOG_LEVELS = {MessageStatus.DEAD: logging.ERROR, MessageStatus.PENDING: logging.WARNING}


class UnstorableOutcome(Exception):
    """A turn's result or state cannot be stored. No retry would help, so the message dies."""


def error_that_stops_caller(
    error: BaseException, is_callers_own: bool, already_handling: BaseException | None
) -> BaseException | None:
    """Return the exception to raise to the caller, or None if `error` only fails the message.

    A `SystemExit` or the like stops the caller only if it came from the caller's own message:
    another sender's message must not end this process. An exception from a signal handler, such as
    `KeyboardInterrupt`, stops the caller whichever message was running. There is one exception to
    that: if a handler raises an ordinary `Exception` during the caller's own message, the message
    fails, and the caller hears of it that way.

    A signal that arrives during a statement also makes the rollback fail, whose error then replaces
    it. So the chain of `__context__` is searched, as far as `already_handling`: the exception that
    the caller was handling before the turn began.
    """
    if is_callers_own and not isinstance(error, Exception):
        return error
    cause = error if threading.current_thread() is threading.main_thread() else None
    while cause is not None and cause is not already_handling:
        is_own_failure = is_callers_own and isinstance(cause, Exception)
        if isinstance(cause, KeyboardInterrupt) or (not is_own_failure and is_from_signal(cause)):
            return cause
        cause = cause.__context__
    return None


def attempt_that_raised(
    db: Database, message: MessageRow, error: BaseException, secrets: OpenedSecrets
) -> Attempt:
    """Return the attempt of a turn that raised. The attempt quotes none of the turn's secrets."""
    if isinstance(error, Rejected):
        return _rejected(db, message, error, secrets)
    final = isinstance(error, NonRetryableError | UnstorableOutcome)
    cause = error.args[0] if isinstance(error, UnstorableOutcome) else error
    return failed(db, message, secrets.masked_error(cause), final=final)


def _rejected(
    db: Database, message: MessageRow, error: Rejected, secrets: OpenedSecrets
) -> Attempt:
    """Return the attempt of a turn that raised `Rejected`."""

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
    """Return a failed attempt. A retry follows, unless this is `final` or the last attempt."""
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
        attempt.status, attempt.retry_at = MessageStatus.PENDING, _from_now(db, wait)
    return attempt


def conflicted(db: Database, message: MessageRow, error: BaseException) -> Attempt:
    """Return the attempt of a turn that met a conflict. The message is retried within a second."""
    if message.conflicts >= FREE_CONFLICTS:
        return failed(db, message, error)
    attempt = Attempt(message, MessageStatus.PENDING, message.attempts, exception=error)
    attempt.error = dumps(stored_error(error))
    attempt.retry_at = _from_now(db, backoff(message.conflicts + 1, 0.01, 1))
    attempt.conflicted = True
    return attempt


def _from_now(db: Database, seconds: float) -> datetime:
    return clock.now(db) + timedelta(seconds=seconds)


def _outcome_as_json(attempt: Attempt) -> dict[str, Any]:
    error = attempt.error and loads(attempt.error)
    return {
        "status": attempt.status.value,
        "result": attempt.result and loads(attempt.result),
        "error": error and {"name": error["name"], "message": error["message"]},
        "rejection": attempt.rejection and loads(attempt.rejection),
        "attempts": attempt.count,
    }


def outcome(attempt: Attempt) -> Outcome[Any]:
    """Return the attempt's public `Outcome`, with the result converted to its declared type."""
    stored, message = _outcome_as_json(attempt), attempt.message
    # This says which fields of the result's pydantic models were set explicitly.
    result_fields_set = attempt.result_fields_set and loads(attempt.result_fields_set)
    result = typed_result(
        message.address.actor_type, message.operation, stored.pop("result"), result_fields_set
    )
    return Outcome.from_stored(result=result, **stored)


def enqueue_owed_report(db: Database, attempt: Attempt) -> None:
    """Enqueue the report to the message's `reply_to`, if it has one and has finished."""
    message = attempt.message
    if message.reply_to is None or not attempt.finished:
        return
    sender, is_erased = message.sender, False
    if message.id:
        # The row is read again, under its lock. Since the message was read for its turn, the
        # `reply_to` actor may have been destroyed, which cancels the report, or its sender's data
        # may have been erased.
        owed = MessageStore(db).lock_if_report_is_owed(message.id)
        if owed is None:
            return
        sender, is_erased = owed
    content = {
        "request_id": str(message.request_id),
        "actor_type": message.address.actor_type,
        "operation": message.operation,
        "outcome": _outcome_as_json(attempt),
    }
    if attempt.result_fields_set:
        content["result_fields_set"] = loads(attempt.result_fields_set)
    about = ReportSubject(
        message.request_id,
        message.address.digest,
        message.carried,
        message.priority,
        sender,
        is_erased,
    )
    enqueue_report(
        db,
        message.reply_to,
        about,
        emptied_report(content) if is_erased else content,
        clock.now(db),
    )


def announce(db: Database, attempts: Sequence[Attempt]) -> None:
    """Arrange to log the attempts, and to send their signals, once the transaction commits."""
    if not (message_finished.receivers or logger.isEnabledFor(logging.DEBUG) or telemetry().is_on):
        attempts = [attempt for attempt in attempts if attempt.status in _LOG_LEVELS]
    for attempt in attempts:
        # Receivers get the caller's context only for the caller's own message, which has no id yet.
        is_callers_own = not attempt.message.id
        context = attempt.context or (
            ExecutionContext.current() if is_callers_own else ExecutionContext.empty()
        )
        db.connection.on_commit(AfterCommit(context.on_database(db.alias), _after_commit, attempt))


def log_and_count(attempt: Attempt) -> None:
    """Log the attempt, and count it in the telemetry's metrics."""
    message = attempt.message
    # `message.work` is the actor type and the operation, by which the metrics are grouped.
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
        # The codec's errors quote the user's data, so they are stored in the row but not logged.
        exc_info=None if isinstance(error, InvalidPayload | UndecodableValue) else error,
        extra={
            "request_id": str(message.request_id),
            **message.address._asdict(),
            "operation": message.operation,
            "attempt": attempt.count + attempt.conflicted,
        },
    )


def _after_commit(attempt: Attempt) -> None:
    log_and_count(attempt)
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
        send_with_carried_values(message.carried.values, send)
