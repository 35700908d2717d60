"""A call of a task, as a delivery holds it: the task's path is the recipient."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from importlib import import_module
from typing import Any, NoReturn

from django_actors.actors.handles import reply_target
from django_actors.codec import encode_plain
from django_actors.conf import settings
from django_actors.exceptions import InvalidArguments, NonRetryableError
from django_actors.records import DeliveryReport
from django_actors.registry.hints import signature_of
from django_actors.tasks.framework import TASK_CLASSES, base, normalize_json
from django_actors.tasks.options import AnyTask, options_of


def plain(value: object) -> Any:
    """As it comes back from JSON, by Django's rules: a tuple is a list, and a key is text."""
    return json.loads(json.dumps(normalize_json(value)))


def payload_of(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    payload = {"args": args, "kwargs": kwargs, "backend": task.backend, "queue": task.queue_name}
    # With a key it would make a resend's `now() + delay` a conflict.
    if task.run_after and options_of(task).idempotency_key is None:
        payload["run_after"] = task.run_after.isoformat()
    return plain(payload)  # type: ignore[no-any-return]


def check(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a call that is declared now, and enqueued when nobody is there to see an error."""
    try:
        signature_of(task.func).bind(*[None] * task.takes_context, *args, **kwargs)
        payload = payload_of(task, args, kwargs)
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"{task.module_path}: {error}.") from None
    encode_plain(payload, place=f"{task.module_path}: call", limit=settings.MAX_PAYLOAD_BYTES)
    reply_target(options_of(task).reply_to, DeliveryReport, None)


def find(path: str) -> AnyTask:
    """The task that is declared under this name. Raises `ImportError` if the name leads nowhere."""
    module, _, name = path.rpartition(".")
    parts = module.split(".")
    # No task lives in these, and to import some of them is to run a program.
    is_off_limits = not all(parts) or parts[0] in sys.stdlib_module_names or "__main__" in parts
    if is_off_limits and module not in sys.modules:
        raise NonRetryableError(f"{path!r} is not a task, so it was not run.")
    names = vars(import_module(module))
    if name not in names:
        raise ImportError(f"The module {module!r} has no task {name!r}.")
    # Not isinstance(), which would wake a lazy object.
    if not issubclass(type(names[name]), TASK_CLASSES):
        raise NonRetryableError(f"{path!r} is not a task, so it was not run.")
    return names[name]  # type: ignore[no-any-return]


def stand_in(path: str) -> AnyTask:
    """For the result of a task that this process does not have."""

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise ImportError(f"There is no task {path!r}.")

    missing.__module__, _, missing.__name__ = path.rpartition(".")
    missing.__qualname__ = missing.__name__
    return _unchecked(base.Task, {"func": missing, "takes_context": False})


def as_enqueued(task: AnyTask, payload: Mapping[str, Any], priority: int) -> AnyTask:
    run_after = payload.get("run_after")
    given = {
        "backend": payload["backend"],
        "queue_name": payload["queue"],
        "priority": priority,
        "run_after": run_after and datetime.fromisoformat(run_after),
    }
    declared = {f.name: getattr(task, f.name) for f in fields(task) if f.name not in given}
    return _unchecked(type(task), {**declared, **given})


def _unchecked(cls: type[AnyTask], values: Mapping[str, Any]) -> AnyTask:
    """It was valid when it was enqueued, whatever `TASKS` says by now."""
    task = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(task, name, value)
    return task
