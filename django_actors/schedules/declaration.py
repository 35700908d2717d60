"""`django_actors.schedule()`, which declares work that is enqueued at set times.

This module checks a declaration and adds it to `registry/schedules.py`. It stores nothing. Each
time that a schedule comes due is an *occurrence*, and `scheduler.py` enqueues those.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, ParamSpec, Protocol

from django_actors.actors.handles import Args, Kwargs, OperationHandle, Target, reply_target
from django_actors.actors.reference import trusted
from django_actors.exceptions import InvalidArguments, SecretUnavailable
from django_actors.identifiers import exact_id
from django_actors.records import MessageReport
from django_actors.registry.introspection import Source
from django_actors.registry.schedules import Declaration, Occurrence, declarations, declare
from django_actors.routing import RoutingScope, routed_alias
from django_actors.timing import clock, schedules

P = ParamSpec("P")

#: The options of a send that make no sense on a schedule, each with the reason for its error.
_REFUSED_OPTIONS = {
    "idempotency_key": "every occurrence would count as a resend of the first",
    "run_after": "the schedule says when",
    "timeout": "nobody waits for it",
}

#: The name of the scheduled operation or task, and the function that binds its arguments.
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
    """Have workers enqueue an operation or task at set times. Call the result with its arguments.

    Declare the schedule in an `actors.py`, with either `cron` or `every`. It lasts for as long as
    the code declares it. A schedule is trusted, so no authorization hook is asked.
    """
    name = exact_id(name, "A schedule's name")
    timing = _parse_timing(name, cron, every, timezone)
    runs, bind = (
        _operation_work(target) if isinstance(target, OperationHandle) else _task_work(target)
    )
    source = Source.of(sys._getframe(1).f_globals.get("__name__", ""))
    actor = Target.of(target).actor if isinstance(target, OperationHandle) else None
    alias = (actor and actor.actor_database) or routed_alias(RoutingScope.REFERENCES)
    declared = Declaration(name, runs, _target_of(target), timing, source, alias)
    declare(declared)

    def with_arguments(*args: P.args, **kwargs: P.kwargs) -> None:
        if declared.occurrence:
            raise TypeError(f"The schedule {name!r} has its arguments. Declare another for these.")
        occurrence = bind(args, kwargs)
        try:
            # A process without the encryption key, such as a build step, must still be able to
            # import a schedule that has a secret among its arguments.
            with suppress(SecretUnavailable):
                occurrence.check()
        except Exception as error:
            # A `NameError` is let pass, because a type hint may name a class that its module
            # defines further down. A system check repeats this check once everything is imported.
            if not isinstance(error.__cause__, NameError):
                declarations.pop(name, None)
                raise
        declared.occurrence = occurrence
        # An earlier call with bad arguments has removed the declaration.
        declarations.setdefault(name, declared)

    return with_arguments


def _target_of(work: Any) -> dict[str, str]:
    """Return the `Declaration.target` of an operation's handle or of a task."""
    if not isinstance(work, OperationHandle):
        return {"task": work.module_path}
    target = Target.of(work)
    return {**target.bound.actor_address._asdict(), "operation": target.operation.name}


def _parse_timing(
    name: str, cron: object, every: object, timezone: object
) -> schedules.Every | schedules.Cron:
    if (cron is None) == (every is None):
        raise InvalidArguments(f"The schedule {name!r} takes exactly one of cron and every.")
    if cron is None and timezone is not None:
        raise InvalidArguments(f"The schedule {name!r} takes timezone only with cron.")
    _, stored = schedules.plan(after=None, at=None, every=every, cron=cron, timezone=timezone)
    return schedules.from_stored(str(stored))


def _operation_work(handle: OperationHandle[..., Any]) -> _Work:
    """Check that the operation can be scheduled, and make it and its `reply_to` trusted."""
    given = Target.of(trusted(handle))
    target = given._replace(reply_to=trusted(given.reply_to))
    _refuse_options(str(target), target._asdict())
    if target.operation.is_query:
        raise InvalidArguments(f"{target} is a query. A schedule runs an @operation or a task.")

    def check(args: Args, kwargs: Kwargs) -> None:
        target.operation.encode_arguments(args, kwargs)
        reply_target(target.reply_to, MessageReport, None)

    def bind(args: Args, kwargs: Kwargs) -> Occurrence:
        return Occurrence(partial(check, args, kwargs), partial(target.enqueue, args, kwargs))

    return str(target), bind


def _task_work(target: Any) -> _Work:
    """Check that the target is a task that can be scheduled, and make its `reply_to` trusted."""
    # This test comes before the import, which on Django 5.2 needs a package that may be missing.
    if not hasattr(target, "get_backend"):
        raise InvalidArguments(
            f"A schedule runs a task, or an operation such as Billing.ref(id).renew, "
            f"but got {type(target).__name__}."
        )
    from django_actors.tasks import calls

    calls.require_our_backend(target.get_backend(), "A schedule")
    given = calls.options_of(target)
    _refuse_options(target.module_path, {**given._asdict(), "run_after": target.run_after})
    if isinstance(given.expires_at, datetime):
        raise InvalidArguments(
            f"{target.module_path} cannot be scheduled with a fixed time as expires_at: later "
            "occurrences would have expired. Give a duration, such as '5m'."
        )
    task = calls.using(target, reply_to=trusted(given.reply_to)) if given.reply_to else target

    def bind(args: Args, kwargs: Kwargs) -> Occurrence:
        return Occurrence(
            partial(calls.check_call, task, args, kwargs), partial(task.enqueue, *args, **kwargs)
        )

    return task.module_path, bind


def _refuse_options(runs: str, options: Mapping[str, object]) -> None:
    for option, why in _REFUSED_OPTIONS.items():
        if options.get(option) is not None:
            raise InvalidArguments(f"{runs} cannot be scheduled with {option}: {why}.")
