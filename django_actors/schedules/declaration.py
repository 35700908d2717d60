"""Declaring a schedule: work that is enqueued at set times, for as long as the code says so."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from typing import Any, ParamSpec, Protocol

from django_actors.actors.handles import Args, Kwargs, OperationHandle, Target, reply_target
from django_actors.actors.reference import trusted
from django_actors.exceptions import InvalidArguments, SecretUnavailable
from django_actors.identifiers import exact_id
from django_actors.records import MessageReport
from django_actors.registry.schedules import Declaration, Occurrence, declarations, declare
from django_actors.registry.sources import Source
from django_actors.routing import RoutingScope, chosen
from django_actors.timing import clock, schedules

P = ParamSpec("P")

_SENSELESS = {
    "idempotency_key": "every occurrence would count as a resend of the first",
    "run_after": "the schedule says when",
    "timeout": "nobody waits for it",
}

#: What is scheduled, in words, and how to give it its arguments.
_Work = tuple[str, Callable[[Args, Kwargs], Occurrence]]


class Enqueueable(Protocol[P]):
    """An operation handle or a task."""

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> object: ...


def schedule(
    target: Enqueueable[P],
    *,
    name: str,
    cron: str | None = None,
    every: clock.Duration | None = None,
    timezone: str | tzinfo | None = None,
) -> Callable[P, None]:
    """Have workers enqueue an operation or a task at set times. Call the result with its arguments.

    Declare it in an `actors.py`. It is trusted, so no authorization hook is asked.
    """
    name = exact_id(name, "A schedule's name")
    timing = _timing(name, cron, every, timezone)
    runs, bind = _operation(target) if isinstance(target, OperationHandle) else _task(target)
    source = Source.of(sys._getframe(1).f_globals.get("__name__", ""))
    actor = Target.of(target).actor if isinstance(target, OperationHandle) else None
    alias = (actor and actor.actor_database) or chosen(RoutingScope.REFERENCES)
    declared = Declaration(name, runs, timing, source, alias)
    declare(declared)

    def with_arguments(*args: P.args, **kwargs: P.kwargs) -> None:
        if declared.occurrence:
            raise TypeError(f"The schedule {name!r} has its arguments. Declare another for these.")
        occurrence = bind(args, kwargs)
        try:
            with suppress(SecretUnavailable):
                occurrence.check()
        except Exception as error:
            # A hint may name what its module defines further down. The system check looks again.
            if not isinstance(error.__cause__, NameError):
                declarations.pop(name, None)
                raise
        declared.occurrence = occurrence
        declarations.setdefault(name, declared)

    return with_arguments


def _timing(
    name: str, cron: object, every: object, timezone: object
) -> schedules.Every | schedules.Cron:
    if (cron is None) == (every is None):
        raise InvalidArguments(f"The schedule {name!r} takes exactly one of cron and every.")
    if cron is None and timezone is not None:
        raise InvalidArguments(f"The schedule {name!r} takes timezone only with cron.")
    _, stored = schedules.plan(after=None, at=None, every=every, cron=cron, timezone=timezone)
    return schedules.from_stored(str(stored))


def _operation(handle: OperationHandle[..., Any]) -> _Work:
    given = Target.of(trusted(handle))
    target = given._replace(reply_to=trusted(given.reply_to))
    _refuse_senseless(str(target), target._asdict())
    if target.operation.is_query:
        raise InvalidArguments(f"{target} is a query. A schedule runs an @operation or a task.")

    def check(args: Args, kwargs: Kwargs) -> None:
        target.operation.encode_arguments(args, kwargs)
        reply_target(target.reply_to, MessageReport, None)

    return str(target), lambda *arguments: Occurrence(
        partial(check, *arguments), partial(target.enqueue, *arguments)
    )


def _task(target: Any) -> _Work:
    # Asked before the import, which on Django 5.2 needs a package that the project may lack.
    if not hasattr(target, "get_backend"):
        raise InvalidArguments(
            f"A schedule runs a task, or an operation such as Billing.ref(id).renew, "
            f"but got {type(target).__name__}."
        )
    from django_actors.tasks import calls, options

    options.require_ours(target.get_backend(), "A schedule")
    given = options.options_of(target)
    _refuse_senseless(target.module_path, {**given._asdict(), "run_after": target.run_after})
    task = options.using(target, reply_to=trusted(given.reply_to)) if given.reply_to else target
    return task.module_path, lambda args, kwargs: Occurrence(
        partial(calls.check, task, args, kwargs), partial(task.enqueue, *args, **kwargs)
    )


def _refuse_senseless(runs: str, options: Mapping[str, object]) -> None:
    for option, why in _SENSELESS.items():
        if options.get(option) is not None:
            raise InvalidArguments(f"{runs} cannot be scheduled with {option}: {why}.")
