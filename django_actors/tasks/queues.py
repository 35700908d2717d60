"""Reads one entry of `TASKS` into a channel for each of its queues."""

from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import stored_name
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import Channel, RetryPolicy
from django_actors.registry.queues import PREFIX
from django_actors.tasks.framework import base

OPTIONS = (
    "max_attempts",
    "backoff",
    "timeout",
    "concurrency",
    "rate",
    "rate_per_key",
    "max_in_flight",
)
_ADVICE = "It is a task queue. Call the task's enqueue() instead."


def read(
    alias: str, params: Mapping[str, Any], send: Callable[[ClaimedDelivery], Any]
) -> Iterator[tuple[Channel, bool]]:
    """Each channel, and whether this entry gives it options. Raises `ImproperlyConfigured`."""
    place = f"TASKS[{alias!r}]"
    listed = params.get("QUEUES", [base.DEFAULT_TASK_QUEUE_NAME])
    if isinstance(listed, str) or not all(isinstance(name, str) for name in listed):
        raise ImproperlyConfigured(f"{place}['QUEUES'] is {listed!r}, expected a list of names.")
    given = _options_by_queue(alias, params, listed)
    for queue in listed or dict.fromkeys([base.DEFAULT_TASK_QUEUE_NAME, *given]):
        options = _dict(given.get(queue, {}), f"{place}, queue {queue!r},", OPTIONS)
        _require_agreement(alias, params, queue, options)
        try:
            name = stored_name(f"{PREFIX}{queue}", "its channel's name")
            channel = Channel(name, send, RetryPolicy(max_attempts=1), reserved=_ADVICE)
            yield channel.with_options(**options), bool(options)
        except InvalidPayload as error:
            raise ImproperlyConfigured(f"{place}, queue {queue!r}: {error}") from None


def _options_by_queue(
    alias: str, params: Mapping[str, Any], listed: Collection[str] = ()
) -> Mapping[str, Any]:
    place = f"TASKS[{alias!r}]['OPTIONS']"
    given = _dict(params.get("OPTIONS", {}), place, ["queues"]).get("queues", {})
    return _dict(given, f"{place}['queues']", listed)


def _dict(value: object, place: str, known: Collection[str]) -> Mapping[str, Any]:
    """With nothing `known`, any key will do."""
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
    for other, entry in getattr(settings, "TASKS", {}).items() if options else ():
        if other == alias:
            return
        is_ours = entry.get("BACKEND") == params.get("BACKEND")
        if is_ours and _options_by_queue(other, entry).get(queue, {}) not in ({}, options):
            raise ImproperlyConfigured(
                f"TASKS[{other!r}] and TASKS[{alias!r}] give different options to the queue "
                f"{queue!r}, which is one channel. Give them once, or rename one queue."
            )
