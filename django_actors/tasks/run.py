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
from typing import TYPE_CHECKING, Any, NamedTuple

from django.dispatch import Signal
from django.utils import timezone

from django_actors.codec import redaction
from django_actors.exceptions import ActorError, NonRetryableError
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, Dead, DeliveryStatus, Success
from django_actors.registry.channels import conversion_of, options_of_channel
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
#: exception: by a time-out, a killed worker or a cancel.
_NO_EXCEPTION = f"{ActorError.__module__}.{ActorError.__qualname__}"


def run(sender: type, delivery: ClaimedDelivery) -> Success | Dead:
    """Run the task that the delivery stands for, and send Django's signals around it.

    `sender` is the backend's class. `task_finished` is sent only if no further attempt will follow.
    """
    task = calls.as_enqueued(
        calls.find_task(delivery.recipient), delivery.payload, delivery.priority
    )
    result = _result_of_claim(task, delivery)
    _send_signals(STARTED, sender, result)
    context = [base.TaskContext(task_result=result)] if task.takes_context else []
    try:
        returned = task.call(*context, *result.args, **result.kwargs)
    except BaseException as error:
        was_last = delivery.attempts + 1 >= options_of_channel(delivery.channel).max_attempts
        if was_last or isinstance(error, NonRetryableError) or delivery.interrupted():
            _signal_failure(sender, result, error)
        raise
    try:
        value = None if returned is None else _storable_result(delivery.channel, returned)
    except Exception as error:
        # The result cannot be stored. The task has done its work, and a retry would repeat that.
        _signal_failure(sender, result, error)
        return Dead(error)
    _signal_finished(sender, result, status=base.TaskResultStatus.SUCCESSFUL, _return_value=value)
    return Success(value)


def _storable_result(channel: str, returned: object) -> Any:
    """Return the task's return value as plain JSON, or raise if it cannot be stored."""
    value = calls.through_json(returned)
    conversion_of(channel).encode_result(value)
    return value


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
