"""Import a task before its attempt starts, and work out the options that hold for that task.

A task is stored as a delivery, whose `recipient` is the task's dotted path. The process that runs
the task calls `load_task` first, so an import counts towards no time-out and can fail no attempt. A
worker process that leaves its tasks to child processes never imports them.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from types import EllipsisType
from typing import Any, TypeVar

from django_actors.exceptions import InvalidArguments, NonRetryableError
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery, ErrorInfo
from django_actors.registry.channels import (
    Backoff,
    ChannelOptions,
    CodeMissing,
    options_of_channel,
    parse_options,
)
from django_actors.tasks.calls import AnyTask, find_task
from django_actors.tasks.framework import TASK_CLASSES
from django_actors.timing import clock

F = TypeVar("F", bound=Callable[..., Any])

#: The attribute of a function that holds what `options` was given. `functools.wraps` copies it.
_OPTIONS_ATTRIBUTE = "actor_task_options"
#: If two threads import modules that import each other, Python gives one of them a module that is
#: half initialised. So tasks are imported one at a time.
_importing = threading.RLock()
#: The paths of the tasks that this process has imported, and of those that it has failed to.
_imported, _failed = set[str](), set[str]()


def options(
    *,
    max_attempts: int | None = None,
    backoff: Backoff | None = None,
    timeout: clock.Duration | EllipsisType | None = ...,
) -> Callable[[F], F]:
    """Give one task its own options, in place of its queue's. Put this decorator below `@task`.

    An option that is left out is the queue's. A `timeout` of None means no limit.
    """
    given = {"max_attempts": max_attempts, "backoff": backoff, "timeout": timeout}
    parsed = parse_options(given, is_async=False)

    def decorate(function: F) -> F:
        if isinstance(function, TASK_CLASSES) or not callable(function):
            raise InvalidArguments(
                "@tasks.options(...) goes directly on the function, with @task above it."
            )
        setattr(function, _OPTIONS_ATTRIBUTE, getattr(function, _OPTIONS_ATTRIBUTE, {}) | parsed)
        return function

    return decorate


def load_task(delivery: ClaimedDelivery) -> ChannelOptions:
    """Import the delivery's task, and return its options. Raise `CodeMissing` if that fails."""
    path = delivery.recipient
    try:
        task = _import_task(path)
    except NonRetryableError:
        raise
    except (Exception, SystemExit) as error:
        if path not in _failed:
            _failed.add(path)
            logger.warning("The task %r waits for a worker that can load it.", path, exc_info=True)
        raise CodeMissing(f"{path} could not be loaded. {ErrorInfo.of(error)}") from error
    of_queue = options_of_channel(delivery.channel)
    own = getattr(task.func, _OPTIONS_ATTRIBUTE, None)
    return replace(of_queue, **own) if own else of_queue


def _import_task(path: str) -> AnyTask:
    # A task that is already imported does not wait for another task's slow import.
    if path in _imported:
        return find_task(path)
    with _importing:
        task = find_task(path)
    _imported.add(path)
    return task
