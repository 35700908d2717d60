"""The built-in channels, `email` and `webhook`."""

from collections.abc import Callable

from django_actors.channels import email, webhook
from django_actors.registry import Channel, channels, get_channel
from django_actors.registry.channels import RetryPolicy
from django_actors.timing import clock

__all__ = ["configure"]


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
    # In place, since the project holds this object and may yet register its digest function on it.
    vars(channel).update(vars(channel.with_options(max_attempts, backoff, timeout, concurrency)))
