"""The built-in channels, `email` and `webhook`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from django_actors import clock
from django_actors.channels import email, webhook
from django_actors.exceptions import InvalidPayload
from django_actors.reference.handles import attempts_limit
from django_actors.registry import Channel, channels, get_channel
from django_actors.registry.channels import RetryPolicy

__all__ = ["configure", "register_built_in"]

MAX_CONCURRENCY = 256


def register_built_in() -> None:
    """Register `email` and `webhook`, unless a channel has the name already."""
    for channel in (
        Channel(
            "email",
            email.send,
            RetryPolicy(),
            timeout=60,
            concurrency=4,
            check=email.check,
            send_digest=email.send_digest,
            built_in=True,
        ),
        Channel(
            "webhook",
            webhook.send,
            RetryPolicy(),
            timeout=20,
            concurrency=8,
            check=webhook.check,
            built_in=True,
        ),
    ):
        channels.setdefault(channel.name, channel)


def configure(
    name: str,
    *,
    max_attempts: int | None = None,
    backoff: clock.Duration | Callable[[int], clock.Duration] | None = None,
    timeout: clock.Duration | None = None,
    concurrency: int | None = None,
) -> None:
    """Change a channel's options, from an `actors.py`. They mean what they do to `outbox.channel`.

    A built-in channel breaks off a send after three quarters of its `timeout`.
    """
    channel = get_channel(name)
    retries = channel.retries
    if max_attempts is not None:
        retries = replace(retries, max_attempts=attempts_limit(max_attempts))
    if backoff is not None:
        wait = backoff if callable(backoff) else clock.duration(backoff, "backoff").total_seconds()
        retries = replace(retries, backoff=wait)
    seconds = clock.duration(channel.timeout if timeout is None else timeout, "timeout")
    if not seconds:
        raise InvalidPayload("timeout must be more than zero.")
    if concurrency is None:
        concurrency = channel.concurrency
    if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidPayload(f"concurrency is {concurrency!r}, expected 1 to {MAX_CONCURRENCY}.")
    channels[name] = replace(
        channel, retries=retries, timeout=seconds.total_seconds(), concurrency=concurrency
    )
