"""The options that Django's own `Task.using` does not have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from django_actors.exceptions import InvalidArguments
from django_actors.identifiers import Id, optional_id
from django_actors.tasks.framework import TASK_CLASSES, BaseTaskBackend, InvalidTask, base

if TYPE_CHECKING:
    AnyTask = base.Task[..., Any]
else:
    AnyTask = base.Task

T = TypeVar("T", bound=AnyTask)


class Options(NamedTuple):
    idempotency_key: str | None = None
    order_key: str | None = None
    fairness_key: str | None = None
    reply_to: Callable[..., Any] | None = None


_NONE = Options()


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskWithOptions(AnyTask):
    actor_options: Options

    def get_backend(self) -> BaseTaskBackend:
        """Every use goes through here, so no other backend gets to ignore the options."""
        backend = base.Task.get_backend(self)
        given = [name for name, value in self.actor_options._asdict().items() if value is not None]
        require_ours(backend, " and ".join(given) or "django_actors.tasks.using")
        return backend


def using(
    task: T,
    *,
    idempotency_key: Id | None = None,
    order_key: Id | None = None,
    fairness_key: Id | None = None,
    reply_to: Callable[..., Any] | None = None,
) -> T:
    """The same task, with options that mean what they do to `outbox.enqueue`."""
    if not isinstance(task, TASK_CLASSES):
        raise InvalidArguments(f"using() takes a task, but got {type(task).__name__}.")
    options = {
        "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
        "order_key": optional_id(order_key, "order_key"),
        "fairness_key": "" if fairness_key == "" else optional_id(fairness_key, "fairness_key"),
        "reply_to": reply_to,
    }
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    usual = {field.name: getattr(task, field.name) for field in fields(base.Task)}
    return cast("T", TaskWithOptions(**usual, actor_options=options_of(task)._replace(**given)))


def options_of(task: AnyTask) -> Options:
    return task.actor_options if isinstance(task, TaskWithOptions) else _NONE


def require_ours(backend: BaseTaskBackend, what: str) -> None:
    if not hasattr(backend, "register_queues"):
        raise InvalidTask(
            f"{what} needs django_actors.tasks.Backend, but the BACKEND of "
            f"TASKS[{backend.alias!r}] is {type(backend).__name__}."
        )
