"""The built-in channels, `email` and `webhook`, and the functions that adjust any channel.

A channel is a named function that sends deliveries, which are stored requests to do something slow
or external. A project declares its own channels with `outbox.channel`, and calls `configure` or
`copy` from an `actors.py`. The options are defined in `registry/channels.py`.
"""

import sys
from dataclasses import replace
from types import EllipsisType
from typing import TypedDict, Unpack

from django_actors.channels import email, webhook
from django_actors.exceptions import InvalidArguments
from django_actors.identifiers import stored_name
from django_actors.registry import Channel, channels, get_channel
from django_actors.registry.channels import Backoff, Executor, options_among, register
from django_actors.registry.introspection import Source
from django_actors.timing import clock

__all__ = ["configure", "copy"]


def register_built_in() -> None:
    """Register `email` and `webhook` at start-up, unless a project's channel has that name."""
    for channel in (
        Channel(
            "email",
            email.send,
            timeout=60,
            concurrency=4,
            check=email.check,
            send_digest=email.send_digest,
            built_in=True,
            sends_mail=True,
        ),
        Channel(
            "webhook",
            webhook.send,
            timeout=20,
            concurrency=8,
            check=webhook.check,
            built_in=True,
        ),
    ):
        channels.setdefault(channel.name, channel)


class _CopyOptions(TypedDict, total=False):
    """The keywords of `copy`, for type checkers."""

    max_attempts: int | None
    backoff: Backoff | None
    timeout: clock.Duration | None
    concurrency: int | None
    executor: Executor | None
    max_memory: str | int | None
    max_runs_per_process: int | None
    rate: str | None
    rate_per_key: str | None
    max_in_flight: int | None


def configure(
    name: str,
    *,
    max_attempts: int | None = None,
    backoff: Backoff | None = None,
    timeout: clock.Duration | EllipsisType | None = ...,
    concurrency: int | None = None,
    executor: Executor | None = None,
    max_memory: str | int | None = None,
    max_runs_per_process: int | None = None,
    rate: str | None = None,
    rate_per_key: str | None = None,
    max_in_flight: int | None = None,
) -> None:
    """Change a channel's options. Call it from an `actors.py`.

    `outbox.channel` explains the options, and one that is left out stays as it is. A `timeout` of
    None means no limit. A built-in channel breaks off a send after three quarters of its `timeout`.
    """
    channel = get_channel(name)
    changed = channel.with_options(**options_among(locals()))
    # The registered object is changed in place, because the project holds that object and may
    # still register its digest function on it.
    vars(channel).update(vars(changed))


def copy(name: str, new_name: str, **options: Unpack[_CopyOptions]) -> None:
    """Register a channel's function under a second name, with a queue and limits of its own.

    The copy starts with the original's present options. `options` are the keywords of `configure`.
    """
    original, new_name = get_channel(name), stored_name(new_name, "A channel's name")
    if original.reserved:
        raise InvalidArguments(f"Channel {name!r} cannot be copied. {original.reserved}")
    source = Source.of(sys._getframe(1).f_globals.get("__name__", ""))
    register(replace(original, name=new_name, source=source).with_options(**options))
