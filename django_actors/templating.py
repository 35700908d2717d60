"""A template calls whatever it names, unless that has `alters_data`."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def alters_data(*methods: str) -> Callable[[T], T]:
    def mark(cls: T) -> T:
        for name in methods:
            getattr(cls, name).alters_data = True
        return cls

    return mark
