"""How an attempt ended, and what follows when that ends its message."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django_actors.codec import dumps, loads
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.isolation import fresh_context, run_logged
from django_actors.db.rows import MessageRow, finished_columns
from django_actors.exceptions import InvalidPayload, UndecodableValue
from django_actors.models import Message
from django_actors.models.reports import enqueue_report
from django_actors.records import MessageStatus, Outcome, stored_error
from django_actors.registry import actor_types, typed_result
from django_actors.signals import message_finished
from django_actors.timing import clock
from django_actors.timing.backoff import backoff

logger = logging.getLogger("django_actors")

#: Deadlocks and the like that one message may meet before each further one costs an attempt.
FREE_CONFLICTS = 10

_LOG_LEVELS = {MessageStatus.DEAD: logging.ERROR, MessageStatus.PENDING: logging.WARNING}


@dataclass(slots=True)
class Ending:
    """`result`, `error` and `rejection` are JSON text. A status of pending means "try again"."""

    message: MessageRow
    status: MessageStatus
    attempts: int
    result: str | None = None
    error: str | None = None
    rejection: str | None = None
    exception: BaseException | None = None
    retry_at: datetime | None = None
    conflicted: bool = False
    changed_reminders: bool = False

    @property
    def finished(self) -> bool:
        return self.status is not MessageStatus.PENDING

    def columns(self, now: datetime) -> dict[str, Any]:
        columns = {"attempts": self.attempts, "error": self.error}
        if self.finished:
            outcome = {"result": self.result, "rejection": self.rejection}
            # A dead occurrence can be retried, so cancelling its reminder must still find it.
            named = {"reminder": self.message.reminder} if self.status is MessageStatus.DEAD else {}
            return {**columns, **outcome, **finished_columns(self.status, now), **named}
        conflicts = self.message.conflicts + self.conflicted
        waiting = {"ready": None, "due_at": self.retry_at, "crashes": None}
        return {**columns, **waiting, "conflicts": conflicts}

    def stored_outcome(self) -> dict[str, Any]:
        error = self.error and loads(self.error)
        return {
            "status": self.status.value,
            "result": self.result and loads(self.result),
            "error": error and {"name": error["name"], "message": error["message"]},
            "rejection": self.rejection and loads(self.rejection),
            "attempts": self.attempts,
        }

    def outcome(self) -> Outcome[Any]:
        stored, message = self.stored_outcome(), self.message
        result = typed_result(message.address.actor_type, message.operation, stored.pop("result"))
        return Outcome.from_stored(result=result, **stored)


def failed(message: MessageRow, error: BaseException, *, final: bool = False) -> Ending:
    attempts = message.attempts + 1
    allowed = message.max_attempts or actor_types[message.address.actor_type].cls.max_attempts
    ending = Ending(message, MessageStatus.DEAD, attempts, exception=error)
    ending.error = dumps(stored_error(error))
    if not final and attempts < allowed:
        wait = backoff(attempts, settings.RETRY_BACKOFF, settings.MAX_RETRY_BACKOFF)
        ending.status, ending.retry_at = MessageStatus.PENDING, _in(wait)
    return ending


def conflicted(message: MessageRow, error: BaseException) -> Ending:
    if message.conflicts >= FREE_CONFLICTS:
        return failed(message, error)
    ending = Ending(message, MessageStatus.PENDING, message.attempts, exception=error)
    ending.error = dumps(stored_error(error))
    ending.retry_at = _in(backoff(message.conflicts + 1, 0.01, 1))
    ending.conflicted = True
    return ending


def _in(seconds: float) -> datetime:
    return clock.now() + timedelta(seconds=seconds)


def report(db: Database, ending: Ending) -> None:
    """Enqueue the report that this ending owes, if it owes one."""
    message = ending.message
    if message.reply_to is None or not ending.finished:
        return
    if message.id is not None:
        # Read again, under the row lock: destroying an actor clears the reports that it is owed.
        row = Message.objects.filter(pk=message.id).select_for_update()
        if not any(row.values_list("reply_id", flat=True)):
            return
    content = {
        "request_id": str(message.request_id),
        "actor_type": message.address.actor_type,
        "operation": message.operation,
        "outcome": ending.stored_outcome(),
    }
    enqueue_report(db, message.reply_to, message.request_id, content, clock.now())


def announce(db: Database, endings: Sequence[Ending]) -> None:
    """Log and signal these endings, once they are committed."""
    if not message_finished.receivers and not logger.isEnabledFor(logging.DEBUG):
        endings = [ending for ending in endings if ending.status in _LOG_LEVELS]
    for ending in endings:
        # A caller that only helped with another's message keeps its context to itself.
        context = copy_context() if ending.message.id is None else fresh_context(db)
        db.connection.on_commit(partial(run_logged, partial(context.run, _signal, ending)))


def log(ending: Ending) -> None:
    message = ending.message
    level = _LOG_LEVELS.get(ending.status, logging.DEBUG)
    error = ending.exception if level > logging.DEBUG else None
    logger.log(
        level,
        "%s.%s (%s) %s on attempt %d%s.",
        message.address,
        message.operation,
        message.request_id,
        f"ended {ending.status}" if ending.finished else "failed, and will run again,",
        ending.attempts + ending.conflicted,
        f", with {type(error).__name__}" if error is not None else "",
        # The codec's errors quote the value at fault. The row has their text.
        exc_info=None if isinstance(error, InvalidPayload | UndecodableValue) else error,
        extra={
            "request_id": str(message.request_id),
            **message.address._asdict(),
            "operation": message.operation,
            "attempt": ending.attempts + ending.conflicted,
        },
    )


def _signal(ending: Ending) -> None:
    log(ending)
    if ending.finished and message_finished.receivers:
        message = ending.message
        kind = actor_types.get(message.address.actor_type)
        message_finished.send_robust(
            kind and kind.cls,
            request_id=message.request_id,
            **message.address._asdict(),
            operation=message.operation,
            outcome=ending.outcome(),
        )
