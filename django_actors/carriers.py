"""Carriers, which take a value such as the tenant from a sender to where its work runs.

A message or a delivery often runs later, in a worker, where the sender's context variables and
thread-local state are gone. A carrier captures one such value when the work is sent, and restores
it around each attempt. List carriers in ``DJANGO_ACTORS["CARRY"]``. `carried.py` calls them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone, translation

__all__ = ["Carrier", "language", "time_zone", "variable"]


class Carrier(ABC):
    """The base class for carriers. Subclass it, and list an instance in the setting `CARRY`."""

    #: The key under which values are stored: 1 to 100 letters, digits, spaces or ``_.:-``.
    name: str
    #: Whether the value names a tenant. Work then never runs without the value, and is never put
    #: in one digest with work that has another value.
    isolates: bool = False

    @abstractmethod
    def capture(self) -> Any:
        """Return the sender's present value as plain JSON, or None if there is nothing to carry."""

    @abstractmethod
    def restore(self, value: Any) -> AbstractContextManager[object]:
        """Return a context manager that applies the value around an attempt at the work.

        `value` is None if the work has no value for this carrier.
        """


class _Variable(Carrier):
    """Carries the value of a context variable."""

    def __init__(self, var: ContextVar[Any], name: str, isolates: bool) -> None:
        self.var, self.name, self.isolates = var, name, isolates

    def capture(self) -> Any:
        return self.var.get(None)

    def restore(self, value: Any) -> AbstractContextManager[object]:
        return nullcontext() if value is None else self._set_to(value)

    @contextmanager
    def _set_to(self, value: Any) -> Iterator[None]:
        token = self.var.set(value)
        try:
            yield
        finally:
            self.var.reset(token)


def variable(var: ContextVar[Any], *, isolates: bool = False, name: str | None = None) -> Carrier:
    """Return a carrier for a context variable that holds plain JSON.

    The carrier's name is by default the variable's.
    """
    given: object = var
    if not isinstance(given, ContextVar):
        raise TypeError(f"variable() takes a contextvars.ContextVar, got {type(var).__name__}.")
    return _Variable(var, var.name if name is None else name, isolates)


class _Language(Carrier):
    name = "language"

    def capture(self) -> str | None:
        return translation.get_language()

    def restore(self, value: str | None) -> AbstractContextManager[object]:
        return nullcontext() if value is None else translation.override(value)


class _TimeZone(Carrier):
    name = "time_zone"

    def capture(self) -> str | int:
        """Return the current zone's name or, if it has none, its offset in minutes."""
        zone = timezone.get_current_timezone()
        offset = datetime.now(zone).utcoffset() or timedelta()
        return getattr(zone, "key", None) or offset // timedelta(minutes=1)

    def restore(self, value: str | int | None) -> AbstractContextManager[object]:
        if value is None:
            return nullcontext()
        zone = timezone.get_fixed_timezone(value) if isinstance(value, int) else value
        return timezone.override(zone)


#: Carries Django's active language.
language: Carrier = _Language()

#: Carries Django's current time zone.
time_zone: Carrier = _TimeZone()
