"""Word the codec's errors: what is wrong with a value, and where in the value.

Code in this package raises a `Flaw`, which has a problem and a path. The converter that catches the
flaw adds the `place` (whose value it is), giving "Cart.add: argument items[2].price is str '9',
expected int." A path is a list of *steps*: dict keys, list indexes and field names.
"""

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

#: `schemas.py` labels each pydantic model with this prefix and the model's name. The label then
#: appears in the location of pydantic's errors.
MODEL_LABEL = "model "
#: A query in a project's validator may raise these errors. The codec lets them through, because the
#: value is not at fault and the caller's transaction may have been rolled back.
DATABASE_ERRORS = OperationalError, InterfaceError
#: Limits that keep a message short: the characters of a quoted value, the number of pydantic's
#: errors that are considered, and the steps of a path.
_LONGEST_QUOTE = 60
_MOST_ERRORS = 10
_MOST_STEPS = 12
#: The Python type to name as expected, by pydantic's error type.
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
#: Django objects that are often passed by mistake, and what to pass instead.
_DJANGO_ADVICE = (
    (Promise, "is lazy text; give str() of it, which translates it now"),
    (Model, "is a {} model instance; give its primary key"),
    (QuerySet, 'is a QuerySet; give a list, such as list(rows.values_list("pk", flat=True))'),
)
#: Pydantic's error types for a missing field, for an unknown field, and for either.
_MISSING = {"missing", "missing_argument"}
_UNKNOWN = {"extra_forbidden", "unexpected_keyword_argument", "unexpected_positional_argument"}
_WRONG_FIELDS = _MISSING | _UNKNOWN
#: Pydantic's error types whose message may quote the input.
_QUOTING = {"value_error", "assertion_error", "union_tag_invalid"}

#: True inside `hiding_values`.
_hides_values = ContextVar("near_secrets", default=False)


class Flaw(Exception):
    """Says why a value is refused, and the path to the part at fault. Never leaves the codec."""

    def __init__(self, problem: str, path: Iterable[Any] = ()) -> None:
        self.problem = problem
        self.path = list(path)

    def with_django_advice(self, value: Any) -> "Flaw":
        """Return a more helpful flaw if the part at fault is a model, a QuerySet or lazy text."""
        for step in self.path:
            value = (parts_of(value) or {}).get(step)
        for kind, problem in _DJANGO_ADVICE:
            if isinstance(value, kind):
                return Flaw(problem.format(value.__class__.__name__), self.path)
        return self

    def sentence(self, place: str, *, named: bool = False) -> str:
        """Return the error message, which starts with `place`.

        `named` means that the path's first step is the name of an argument or a state field.
        """
        steps = [_format_step(step) for step in self.path[:_MOST_STEPS]]
        if named and steps:
            steps[0] = f" {self.path[0]}"
        if len(self.path) > _MOST_STEPS:
            steps.append("...")
        return f"{place}{''.join(steps)} {self.problem}."


def hiding_values(work: Callable[[], T]) -> T:
    """Run `work` so that the codec's errors quote no value, and return its result.

    This is for hints that have a secret. Any value there could be a secret that is in the wrong
    field, or that has not been wrapped in `SecretStr`.
    """
    before = _hides_values.set(True)
    try:
        return work()
    except (ActorError, *DATABASE_ERRORS) as error:
        # A new exception is raised outside this block, so that it has no cause, and no traceback
        # frames whose variables hold the values.
        bare = type(error)(*error.args)
    finally:
        _hides_values.reset(before)
    raise bare


def failure(verb: str, error: Exception) -> Flaw:
    """Return the flaw "cannot be <verb>", for an unexpected exception during conversion."""
    text = "" if _hides_values.get() else f": {shorten(str(error)).rstrip('.')}"
    return Flaw(f"cannot be {verb}: {type(error).__name__}{text}")


def too_large(place: str, size: int, limit: int) -> PayloadTooLarge:
    return PayloadTooLarge(f"{place} takes at least {size} bytes; the limit is {limit}.")


def quote(value: Any) -> str:
    """Return a short `repr` of a value for an error message, unless values are being hidden."""
    return "(not shown)" if _hides_values.get() else _quote_name(value)


def _quote_name(name: Any) -> str:
    return shorten(reprlib.repr(name), _LONGEST_QUOTE)


def shorten(text: str, length: int = 200) -> str:
    """Cut text to `length` characters, and escape any character that cannot be printed."""
    shown = text if len(text) <= length else f"{text[:length]}..."
    return shown if shown.isprintable() else repr(shown)[1:-1]


def describe(value: Any) -> str:
    """Return the name of a value's type, and a simple value itself too: `float 9.99`."""
    if value is None:
        return "None"
    name = "lazy text" if isinstance(value, Promise) else type(value).__name__
    # The repr of any other type is the project's code, which may be slow, run a query or show a
    # secret.
    if isinstance(value, str | int | float | bytes) and not _hides_values.get():
        return f"{name} {quote(value)}"
    return name


def flaw_in(value: Any, error: ValidationError) -> Flaw:
    """Turn pydantic's error about the JSON of `value` into a flaw that describes `value` itself."""
    details = error.errors(include_url=False, include_input=False)[:_MOST_ERRORS]
    located = [(*_locate(value, detail), detail) for detail in details]

    def likelihood(entry: tuple[list[Any], Any, ErrorDetails]) -> tuple[bool, int]:
        path, _, detail = entry
        return detail["type"] not in _WRONG_FIELDS, len(path)

    # A union gives one error for each of its member types. The type that the caller meant is
    # probably one whose field names matched, and whose error has the longest path.
    path, found, detail = max(located, key=likelihood)
    if detail["type"] in _MISSING:
        return Flaw(f"lacks {_quote_name(detail['loc'][-1])}", path)
    if detail["type"] in _UNKNOWN:
        return Flaw("is not a field of its type", path)
    subject = f"has the key {quote(found)}" if "[key]" in detail["loc"] else f"is {describe(found)}"
    here = [
        other for steps, _, other in located if steps == path and other["type"] not in _WRONG_FIELDS
    ]
    expected = [_expected(other) for other in here]
    if all(expected):
        return Flaw(f"{subject}, expected {' or '.join(dict.fromkeys(expected))}", path)
    if detail["type"] in _QUOTING and _hides_values.get():
        return Flaw(f"{subject}, which failed validation", path)
    return Flaw(f"{subject}: {shorten(detail['msg']).rstrip('.')}", path)


def _locate(value: Any, detail: ErrorDetails) -> tuple[list[Any], Any]:
    """Follow the location of a pydantic error into `value`. Return the path and the part there.

    If the error is about a dict's key, return the path of the dict, and the key.
    """
    path: list[Any] = []
    for label, following in zip_longest(detail["loc"], detail["loc"][1:]):
        if following == "[key]":
            return path, next(_steps_matching(label, value, parts_of(value) or {}), label)
        parts = parts_of(value) or {}
        # A label that matches no step is the name of a union's member type, and is skipped.
        for step in islice(_steps_matching(label, value, parts), 1):
            path.append(step)
            value = parts[step]
    return path, value


def _steps_matching(label: Any, value: Any, steps: Iterable[Any]) -> Iterator[Any]:
    """Yield the steps of `value` that a label in a pydantic error's location may refer to.

    Pydantic saw JSON, in which every key is text and a named tuple's fields are indexes.
    """
    for position, step in enumerate(steps):
        if label in (step, str(getattr(step, "value", step))) or (
            isinstance(value, tuple) and label == position
        ):
            yield step


def _expected(detail: ErrorDetails) -> str:
    """Return the name of what a pydantic error expected, or "" if that is not known."""
    if detail["type"] == "dict_type" and detail["loc"]:
        before, _, name = str(detail["loc"][-1]).partition(MODEL_LABEL)
        if not before:
            return name
    context = detail.get("ctx", {})
    named = context.get("class") or context.get("class_name") or context.get("expected")
    return shorten(str(named or _EXPECTED.get(detail["type"], "")))


def _format_step(step: Any) -> str:
    if isinstance(step, Attribute):
        return f".{shorten(step, _LONGEST_QUOTE)}"
    return f"[{_quote_name(step)}]"
