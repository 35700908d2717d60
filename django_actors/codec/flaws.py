"""What is wrong with a value and where, in words."""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import islice, zip_longest
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError
from django.db.models import Model, QuerySet
from django.utils.functional import Promise
from pydantic_core import ErrorDetails, ValidationError

from django_actors.codec.parts import Attribute, parts_of
from django_actors.exceptions import ActorError, PayloadTooLarge

T = TypeVar("T")

MODEL = "model "
#: From a validator's query. They are no flaw of the value, and may have undone a transaction.
DATABASE_TROUBLE = OperationalError, InterfaceError
_LONGEST_QUOTE = 60
_MOST_ERRORS = 10
_MOST_STEPS = 12
_EXPECTED = {
    "bool_type": "bool",
    "bytes_type": "bytes",
    "date_type": "date",
    "datetime_type": "datetime",
    "dict_type": "dict",
    "float_type": "float",
    "frozen_set_type": "frozenset",
    "int_parsing": "int",
    "int_type": "int",
    "list_type": "list",
    "none_required": "None",
    "set_type": "set",
    "string_type": "str",
    "time_delta_type": "timedelta",
    "time_type": "time",
    "tuple_type": "tuple",
    "uuid_parsing": "UUID",
    "uuid_type": "UUID",
}
_INSTEAD = (
    (Promise, "is lazy text; give str() of it, which translates it now"),
    (Model, "is a {} model instance; give its primary key"),
    (QuerySet, 'is a QuerySet; give a list, such as list(rows.values_list("pk", flat=True))'),
)
_MISSING = {"missing", "missing_argument"}
_UNKNOWN = {"extra_forbidden", "unexpected_keyword_argument", "unexpected_positional_argument"}
_MISFITS = _MISSING | _UNKNOWN
#: Pydantic's errors whose text may quote the input.
_QUOTING = {"value_error", "assertion_error", "union_tag_invalid"}

_near_secrets = ContextVar("near_secrets", default=False)


class Flaw(Exception):
    """Why a value is refused. The codec that catches it knows whose value it was."""

    def __init__(self, problem: str, path: Iterable[Any] = ()) -> None:
        self.problem = problem
        self.path = list(path)

    def advising_on(self, value: Any) -> "Flaw":
        """Django's own objects have no stored form, but each has something to give instead."""
        for step in self.path:
            value = (parts_of(value) or {}).get(step)
        for kind, problem in _INSTEAD:
            if isinstance(value, kind):
                return Flaw(problem.format(value.__class__.__name__), self.path)
        return self

    def sentence(self, place: str, *, named: bool = False) -> str:
        """`named` says that the first step is the name of an argument or a state field."""
        steps = [_written(step) for step in self.path[:_MOST_STEPS]]
        if named and steps:
            steps[0] = f" {self.path[0]}"
        if len(self.path) > _MOST_STEPS:
            steps.append("...")
        return f"{place}{''.join(steps)} {self.problem}."


def discreetly(work: Callable[[], T]) -> T:
    """Its errors quote no value, since any may be a secret that is misplaced or not yet wrapped."""
    before = _near_secrets.set(True)
    try:
        return work()
    except (ActorError, *DATABASE_TROUBLE) as error:
        # Raised afresh, without the causes and the frames that hold the values.
        bare = type(error)(*error.args)
    finally:
        _near_secrets.reset(before)
    raise bare


def failure(verb: str, error: Exception) -> Flaw:
    text = "" if _near_secrets.get() else f": {shorten(str(error)).rstrip('.')}"
    return Flaw(f"cannot be {verb}: {type(error).__name__}{text}")


def too_large(place: str, size: int, limit: int) -> PayloadTooLarge:
    return PayloadTooLarge(f"{place} takes at least {size} bytes; the limit is {limit}.")


def quote(value: Any) -> str:
    return "(not shown)" if _near_secrets.get() else _quote_name(value)


def _quote_name(name: Any) -> str:
    return shorten(reprlib.repr(name), _LONGEST_QUOTE)


def shorten(text: str, length: int = 200) -> str:
    shown = text if len(text) <= length else f"{text[:length]}..."
    return shown if shown.isprintable() else repr(shown)[1:-1]


def describe(value: Any) -> str:
    """The type, and for a simple value the value: `float 9.99`."""
    if value is None:
        return "None"
    name = "lazy text" if isinstance(value, Promise) else type(value).__name__
    # Any other repr is the project's code, which may be slow, run a query or show a secret.
    if isinstance(value, str | int | float | bytes) and not _near_secrets.get():
        return f"{name} {quote(value)}"
    return name


def flaw_in(value: Any, error: ValidationError) -> Flaw:
    """Restate pydantic's complaint about the JSON form of `value` in terms of `value` itself."""
    details = error.errors(include_url=False, include_input=False)[:_MOST_ERRORS]
    flaws = [(*_follow(value, detail), detail) for detail in details]
    # A union complains once for each member. The one meant knew the fields and got furthest.
    path, found, detail = max(
        flaws, key=lambda flaw: (flaw[2]["type"] not in _MISFITS, len(flaw[0]))
    )
    if detail["type"] in _MISSING:
        return Flaw(f"lacks {_quote_name(detail['loc'][-1])}", path)
    if detail["type"] in _UNKNOWN:
        return Flaw("is not a field of its type", path)
    subject = f"has the key {quote(found)}" if "[key]" in detail["loc"] else f"is {describe(found)}"
    here = [other for steps, _, other in flaws if steps == path and other["type"] not in _MISFITS]
    expected = [_expected(other) for other in here]
    if all(expected):
        return Flaw(f"{subject}, expected {' or '.join(dict.fromkeys(expected))}", path)
    if detail["type"] in _QUOTING and _near_secrets.get():
        return Flaw(f"{subject}, which failed validation", path)
    return Flaw(f"{subject}: {shorten(detail['msg']).rstrip('.')}", path)


def _follow(value: Any, detail: ErrorDetails) -> tuple[list[Any], Any]:
    path: list[Any] = []
    for label, following in zip_longest(detail["loc"], detail["loc"][1:]):
        if following == "[key]":
            return path, next(_steps_called(label, value, parts_of(value) or {}), label)
        parts = parts_of(value) or {}
        # A label that matches no step names a union's member.
        for step in islice(_steps_called(label, value, parts), 1):
            path.append(step)
            value = parts[step]
    return path, value


def _steps_called(label: Any, value: Any, steps: Iterable[Any]) -> Iterator[Any]:
    """JSON has made text of every key, and positions of a named tuple's fields."""
    for position, step in enumerate(steps):
        if label in (step, str(getattr(step, "value", step))) or (
            isinstance(value, tuple) and label == position
        ):
            yield step


def _expected(detail: ErrorDetails) -> str:
    if detail["type"] == "dict_type" and detail["loc"]:
        before, _, name = str(detail["loc"][-1]).partition(MODEL)
        if not before:
            return name
    context = detail.get("ctx", {})
    named = context.get("class") or context.get("class_name") or context.get("expected")
    return shorten(str(named or _EXPECTED.get(detail["type"], "")))


def _written(step: Any) -> str:
    if isinstance(step, Attribute):
        return f".{shorten(step, _LONGEST_QUOTE)}"
    return f"[{_quote_name(step)}]"
