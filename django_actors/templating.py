"""Keep Django templates from calling methods that change data.

A template calls any callable that it names, so `{{ ref.destroy }}` would destroy an actor. Django
skips a callable that has the attribute `alters_data`.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def alters_data(*methods: str) -> Callable[[T], T]:
    """Return a class decorator that sets `alters_data` on the named methods."""

    def mark(cls: T) -> T:
        for name in methods:
            getattr(cls, name).alters_data = True
        return cls

    return mark
