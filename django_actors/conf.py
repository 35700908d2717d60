"""Read and validate the `DJANGO_ACTORS` setting.

The library reads `settings.CALL_TIMEOUT` and so on from this module. `Settings` lists each key with
its parser and default, and `docs/reference/settings.md` says what each key means. A bad value
raises `ImproperlyConfigured` when it is read.
"""

import ipaddress
import re
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from inspect import iscoroutinefunction
from typing import Any, Generic, TypeVar

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.functional import empty
from django.utils.module_loading import import_string

from django_actors import keyring
from django_actors.carriers import Carrier
from django_actors.timing import clock

T = TypeVar("T")
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

KIB = 1024
MIB = 1024 * KIB
#: The upper limit for each setting that is a time-out, a backoff or an interval.
LONGEST_WAIT = timedelta(days=7)
MAX_CARRIERS = 32
MAX_DATABASES = 1000

_CARRIER_NAME = re.compile(r"[\w .:-]{1,100}", re.ASCII)
#: Django's `settings` is a lazy object. Its `__dict__` has the real settings under `_wrapped`.
_lazy_attributes = vars(django_settings)


class Setting(Generic[T]):
    """A descriptor for one key of `DJANGO_ACTORS`.

    The key is looked up on every access, so that `override_settings` works. Its value is parsed
    again only when it is a different object from the last time.
    """

    def __init__(self, parse: Callable[[Any], T], default: object) -> None:
        self.parse = parse
        self.default = default
        self.parsed: tuple[object, T] | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> T:
        # Every actor call reads several settings. Reading through the lazy object is slow, most of
        # all for a missing name, so that is done only until it has loaded the real settings.
        source = _lazy_attributes.get("_wrapped", empty)
        if source is empty:
            source = django_settings
        # The dictionary is not put in a local variable, because an error report would then show
        # the encryption keys in it.
        given = getattr(source, "DJANGO_ACTORS", {}).get(self.name, self.default)
        parsed = self.parsed
        if parsed is None or parsed[0] is not given:
            try:
                parsed = self.parsed = given, self.parse(given)
            except (ImportError, TypeError, ValueError) as error:
                raise ImproperlyConfigured(f'DJANGO_ACTORS["{self.name}"]: {error}') from error
        return parsed[1]


def _function(value: object) -> Callable[[Any], Any] | None:
    """Parse an optional hook, which is a synchronous function or its dotted path."""
    if value is None:
        return None
    function = import_string(value.strip()) if isinstance(value, str) else value
    if not callable(function) or iscoroutinefunction(function):
        raise TypeError(f"expected a synchronous function or its dotted path, got {value!r}.")
    return function  # type: ignore[no-any-return]


def _integer(least: int, most: int) -> Callable[[object], int]:
    """Return a parser for a whole number in an inclusive range."""

    def parse(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"expected a whole number from {least:,} to {most:,}, got {value!r}.")
        return value

    return parse


def _seconds(value: object) -> float:
    seconds = clock.duration(value, "the value").total_seconds()
    if not 0 < seconds <= LONGEST_WAIT.total_seconds():
        raise ValueError(f"expected more than zero and at most 7 days, got {value!r}.")
    return seconds


def _retention(value: object) -> timedelta:
    return clock.age(value, "the value")


def _optional_retention(value: object) -> timedelta | None:
    return None if value is None else _retention(value)


def _networks(value: object) -> tuple[Network, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f'expected a list such as ["10.1.0.0/16"], got {value!r}.')
    return tuple(ipaddress.ip_network(str(network).strip()) for network in value)


def _carriers(value: object) -> tuple[Carrier, ...]:
    """Parse `CARRY`: carriers, carrier classes or dotted paths, which must have distinct names."""
    if not isinstance(value, list | tuple):
        raise TypeError(f"expected a list of carriers or their dotted paths, got {value!r}.")
    if len(value) > MAX_CARRIERS:
        raise ValueError(f"expected at most {MAX_CARRIERS} carriers, got {len(value)}.")
    found: dict[str, Carrier] = {}
    for entry in value:
        carrier = import_string(entry.strip()) if isinstance(entry, str) else entry
        if isinstance(carrier, type) and issubclass(carrier, Carrier):
            carrier = carrier()
        if not isinstance(carrier, Carrier):
            raise TypeError(f"{entry!r} is {type(carrier).__name__}, expected a Carrier.")
        name = getattr(carrier, "name", None)
        if not isinstance(name, str) or not _CARRIER_NAME.fullmatch(name):
            raise ValueError(
                f"{entry!r} has the name {name!r}, expected 1 to 100 letters, digits, spaces "
                "or '_.:-'."
            )
        if name in found:
            raise ValueError(f"two carriers have the name {name!r}. The second is {entry!r}.")
        found[name] = carrier
    return tuple(found.values())


def _aliases(value: object) -> tuple[str, ...]:
    """Parse `DATABASES`, dropping repeated aliases. The result is empty if the key is not set."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple) or not 1 <= len(value) <= MAX_DATABASES:
        raise TypeError(f"expected a list of 1 to {MAX_DATABASES} aliases, got {value!r}.")
    for alias in value:
        if alias not in django_settings.DATABASES:
            known = ", ".join(django_settings.DATABASES)
            raise ValueError(f"{alias!r} is not in Django's DATABASES, which has {known}.")
    return tuple(dict.fromkeys(value))


def _telemetry(value: object) -> bool:
    """Parse `TELEMETRY`, and check that OpenTelemetry is installed if the value is True."""
    if not isinstance(value, bool):
        raise TypeError(f"expected True or False, got {value!r}.")
    try:
        return value and bool(import_module("opentelemetry.trace"))
    except ImportError:
        raise ImportError('it needs the extra: pip install "django-actors[otel]".') from None


class Settings:
    """Every key of `DJANGO_ACTORS`. Those parsed by `_seconds` are read as a float of seconds."""

    DATABASES = Setting(_aliases, None)

    AUTHORIZE_MESSAGE = Setting(_function, None)
    AUTHORIZE_QUERY = Setting(_function, None)
    AUTHORIZE_DESTROY = Setting(_function, None)
    AUTHORIZE_ADMINISTRATION = Setting(_function, "django_actors.authorization.shell_or_staff")

    MAX_PAYLOAD_BYTES = Setting(_integer(1, 256 * MIB), MIB)
    MAX_STATE_BYTES = Setting(_integer(1, 256 * MIB), 5 * MIB)
    RETAINED_IDEMPOTENCY_KEYS = Setting(_integer(0, 100_000), 64)
    RETAINED_IDEMPOTENCY_BYTES = Setting(_integer(0, 16 * MIB), 16 * KIB)

    MAX_STREAMS = Setting(_integer(0, 100_000), 5000)

    CALL_TIMEOUT = Setting(_seconds, 5)
    TURN_TIMEOUT = Setting(_seconds, 30)
    RETRY_BACKOFF = Setting(_seconds, 1)
    MAX_RETRY_BACKOFF = Setting(_seconds, 300)
    CLAIM_TTL = Setting(_seconds, 30)
    POLL_INTERVAL = Setting(_seconds, 0.5)

    MESSAGE_RETENTION = Setting(_retention, timedelta(days=30))
    DELIVERY_RETENTION = Setting(_retention, timedelta(days=30))
    DEAD_RETENTION = Setting(_retention, timedelta(days=180))
    KEY_RETENTION = Setting(_optional_retention, None)

    CARRY = Setting(_carriers, ())
    TELEMETRY = Setting(_telemetry, False)
    ENCRYPTION_KEYS = Setting(keyring.parse, ())

    WEBHOOK_ENDPOINT = Setting(_function, None)
    WEBHOOK_ALLOWED_NETWORKS = Setting(_networks, ())


settings = Settings()
NAMES = tuple(name for name in vars(Settings) if name.isupper())


def call_timeout(timeout: clock.Duration | None) -> float:
    """Return a caller's `timeout` argument in seconds, with `CALL_TIMEOUT` as the default."""
    if timeout is None:
        return settings.CALL_TIMEOUT
    return clock.duration(timeout, "timeout").total_seconds()
