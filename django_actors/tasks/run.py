"""Run one attempt at a task, and describe a stored task as Django's `TaskResult`.

A task is stored as a delivery on its queue's channel. A worker *claims* the delivery (reserves it
for a time) and calls `run`, which is the function of every such channel. The deliveries engine then
stores the outcome, and decides whether to retry. There is no table of results: each `TaskResult` is
built from the delivery's row, or from the worker's claimed copy of it.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from asgiref.sync import iscoroutinefunction
from django.dispatch import Signal
from django.utils import timezone

from django_actors.codec import redaction
from django_actors.db.connection_state import refuse_uncommitted_writes
from django_actors.deliveries.running import current_send
from django_actors.deliveries.send import Send
from django_actors.deliveries.verdicts import EncodedSuccess
from django_actors.exceptions import ActorError
from django_actors.models import Delivery
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    DeliveryStatus,
    Retry,
    Snooze,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.tasks import calls
from django_actors.tasks.calls import AnyTask
from django_actors.tasks.framework import FINISHED, STARTED, base
from django_actors.timing import clock

if TYPE_CHECKING:
    Result = base.TaskResult[..., Any]

#: The failed attempts that a delivery keeps, oldest first, as `Delivery.failures` has them.
Failures = Sequence[Mapping[str, Any]]

_STATUSES: dict[str, base.TaskResultStatus] = {
    DeliveryStatus.PENDING: base.TaskResultStatus.READY,
    DeliveryStatus.IN_FLIGHT: base.TaskResultStatus.RUNNING,
    DeliveryStatus.SUCCESS: base.TaskResultStatus.SUCCESSFUL,
    DeliveryStatus.DEAD: base.TaskResultStatus.FAILED,
    DeliveryStatus.SUPPRESSED: base.TaskResultStatus.FAILED,
}
#: A `TaskError` must name an exception class. This one is named if an attempt ended without an
#: exception: by a killed worker or a cancel, or with a verdict that gives only a text.
_NO_EXCEPTION = f"{ActorError.__module__}.{ActorError.__qualname__}"


def current() -> ClaimedDelivery:
    """Return the delivery of the running task, to save its progress or ask whether to stop."""
    return _current_send().decoded[0]


def _current_send() -> Send:
    if (send := current_send.get()) is None:
        raise RuntimeError(
            "tasks.current() works only inside a task that a worker or testing.drain() is running. "
            "Enqueue the task instead of calling it, and pass the delivery to any thread it starts."
        )
    return send


def run(sender: type, delivery: ClaimedDelivery) -> Verdict:
    """Run the task that the delivery stands for, and send Django's signals around it.

    `sender` is the backend's class. `task_finished` is sent only if no further attempt will follow.
    """
    send = _current_send()
    task = calls.as_enqueued(
        calls.find_task(delivery.recipient), delivery.payload, delivery.priority
    )
    result = _result_of_claim(task, delivery)
    _send_signals(STARTED, sender, result)
    try:
        returned = _call_task(send, task, result)
        refuse_uncommitted_writes()
    except BaseException as error:
        if _is_final(send, send.verdict_on(error)):
            _signal_failure(sender, result, error)
        raise
    verdict = returned if isinstance(returned, Verdict) else Success(returned)
    if isinstance(verdict, Success):
        return _succeed(send, sender, result, verdict.result)
    if _is_final(send, verdict):
        _signal_failure(sender, result, _exception_for(verdict))
    return verdict


def _call_task(send: Send, task: AnyTask, result: Result) -> Any:
    context = [base.TaskContext(task_result=result)] if task.takes_context else []
    if iscoroutinefunction(task.func):
        return send.run_coroutine(partial(task.acall, *context, *result.args, **result.kwargs))
    try:
        return task.call(*context, *result.args, **result.kwargs)
    finally:
        # The task's answer counts, so `TimeLimitExceeded` must not be raised while it is encoded.
        send.is_in_function = False


def _exception_for(verdict: Verdict) -> BaseException:
    """Return the error to signal for a task whose last attempt has returned this verdict."""
    match verdict:
        case Retry(cause) | Dead(cause) | Suppressed(cause):
            return cause if isinstance(cause, BaseException) else ActorError(cause)
    # A snooze is final only after a cancel.
    return ActorError("It was cancelled.")


def _is_final(send: Send, verdict: Verdict) -> bool:
    """Return True if no attempt will follow one that ends with this verdict."""
    delivery = send.decoded[0]
    if not isinstance(verdict, Retry | Snooze):
        return True
    is_last = delivery.attempts + 1 >= send.options.max_attempts
    has_expired = delivery.expires_at and clock.utc(delivery.expires_at) <= clock.now()
    if isinstance(verdict, Retry) and (is_last or has_expired):
        return True
    # A cancelled task is not tried again. A time-out makes `interrupted()` true as well.
    return send.is_interrupted or (not send.is_overdue and delivery.interrupted())


def _succeed(send: Send, sender: type, result: Result, returned: object) -> Success | Dead:
    """Signal the task's success, or its failure if the return value cannot be stored."""
    try:
        value = None if returned is None else calls.through_json(returned)
        success = Success() if value is None else EncodedSuccess.of(value, send.channel.conversion)
    except Exception as error:
        # The task has done its work, and a retry would repeat that.
        _signal_failure(sender, result, error)
        return Dead(error)
    _signal_finished(sender, result, status=base.TaskResultStatus.SUCCESSFUL, _return_value=value)
    return success


def _signal_failure(sender: type, result: Result, error: BaseException) -> None:
    """Add the error to the result, with any secrets masked, and send `task_finished`."""
    error = redaction.current().masked_error(error)
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    text = "".join(traceback.format_exception(error))
    result.errors.append(base.TaskError(exception_class_path=path, traceback=text))
    context, frames = error.__context__, error.__traceback__
    try:
        # Django's receiver logs the exception that is being handled, which must be the masked one.
        raise error
    except BaseException:
        # Raising has set `__context__` to the unmasked exception, and added this frame. Undo both.
        BaseException.__setattr__(error, "__context__", context)
        BaseException.with_traceback(error, frames)
        _signal_finished(sender, result, status=base.TaskResultStatus.FAILED)


def _signal_finished(sender: type, result: Result, **values: Any) -> None:
    """Set these fields and `finished_at` on the result, and send `task_finished`."""
    _send_signals(FINISHED, sender, _update_result(result, finished_at=timezone.now(), **values))


def _send_signals(signals: tuple[Signal, ...], sender: type, result: Result) -> None:
    for signal in signals:
        signal.send_robust(sender, task_result=result)


class _Attempt(NamedTuple):
    """Which worker made an attempt, and when the attempt started. Both are None if unknown."""

    by: str | None
    at: datetime | None


def result_of_row(task: AnyTask, row: Delivery) -> Result:
    """Return the `TaskResult` for a task's stored delivery."""
    failures, succeeded = row.failures or (), row.status == DeliveryStatus.SUCCESS
    attempts = _failed_attempts(failures, row.attempts - 1 if succeeded else row.attempts)
    if succeeded:
        attempts.append(_Attempt(row.attempted_by, row.attempted_at))
    elif row.status == DeliveryStatus.IN_FLIGHT:
        attempts.append(_Attempt(row.claimed_by, row.claimed_at))
    result = _task_result(task, row, _STATUSES[row.status], attempts, failures)
    # A delivery can end with an error that is no attempt's, as when it is cancelled or expires.
    last_attempts_error = failures[-1]["error"] if failures else None
    if row.error and result.is_finished and row.error != last_attempts_error:
        result.errors.append(
            base.TaskError(exception_class_path=_NO_EXCEPTION, traceback=row.error)
        )
    return _update_result(result, finished_at=row.finished_at, _return_value=row.result)


def _result_of_claim(task: AnyTask, claimed: ClaimedDelivery) -> Result:
    """Return the `TaskResult` of a task whose attempt is about to start."""
    attempts = _failed_attempts(claimed.failures, claimed.attempts)
    attempts.append(_Attempt(claimed.claimed_by, claimed.claimed_at))
    return _task_result(task, claimed, base.TaskResultStatus.RUNNING, attempts, claimed.failures)


def _update_result(result: Result, **values: object) -> Result:
    """Set fields of the frozen result in place, as Django's own backends do.

    A copy would not do, because signal receivers and the task's context hold this object.
    """
    for name, value in values.items():
        object.__setattr__(result, name, value)
    return result


def _failed_attempts(failures: Failures, count: int) -> list[_Attempt]:
    """Return `count` failed attempts, with blank ones for those that the delivery no longer keeps.

    Django takes the number of attempts from the length of `worker_ids`, so none may be left out.
    """
    kept = [_Attempt(failure["by"], _parse_time(failure["started_at"])) for failure in failures]
    return [_Attempt(None, None)] * (count - len(kept)) + kept


def _parse_time(text: str | None) -> datetime | None:
    return clock.for_project(datetime.fromisoformat(text)) if text else None


def _task_result(
    task: AnyTask,
    delivery: Delivery | ClaimedDelivery,
    status: base.TaskResultStatus,
    attempts: Sequence[_Attempt],
    failures: Iterable[Mapping[str, Any]],
) -> Result:
    """Build a `TaskResult` that has no return value and no `finished_at` yet."""
    starts = [attempt.at for attempt in attempts if attempt.at]
    return base.TaskResult(
        task=task,
        id=str(delivery.delivery_id),
        status=status,
        enqueued_at=delivery.created_at,
        started_at=starts[0] if starts else None,
        last_attempted_at=starts[-1] if starts else None,
        finished_at=None,
        args=delivery.payload["args"],
        kwargs=delivery.payload["kwargs"],
        backend=delivery.payload["backend"],
        errors=[
            base.TaskError(
                exception_class_path=failure["exception"] or _NO_EXCEPTION,
                traceback=failure["traceback"] or failure["error"],
            )
            for failure in failures
        ],
        worker_ids=[attempt.by or "" for attempt in attempts],
    )
