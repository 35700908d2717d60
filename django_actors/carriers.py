"""Carriers take a value, such as the tenant or the language, from a sender to where its work runs.

List them in ``DJANGO_ACTORS["CARRY"]``.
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
    """Subclass it, and list an instance."""

    #: What its values are stored under: 1 to 100 letters, digits, spaces or ``_.:-``.
    name: str
    #: Whether work must never run, or be merged, under another value of this carrier.
    isolates: bool = False

    @abstractmethod
    def capture(self) -> Any:
        """Called in the sender. Gives plain JSON, or None if there is nothing to carry."""

    @abstractmethod
    def restore(self, value: Any) -> AbstractContextManager[object]:
        """Gives the context manager to put around an attempt. `value` is None if none is stored."""


class _Variable(Carrier):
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
    """A carrier for a context variable that holds plain JSON. By default it has the same name."""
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
        """A zone's name or, for one that has none, its offset in minutes."""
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
