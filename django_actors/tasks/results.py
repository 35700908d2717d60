"""A delivery, told as Django's `TaskResult`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from django_actors.exceptions import ActorError
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.tasks.framework import base
from django_actors.tasks.options import AnyTask
from django_actors.timing import clock

if TYPE_CHECKING:
    Result = base.TaskResult[..., Any]

Failures = Sequence[Mapping[str, Any]]

_STATUSES: dict[str, base.TaskResultStatus] = {
    DeliveryStatus.PENDING: base.TaskResultStatus.READY,
    DeliveryStatus.IN_FLIGHT: base.TaskResultStatus.RUNNING,
    DeliveryStatus.SUCCESS: base.TaskResultStatus.SUCCESSFUL,
    DeliveryStatus.DEAD: base.TaskResultStatus.FAILED,
    DeliveryStatus.SUPPRESSED: base.TaskResultStatus.FAILED,
}
#: For what ended an attempt with no exception: a time-out, a killed worker, a cancel.
_NO_EXCEPTION = f"{ActorError.__module__}.{ActorError.__qualname__}"


class _Attempt(NamedTuple):
    by: str | None
    at: datetime | None


def of_row(task: AnyTask, row: Delivery) -> Result:
    failures, succeeded = row.failures or (), row.status == DeliveryStatus.SUCCESS
    attempts = _failed_attempts(failures, row.attempts - succeeded)
    if succeeded:
        attempts.append(_Attempt(row.attempted_by, row.attempted_at))
    elif row.status == DeliveryStatus.IN_FLIGHT:
        attempts.append(_Attempt(row.claimed_by, row.claimed_at))
    result = _result(task, row, _STATUSES[row.status], attempts, failures)
    if row.error and result.is_finished and not (failures and failures[-1]["error"] == row.error):
        result.errors.append(
            base.TaskError(exception_class_path=_NO_EXCEPTION, traceback=row.error)
        )
    return change(result, finished_at=row.finished_at, _return_value=row.result)


def of_claim(task: AnyTask, claimed: ClaimedDelivery) -> Result:
    attempts = _failed_attempts(claimed.failures, claimed.attempts)
    attempts.append(_Attempt(claimed.claimed_by, claimed.claimed_at))
    return _result(task, claimed, base.TaskResultStatus.RUNNING, attempts, claimed.failures)


def change(result: Result, **values: object) -> Result:
    """In place, as Django's own backends do, since receivers and the task's context hold it."""
    for name, value in values.items():
        object.__setattr__(result, name, value)
    return result


def _failed_attempts(failures: Failures, count: int) -> list[_Attempt]:
    """Django counts attempts by their workers, so those that are no longer kept have a blank."""
    kept = [_Attempt(failure["by"], _time(failure["started_at"])) for failure in failures]
    return [_Attempt(None, None)] * (count - len(kept)) + kept


def _time(text: str | None) -> datetime | None:
    return clock.for_project(datetime.fromisoformat(text)) if text else None


def _result(
    task: AnyTask,
    delivery: Delivery | ClaimedDelivery,
    status: base.TaskResultStatus,
    attempts: Sequence[_Attempt],
    failures: Iterable[Mapping[str, Any]],
) -> Result:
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
