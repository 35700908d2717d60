"""The task backend, and the reading of its entry in the setting `TASKS`.

The backend stores a task as a delivery (a row that a worker will claim and run) on the channel
`task:QUEUE`. A channel is a named function with options such as `concurrency`. Every queue's
channel has the function `tasks.run.run`, and takes its options from
`TASKS[alias]["OPTIONS"]["queues"][QUEUE]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_actors import tenants
from django_actors.actors.handles import reply_target
from django_actors.channels.declared import database_to_write
from django_actors.db import database
from django_actors.deliveries.enqueue import enqueue
from django_actors.exceptions import InvalidPayload, NonRetryableError
from django_actors.identifiers import new_uuid, parse_uuid, stored_name
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryReport
from django_actors.registry import channels
from django_actors.registry.channels import (
    OPTION_NAMES,
    TASK_CHANNEL_PREFIX,
    Channel,
    is_task_queue,
)
from django_actors.tasks import calls
from django_actors.tasks.calls import options_of
from django_actors.tasks.framework import (
    ENQUEUED,
    BaseTaskBackend,
    InvalidTask,
    TaskResultDoesNotExist,
    base,
)
from django_actors.tasks.loading import load_task
from django_actors.tasks.run import result_of_row, run

if TYPE_CHECKING:
    from django_actors.tasks.run import Result

P = ParamSpec("P")
R = TypeVar("R")

#: Ends the error for `outbox.enqueue` or `channels.copy` on a task queue's channel.
_ENQUEUE_ADVICE = "It is a task queue. Call the task's enqueue() instead."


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
        """Store the task as part of the current transaction, and return its result so far."""
        self.validate_task(task)
        _require_findable(task.module_path)
        calls.check_arguments(task, args, kwargs)
        db, options, new_id = database_to_write(), options_of(task), new_uuid()
        row = enqueue(
            db,
            self._channel(task.queue_name),
            recipient=task.module_path,
            payload={**calls.payload_of(task, args, kwargs), "backend": self.alias},
            idempotency_key=options.idempotency_key,
            run_after=task.run_after,
            expires_at=options.expires_at,
            priority=int(task.priority),
            order_key=options.order_key,
            fairness_key=options.fairness_key,
            reply_to=reply_target(options.reply_to, DeliveryReport, db.alias),
            delivery_id=new_id,
        )
        result = result_of_row(task, row)
        # A resent idempotency key returns the first send's row, and is not signalled again.
        if row.delivery_id == new_id:
            for signal in ENQUEUED:
                signal.send(type(self), task_result=result)
        return result  # type: ignore[return-value]

    def get_result(self, result_id: str) -> Result:
        """Return the present result of a task. Another tenant's task counts as not existing."""
        db, delivery_id = database(), parse_uuid(str(result_id), "result_id")
        tasks = Delivery.objects.on(db).filter(channel__startswith=TASK_CHANNEL_PREFIX)
        row = db.retrying(tasks.filter(delivery_id=delivery_id).first) if delivery_id else None
        if row is None or tenants.differ(tenants.current(), tenants.of_row(row)):
            raise TaskResultDoesNotExist(result_id)
        try:
            task = calls.find_task(row.recipient)
        except (ImportError, NonRetryableError):
            task = calls.placeholder_task(row.recipient)
        return result_of_row(calls.as_enqueued(task, row.payload, row.priority), row)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        """Report a mistake in this backend's entry in `TASKS`, for Django's system checks."""
        try:
            self._read_queues()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="django_actors.E010")]
        return []

    def register_queues(self) -> None:
        """Add this backend's queues to the registry of channels.

        Several entries of `TASKS` may list one queue, and the entry that gives it options wins.
        Other code recognizes this library's backend by the presence of this method.
        """
        for channel, has_options in self._read_queues():
            if has_options or channel.name not in channels:
                channels[channel.name] = channel

    def _read_queues(self) -> list[tuple[Channel, bool]]:
        return list(_channels_of_entry(self.alias, self._params, partial(run, type(self))))

    def _channel(self, queue: str) -> Channel:
        """Return the channel on which a task of this queue is stored."""
        if not self.queues and not is_task_queue(TASK_CHANNEL_PREFIX + queue):
            # With an empty QUEUES, Django accepts any queue name. Workers serve only the queues
            # that the settings name, so a task of any other queue goes to the default one.
            queue = base.DEFAULT_TASK_QUEUE_NAME
        if TASK_CHANNEL_PREFIX + queue not in channels:
            self.register_queues()
        return channels[TASK_CHANNEL_PREFIX + queue]


def _require_findable(path: str) -> None:
    """Refuse a task that a worker could not import by its dotted path."""
    try:
        calls.find_task(path)
    except (ImportError, NonRetryableError):
        raise InvalidTask(
            f"A worker could not find this task, since {path} is not a Task. Put @task on a "
            "function at the top level of an importable module (and not of a script), above any "
            "other decorator."
        ) from None


def _channels_of_entry(
    alias: str, params: Mapping[str, Any], send: Callable[[ClaimedDelivery], Any]
) -> Iterator[tuple[Channel, bool]]:
    """Yield a channel for each queue in `TASKS[alias]`, and whether that entry gives it options.

    `params` is the entry, and `send` the channels' function. Raise `ImproperlyConfigured`.
    """
    place = f"TASKS[{alias!r}]"
    listed = params.get("QUEUES", [base.DEFAULT_TASK_QUEUE_NAME])
    if isinstance(listed, str) or not all(isinstance(name, str) for name in listed):
        raise ImproperlyConfigured(f"{place}['QUEUES'] is {listed!r}, expected a list of names.")
    given = _options_by_queue(alias, params, listed)
    for queue in listed or dict.fromkeys([base.DEFAULT_TASK_QUEUE_NAME, *given]):
        options = _checked_dict(given.get(queue, {}), f"{place}, queue {queue!r},", OPTION_NAMES)
        _require_agreement(alias, params, queue, options)
        try:
            name = stored_name(f"{TASK_CHANNEL_PREFIX}{queue}", "its channel's name")
            # Like Django's own backends, a queue has no retries and no time-out by default.
            channel = Channel(
                name,
                send,
                max_attempts=1,
                timeout=math.inf,
                executor="process",
                reserved=_ENQUEUE_ADVICE,
                load=load_task,
            )
            yield channel.with_options(**options), bool(options)
        except InvalidPayload as error:
            raise ImproperlyConfigured(f"{place}, queue {queue!r}: {error}") from None


def _options_by_queue(
    alias: str, params: Mapping[str, Any], listed: Collection[str] = ()
) -> Mapping[str, Any]:
    """Return an entry's `["OPTIONS"]["queues"]`. If queues are `listed`, it may name no others."""
    place = f"TASKS[{alias!r}]['OPTIONS']"
    given = _checked_dict(params.get("OPTIONS", {}), place, ["queues"]).get("queues", {})
    return _checked_dict(given, f"{place}['queues']", listed)


def _checked_dict(value: object, place: str, known: Collection[str]) -> Mapping[str, Any]:
    """Return the value if it is a dict with only `known` keys. If `known` is empty, any will do."""
    if not isinstance(value, Mapping):
        raise ImproperlyConfigured(f"{place} is {type(value).__name__}, expected a dict.")
    for key in value:
        if known and key not in known:
            close = get_close_matches(str(key).strip().lower(), known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."
            raise ImproperlyConfigured(f"{place} cannot have {key!r}. {advice}")
    return value


def _require_agreement(
    alias: str, params: Mapping[str, Any], queue: str, options: Mapping[str, Any]
) -> None:
    """Refuse options for a queue to which an earlier entry of `TASKS` gives different ones."""
    if not options:
        return
    for other, entry in getattr(settings, "TASKS", {}).items():
        if other == alias:
            return
        is_ours = entry.get("BACKEND") == params.get("BACKEND")
        if is_ours and _options_by_queue(other, entry).get(queue, {}) not in ({}, options):
            raise ImproperlyConfigured(
                f"TASKS[{other!r}] and TASKS[{alias!r}] give different options to the queue "
                f"{queue!r}, which is one channel. Give them once, or rename one queue."
            )
