"""A call of a task: its options, its stored form, and how to find the task again from that form.

A task is stored as a delivery. The delivery's `recipient` is the task's dotted path, and its
`payload` has the arguments and the names of the backend and the queue. `using` adds the options of
a delivery that Django's own `Task.using` lacks.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from functools import lru_cache
from importlib import import_module
from inspect import Signature
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

from django_actors.actors.handles import reply_target
from django_actors.codec import encode_plain
from django_actors.conf import settings
from django_actors.exceptions import InvalidArguments, NonRetryableError
from django_actors.identifiers import Id, optional_id
from django_actors.records import DeliveryReport
from django_actors.registry.introspection import signature_of
from django_actors.tasks.framework import (
    TASK_CLASSES,
    BaseTaskBackend,
    InvalidTask,
    base,
    normalize_json,
)
from django_actors.timing import clock

if TYPE_CHECKING:
    AnyTask = base.Task[..., Any]
else:
    AnyTask = base.Task


def through_json(value: object) -> Any:
    """Return the value as it reads back from JSON: a tuple becomes a list, and a key text."""
    return json.loads(json.dumps(normalize_json(value)))


def payload_of(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the delivery's payload for one call of the task."""
    payload = {"args": args, "kwargs": kwargs, "backend": task.backend, "queue": task.queue_name}
    # The time is left out if there is an idempotency key. A resend must have an equal payload, and
    # a resend with `run_after=now() + delay` would not.
    if task.run_after and options_of(task).idempotency_key is None:
        payload["run_after"] = task.run_after.isoformat()
    return through_json(payload)  # type: ignore[no-any-return]


def check_arguments(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise `InvalidArguments` if the task's function could not take these arguments."""
    context = [None] if task.takes_context else []
    try:
        _signature_of_task(task.func).bind(*context, *args, **kwargs)
    except TypeError as error:
        raise InvalidArguments(f"{task.module_path}: {error}.") from None


@lru_cache(maxsize=1024)
def _signature_of_task(function: Callable[..., Any]) -> Signature:
    """Return the signature that a call must fit.

    A decorator may supply arguments itself, so the function that it wraps says nothing about the
    caller's.
    """
    return signature_of(function, follow_wrapped=False)


def check_call(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if the task could not be enqueued with these arguments, or could not take them.

    A schedule checks this when it is declared, since it enqueues when nobody is there to see
    errors.
    """
    check_arguments(task, args, kwargs)
    try:
        payload = payload_of(task, args, kwargs)
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"{task.module_path}: {error}.") from None
    encode_plain(payload, place=f"{task.module_path}: call", limit=settings.MAX_PAYLOAD_BYTES)
    reply_target(options_of(task).reply_to, DeliveryReport, None)


def find_task(path: str) -> AnyTask:
    """Import and return the task with this dotted path.

    Raise `ImportError` if this process has no such task, and `NonRetryableError` if no process can
    have one. The path comes from the database, so nothing but a task may ever be returned.
    """
    module, _, name = path.rpartition(".")
    parts = module.split(".")
    # No task lives in the standard library, and each process has another `__main__` module.
    # Importing some of those modules would run a program.
    if not all(parts) or parts[0] in sys.stdlib_module_names or "__main__" in parts:
        raise NonRetryableError(f"{path!r} is not a task, so it was not run.")
    names = vars(import_module(module))
    # `isinstance` would evaluate a lazy object, such as Django's `settings`.
    if not issubclass(type(names.get(name)), TASK_CLASSES):
        raise ImportError(f"The module {module!r} has no task {name!r}.")
    return names[name]  # type: ignore[no-any-return]


def placeholder_task(path: str) -> AnyTask:
    """Return a task that cannot run, for the `TaskResult` of a task that this process lacks."""

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise ImportError(f"There is no task {path!r}.")

    missing.__module__, _, missing.__name__ = path.rpartition(".")
    missing.__qualname__ = missing.__name__
    return _build_unvalidated(base.Task, {"func": missing, "takes_context": False})


def as_enqueued(task: AnyTask, payload: Mapping[str, Any], priority: int) -> AnyTask:
    """Return a copy of the task with the backend, queue, priority and time of its stored call."""
    run_after = payload.get("run_after")
    given = {
        "backend": payload["backend"],
        "queue_name": payload["queue"],
        "priority": priority,
        "run_after": run_after and datetime.fromisoformat(run_after),
    }
    declared = {f.name: getattr(task, f.name) for f in fields(task) if f.name not in given}
    return _build_unvalidated(type(task), {**declared, **given})


def _build_unvalidated(cls: type[AnyTask], values: Mapping[str, Any]) -> AnyTask:
    """Build a task without its constructor, which would validate it against `TASKS`.

    A stored task was valid when it was enqueued, and must still run if the setting has changed.
    """
    task = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(task, name, value)
    return task


T = TypeVar("T", bound=AnyTask)


class TaskOptions(NamedTuple):
    """The options that `using` has given to a task. None means not given."""

    idempotency_key: str | None = None
    order_key: str | None = None
    fairness_key: str | None = None
    reply_to: Callable[..., Any] | None = None
    expires_at: clock.Duration | datetime | None = None


_NO_OPTIONS = TaskOptions()


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskWithOptions(AnyTask):
    """What `using` returns: a task that also holds `TaskOptions`."""

    actor_options: TaskOptions

    def get_backend(self) -> BaseTaskBackend:
        """Return the backend, or raise if it is another package's, which would ignore the options.

        Django calls this method whenever a task is built or enqueued.
        """
        backend = base.Task.get_backend(self)
        given = [name for name, value in self.actor_options._asdict().items() if value is not None]
        require_our_backend(backend, " and ".join(given) or "django_actors.tasks.using")
        return backend


def using(
    task: T,
    *,
    idempotency_key: Id | None = None,
    order_key: Id | None = None,
    fairness_key: Id | None = None,
    reply_to: Callable[..., Any] | None = None,
    expires_at: clock.Duration | datetime | None = None,
) -> T:
    """Return a copy of the task with these options, which mean the same as in `outbox.enqueue`."""
    if not isinstance(task, TASK_CLASSES):
        raise InvalidArguments(f"using() takes a task, but got {type(task).__name__}.")
    options = {
        "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
        "order_key": optional_id(order_key, "order_key"),
        "fairness_key": "" if fairness_key == "" else optional_id(fairness_key, "fairness_key"),
        "reply_to": reply_to,
        "expires_at": expires_at,
    }
    if not (expires_at is None or isinstance(expires_at, datetime)):
        clock.duration(expires_at, "expires_at")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    django_fields = {field.name: getattr(task, field.name) for field in fields(base.Task)}
    return cast(
        "T", TaskWithOptions(**django_fields, actor_options=options_of(task)._replace(**given))
    )


def options_of(task: AnyTask) -> TaskOptions:
    """Return the options that `using` has given to the task, if any."""
    return task.actor_options if isinstance(task, TaskWithOptions) else _NO_OPTIONS


def require_our_backend(backend: BaseTaskBackend, what: str) -> None:
    """Raise `InvalidTask` unless this is the library's backend. `what` names what needs it."""
    if not hasattr(backend, "register_queues"):
        raise InvalidTask(
            f"{what} needs django_actors.tasks.Backend, but the BACKEND of "
            f"TASKS[{backend.alias!r}] is {type(backend).__name__}."
        )
