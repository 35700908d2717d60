"""An actor whose turns run whatever function a test gives it."""

from itertools import count
from typing import Any

from django_actors import Actor, operation, query

_steps = {}
_numbers = count()


def step(function):
    """The argument with which `Scripted.run` or `.look` calls `function(actor)`."""
    name = f"step-{next(_numbers)}"
    _steps[name] = function
    return name


def raising(error):
    def turn(actor):
        raise error

    return step(turn)


class Scripted(Actor):
    entries: list[str] = []

    @operation
    def write(self, entry: str) -> list[str]:
        self.entries.append(entry)
        return self.entries

    @operation
    def run(self, name: str) -> Any:
        return _steps[name](self)

    @query
    def look(self, name: str) -> Any:
        return _steps[name](self)
