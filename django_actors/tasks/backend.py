from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_actors import tenants
from django_actors.actors.handles import reply_target
from django_actors.channels.declared import database_to_write
from django_actors.db import database
from django_actors.deliveries.enqueue import enqueue
from django_actors.exceptions import NonRetryableError
from django_actors.identifiers import new_uuid, parse_uuid
from django_actors.models import Delivery
from django_actors.records import DeliveryReport
from django_actors.registry import Channel, channels
from django_actors.registry.queues import PREFIX, is_queue
from django_actors.tasks import calls, queues, results
from django_actors.tasks.framework import (
    ENQUEUED,
    BaseTaskBackend,
    InvalidTask,
    TaskResultDoesNotExist,
    base,
)
from django_actors.tasks.options import options_of
from django_actors.tasks.run import run

if TYPE_CHECKING:
    from django_actors.tasks.results import Result

P = ParamSpec("P")
R = TypeVar("R")


class Backend(BaseTaskBackend):
    """Stores a task as a delivery on the channel `task:QUEUE`, for `actors_worker` to run."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._params = params

    def enqueue(
        self, task: base.Task[P, R], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> base.TaskResult[P, R]:
        self.validate_task(task)
        _require_findable(task.module_path)
        db, options, new_id = database_to_write(), options_of(task), new_uuid()
        row = enqueue(
            db,
            self._channel(task.queue_name),
            recipient=task.module_path,
            payload={**calls.payload_of(task, args, kwargs), "backend": self.alias},
            idempotency_key=options.idempotency_key,
            run_after=task.run_after,
            priority=int(task.priority),
            order_key=options.order_key,
            fairness_key=options.fairness_key,
            reply_to=reply_target(options.reply_to, DeliveryReport, db.alias),
            delivery_id=new_id,
        )
        result = results.of_row(task, row)
        is_resend = row.delivery_id != new_id
        for signal in () if is_resend else ENQUEUED:
            signal.send(type(self), task_result=result)
        return result  # type: ignore[return-value]

    def get_result(self, result_id: str) -> Result:
        db, id_ = database(), parse_uuid(str(result_id), "result_id")
        tasks = Delivery.objects.on(db).filter(channel__startswith=PREFIX)
        row = db.retrying(tasks.filter(delivery_id=id_).first) if id_ else None
        if row is None or tenants.differ(tenants.current(), tenants.of_row(row)):
            raise TaskResultDoesNotExist(result_id)
        try:
            task = calls.find(row.recipient)
        except (ImportError, NonRetryableError):
            task = calls.stand_in(row.recipient)
        return results.of_row(calls.as_enqueued(task, row.payload, row.priority or 0), row)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        try:
            self._read_queues()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="django_actors.E010")]
        return []

    def register_queues(self) -> None:
        for channel, has_options in self._read_queues():
            if has_options or channel.name not in channels:
                channels[channel.name] = channel

    def _read_queues(self) -> list[tuple[Channel, bool]]:
        return list(queues.read(self.alias, self._params, partial(run, type(self))))

    def _channel(self, queue: str) -> Channel:
        if not self.queues and not is_queue(PREFIX + queue):
            # Any name is valid, but workers serve only those that the settings name.
            queue = base.DEFAULT_TASK_QUEUE_NAME
        if PREFIX + queue not in channels:
            self.register_queues()
        return channels[PREFIX + queue]


def _require_findable(path: str) -> None:
    try:
        calls.find(path)
    except (ImportError, NonRetryableError):
        raise InvalidTask(
            f"A worker could not find this task, since {path} is not a Task. Put @task on a "
            "function at the top level of a module, above any other decorator."
        ) from None
