"""The registry of channels, and the one definition of a channel's options.

A delivery is a stored request to do something slow or external, and a channel is the named function
that does it. `outbox.channel` registers a project's channels, `channels/__init__.py` the built-in
ones, and `tasks/backend.py` one for each task queue. The deliveries engine and the worker look a
channel up by the name that a delivery stores.

The end of this module registers the task queues of the setting `TASKS`. That code is not in the
package `tasks`, which on Django 5.2 needs a dependency that a project may lack.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_actors.exceptions import InvalidPayload, UnknownChannel
from django_actors.identifiers import count
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery, Digest
from django_actors.registry.introspection import Source
from django_actors.registry.payloads import Conversion
from django_actors.sizes import memory_size
from django_actors.timing import clock
from django_actors.timing.backoff import backoff
from django_actors.timing.rates import Rate

#: The highest `concurrency` of a plain function, each of whose sends takes a thread or a process.
MAX_THREADS = 256
#: The highest `concurrency` of an `async def` function.
MAX_ASYNC_CONCURRENCY = 10_000
#: In seconds, the wait at which a backoff stops doubling.
LONGEST_BACKOFF = 4 * 3600.0

#: The first wait before a retry, or a function from the number of attempts so far to the wait.
Backoff = clock.Duration | Callable[[int], clock.Duration]
#: Where a worker runs a plain function: in a child process, or on a thread of its own process.
Executor = Literal["process", "thread"]
DigestFunction = TypeVar("DigestFunction", bound=Callable[[Digest], Any])
#: Takes an option's value and name. It returns the value to keep, or raises `InvalidPayload`.
_Parser = Callable[[Any, str], Any]


class CodeMissing(Exception):
    """This process cannot load a delivery's code. The delivery waits for a process that can."""


class Limits(NamedTuple):
    """The options of a channel that are enforced across all workers together."""

    rate: Rate | None = None
    rate_per_key: Rate | None = None
    max_in_flight: int | None = None

    @property
    def rates(self) -> list[Rate]:
        """The rate limits that are set: none, one or both."""
        return [rate for rate in (self.rate, self.rate_per_key) if rate]


def _parsed_by(parse: _Parser, *, if_async: _Parser | None = None) -> dict[str, _Parser]:
    """Return an option's field metadata: its parser, and any other parser for async channels."""
    return {"parse": parse, "parse_if_async": if_async or parse}


def _parse_backoff(value: object, name: str) -> object:
    return value if callable(value) else clock.duration(value, name).total_seconds()


def _parse_timeout(value: object, name: str) -> float:
    seconds = math.inf if value is None else clock.duration(value, name).total_seconds()
    if not seconds:
        raise InvalidPayload(f"{name} must be more than zero, or None for no limit.")
    return seconds


def _parse_executor(value: object, name: str) -> str:
    executor = value.strip().lower() if isinstance(value, str) else value
    if executor not in get_args(Executor):
        raise InvalidPayload(f"{name} is {value!r}, expected 'process' or 'thread'.")
    return str(executor)


@dataclass(eq=False, kw_only=True)
class ChannelOptions:
    """The options that a project can give a channel or a task queue, with their defaults.

    To add an option, add a field here, and a keyword to the public signatures: `outbox.channel`,
    `channels.configure` and `channels.copy`. Task queues accept every field by themselves. An
    option that is enforced across workers also belongs in `Limits`.
    """

    #: Attempts before a delivery is dead. With the default backoff, 18 take about a day.
    max_attempts: int = field(default=18, metadata=_parsed_by(count))
    #: The seconds before the first retry, which then double. Or a function, as in `Backoff`.
    backoff: float | Callable[[int], Any] = field(default=10, metadata=_parsed_by(_parse_backoff))
    #: The seconds that one send may take. A project's None, for no limit, is infinity here.
    timeout: float = field(default=300, metadata=_parsed_by(_parse_timeout))
    #: How many sends one worker runs at once.
    concurrency: int = field(
        default=4,
        metadata=_parsed_by(
            partial(count, most=MAX_THREADS), if_async=partial(count, most=MAX_ASYNC_CONCURRENCY)
        ),
    )
    executor: Executor = field(default="thread", metadata=_parsed_by(_parse_executor))
    #: The bytes of memory at which a child process is killed.
    max_memory: int | None = field(default=None, metadata=_parsed_by(memory_size))
    #: How many sends a child process runs before another replaces it.
    max_runs_per_process: int | None = field(default=None, metadata=_parsed_by(count))
    #: How often a send may start, across all workers.
    rate: Rate | None = field(default=None, metadata=_parsed_by(Rate.parse))
    #: How often a send may start for one fairness key, across all workers.
    rate_per_key: Rate | None = field(default=None, metadata=_parsed_by(Rate.parse))
    #: How many sends may run at once, across all workers.
    max_in_flight: int | None = field(default=None, metadata=_parsed_by(count))

    def __post_init__(self) -> None:
        #: The options that every claim must check, grouped for the deliveries engine.
        self.limits = Limits(**{name: getattr(self, name) for name in Limits._fields})

    @property
    def timeout_error(self) -> str:
        """The error text for a send that has outlasted `timeout`."""
        return f"The send did not end within {self.timeout:g} s."

    def wait_before_retry(self, attempts: int, channel: str) -> timedelta:
        """Return how long a delivery on the named channel waits after this many failed attempts.

        If the project's backoff function fails, that is logged and the default backoff is used.
        """
        if not callable(self.backoff):
            longest = max(self.backoff, LONGEST_BACKOFF)
            return timedelta(seconds=backoff(attempts, self.backoff, longest))
        try:
            return clock.duration(self.backoff(attempts), "backoff")
        except Exception:
            logger.exception("The backoff of channel %s failed; the default applies.", channel)
            return _DEFAULT_OPTIONS.wait_before_retry(attempts, channel)


OPTION_NAMES = tuple(option.name for option in fields(ChannelOptions))
_DEFAULT_OPTIONS = ChannelOptions()


def options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the channel options out of the `locals()` of a function that takes them all."""
    return {name: arguments[name] for name in OPTION_NAMES}


def parse_options(given: Mapping[str, Any], *, is_async: bool) -> dict[str, Any]:
    """Validate a project's options, and return them as values for the fields of `ChannelOptions`.

    An option that is None counts as not given, except that a `timeout` of None means no limit.
    `...` always counts as not given. `is_async` is True for an `async def` channel.
    """
    parsed = {}
    for option in fields(ChannelOptions):
        value = given.get(option.name, ...)
        if value is not ... and (value is not None or option.name == "timeout"):
            parse = option.metadata["parse_if_async" if is_async else "parse"]
            parsed[option.name] = parse(value, option.name)
    return parsed


@dataclass(eq=False)
class Channel(ChannelOptions):
    """A function that sends deliveries, with its options. Calling the channel calls `send`."""

    name: str
    send: Callable[[ClaimedDelivery], Any]
    #: Called at each enqueue with the recipient and the payload. It raises to refuse them.
    check: Callable[[str, Any], None] | None = None
    #: Sends a digest: several deliveries with one recipient and `digest_key` that go out as one.
    send_digest: Callable[[Digest], Any] | None = None
    #: Whether this is the library's `email` or `webhook` channel, or a copy of either.
    built_in: bool = False
    #: Whether its recipients and payloads have the form of the built-in `email` channel's.
    sends_mail: bool = False
    #: The project's module that registered the channel. None if the library did.
    source: Source | None = None
    #: Set if `outbox.enqueue` must refuse the channel, as it does a task queue. The text goes into
    #: the error, and says what to do instead.
    reserved: str | None = None
    #: Called before each send, to import its code. It returns the options that hold for that send,
    #: or raises `CodeMissing`. Only a task queue has one, since its deliveries name their function.
    load: Callable[[ClaimedDelivery], ChannelOptions] | None = None
    #: Converts payloads and results. If none is given, they are plain JSON.
    conversion: Conversion = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.send):
            raise TypeError(f"Channel {self.name!r} needs a function, but got {self.send!r}.")
        self.conversion = self.conversion or Conversion(self.name)
        self.is_async = is_async(self.send)
        if self.is_async and self.executor == "process":
            raise InvalidPayload(
                f"Channel {self.name!r} is an `async def`, which runs on the worker's event loop, "
                "so its executor cannot be 'process'. Make it a plain function."
            )
        for option in "max_memory", "max_runs_per_process":
            if getattr(self, option) and self.executor != "process":
                raise InvalidPayload(
                    f"{option} limits a child process, so channel {self.name!r} needs "
                    "executor='process'."
                )

    def __call__(self, delivery: ClaimedDelivery) -> Any:
        return self.send(delivery)

    def digest(self, function: DigestFunction) -> DigestFunction:
        """Register the function that sends this channel's digests."""
        if not callable(function) or is_async(function) != self.is_async:
            kind = "an `async def`" if self.is_async else "a plain `def`"
            raise TypeError(f"Channel {self.name!r} is {kind}, so its digests need {kind} too.")
        self.send_digest = function
        return function

    @property
    def refuses_digests(self) -> bool:
        """Whether an enqueue with a `digest_key` is an error on this channel.

        Only the library's own channels refuse. A project's channel may have its digest function in
        another process, such as a worker with newer code.
        """
        return self.send_digest is None and (self.built_in or self.reserved is not None)

    def with_options(self, **options: Any) -> Self:
        """Return a copy with these options validated and applied, as by `parse_options`."""
        if unknown := [name for name in options if name not in OPTION_NAMES]:
            raise TypeError(
                f"Channel.with_options() got an unexpected keyword argument {unknown[0]!r}"
            )
        return replace(self, **parse_options(options, is_async=self.is_async))


def is_async(function: object) -> bool:
    """Whether this is an `async def` function, or an object whose `__call__` is one."""
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


#: Every channel of this process, by name.
channels: dict[str, Channel] = {}


def get_channel(name: str) -> Channel:
    """Return the channel of this name, or raise `UnknownChannel` with advice."""
    if isinstance(name, str) and name in channels:
        return channels[name]
    close = get_close_matches(str(name).strip().lower(), channels, n=1)
    advice = (
        f"Did you mean {close[0]!r}?"
        if close
        else "Register it with @outbox.channel in an installed app's actors.py."
    )
    raise UnknownChannel(f"There is no channel {name!r}. {advice}")


def register(channel: Channel) -> None:
    """Add a project's channel to the registry, or raise `TypeError` if its name is taken.

    A project's own function may replace the built-in `email` or `webhook`, and a reloaded module
    may replace the channels that it registered before.
    """
    if earlier := channels.get(channel.name):
        replaces_built_in = earlier.built_in and earlier.source is None and not channel.built_in
        is_reload = channel.source is not None and channel.source.is_reload_of(earlier.source)
        if not (replaces_built_in or is_reload):
            raise TypeError(f"The channel {channel.name!r} is already registered.")
    channels[channel.name] = channel


# The functions below also accept a name that is not registered, because a process may call
# `Delivery.objects.claim` and `outbox.ack` for a channel whose function it does not have.


def options_of_channel(name: str) -> ChannelOptions:
    """Return the options of the channel, or the defaults if it is not registered."""
    return channels.get(name, _DEFAULT_OPTIONS)


def backoff_of(channel: str, attempts: int) -> timedelta:
    """Return how long a delivery waits for its retry after this many attempts."""
    return options_of_channel(channel).wait_before_retry(attempts, channel)


def limits_of(name: str) -> Limits:
    """Return the channel's limits. A channel that is not registered has none."""
    return options_of_channel(name).limits


def conversion_of(name: str) -> Conversion:
    """Return the channel's conversion, which is plain JSON if the channel is not registered."""
    return channels[name].conversion if name in channels else Conversion(name)


#: The channel of the task queue `emails` is named `task:emails`.
TASK_CHANNEL_PREFIX = "task:"
_TASK_BACKEND = "django_actors.tasks.Backend"


def is_task_queue(name: str) -> bool:
    """Whether a channel is a task queue, and not a project's channel with a similar name."""
    return (
        name.startswith(TASK_CHANNEL_PREFIX) and name in channels and bool(channels[name].reserved)
    )


def register_task_queues() -> None:
    """Replace the task queues' channels with the channels that the setting `TASKS` describes.

    It runs at start-up, so that a worker knows the queues before any task has been imported.
    """
    for name in [name for name in channels if is_task_queue(name)]:
        del channels[name]
    # Before Django 6, a project may have a setting of this name for something else.
    entries = getattr(settings, "TASKS", None)
    if not isinstance(entries, dict):
        return
    for alias, params in entries.items():
        is_ours = isinstance(params, dict) and params.get("BACKEND") == _TASK_BACKEND
        # Start-up must not fail here. Django reports another package's backend that cannot load,
        # and the system check E010 reports bad options of this library's backend.
        with suppress(ImproperlyConfigured if is_ours else Exception):
            backend = import_string(params["BACKEND"])
            if hasattr(backend, "register_queues"):
                backend(alias, params).register_queues()


@receiver(setting_changed)
def _follow_tasks_setting(setting: str, **kwargs: Any) -> None:
    """Register the task queues again when a test overrides `TASKS`."""
    if setting == "TASKS":
        register_task_queues()
