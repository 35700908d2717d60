"""Channels, by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from django_actors.exceptions import InvalidPayload, UnknownChannel
from django_actors.identifiers import count
from django_actors.records import ClaimedDelivery, Digest
from django_actors.registry.sources import Source
from django_actors.timing import clock
from django_actors.timing.backoff import backoff

MAX_CONCURRENCY = 256

Backoff = clock.Duration | Callable[[int], clock.Duration]
DigestFunction = TypeVar("DigestFunction", bound=Callable[[Digest], Any])


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """The default waits add up to about a day: 10 s, 20 s, 40 s and so on, up to 4 hours."""

    max_attempts: int = 18
    backoff: float | Callable[[int], Any] = 10.0
    longest_backoff: float = 4 * 3600.0

    def wait(self, attempts: int) -> Any:
        if callable(self.backoff):
            return self.backoff(attempts)
        return backoff(attempts, self.backoff, max(self.backoff, self.longest_backoff))


@dataclass(eq=False)
class Channel:
    """A function that sends deliveries. Calling the channel calls the function."""

    name: str
    send: Callable[[ClaimedDelivery], Any]
    retries: RetryPolicy = field(default_factory=RetryPolicy)
    timeout: float = 300
    concurrency: int = 4
    check: Callable[[str, Any], None] | None = None
    send_digest: Callable[[Digest], Any] | None = None
    built_in: bool = False
    source: Source | None = None

    def __post_init__(self) -> None:
        self._require_synchronous(self.send)

    def __call__(self, delivery: ClaimedDelivery) -> Any:
        return self.send(delivery)

    def digest(self, function: DigestFunction) -> DigestFunction:
        """Register the function that sends this channel's digests."""
        self._require_synchronous(function)
        self.send_digest = function
        return function

    def with_options(
        self,
        max_attempts: int | None,
        backoff: Backoff | None,
        timeout: clock.Duration | None,
        concurrency: int | None,
    ) -> Channel:
        """A copy, with those options that are not None checked and applied."""
        retries, channel = self.retries, replace(self)
        if max_attempts is not None:
            retries = replace(retries, max_attempts=count(max_attempts, "max_attempts"))
        if callable(backoff):
            retries = replace(retries, backoff=backoff)
        elif backoff is not None:
            retries = replace(retries, backoff=clock.duration(backoff, "backoff").total_seconds())
        if timeout is not None:
            channel.timeout = clock.duration(timeout, "timeout").total_seconds()
            if not channel.timeout:
                raise InvalidPayload("timeout must be more than zero.")
        if concurrency is not None:
            channel.concurrency = count(concurrency, "concurrency", MAX_CONCURRENCY)
        channel.retries = retries
        return channel

    def _require_synchronous(self, function: object) -> None:
        if not callable(function) or iscoroutinefunction(function):
            raise TypeError(
                f"Channel {self.name!r} needs a plain `def`. "
                "Inside it, asgiref.sync.async_to_sync runs async code."
            )


channels: dict[str, Channel] = {}


def get_channel(name: str) -> Channel:
    if isinstance(name, str) and name in channels:
        return channels[name]
    close = get_close_matches(str(name).strip().lower(), channels, n=1)
    advice = (
        f"Did you mean {close[0]!r}?"
        if close
        else "Register it with @outbox.channel in an installed app's actors.py."
    )
    raise UnknownChannel(f"There is no channel {name!r}. {advice}")


def retry_policy(name: str) -> RetryPolicy:
    """A process may claim and ack by hand on a channel that it has no function for."""
    return channels[name].retries if name in channels else RetryPolicy()
