"""One operation of an actor type: its signature, and its arguments in stored form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, get_args, get_type_hints

from django_actors.codec import FieldsCodec, ValueCodec, dumps, fields_set, loads, same
from django_actors.conf import settings
from django_actors.exceptions import InvalidArguments, UndecodableValue
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.records import DeliveryReport, MessageReport
from django_actors.registry.options import Options

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_OPTIONS = ("idempotency_key", "timeout", "run_after", "max_attempts", "reply_to", "priority")


class Arguments(NamedTuple):
    """As they are stored."""

    text: str
    fields_set: str | None = None


class Unrunnable(Exception):
    """This process lacks the code for a message. Another one, before or after a deploy, has it."""


def resolve_hints(owner: Any, label: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return get_type_hints(owner, names, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"{label}: a type hint cannot be resolved ({error}). Values are converted by their "
            "hints, so import the name at module level, outside `if TYPE_CHECKING`."
        ) from error


class Operation:
    def __init__(
        self,
        actor_type: str,
        name: str,
        function: Callable[..., Any],
        *,
        is_query: bool,
        options: Options,
        module_names: dict[str, Any] | None = None,
    ) -> None:
        #: The globals of the module that declared it.
        self.module_names = module_names
        self.actor_type = actor_type
        self.name = name
        self.label = f"{actor_type}.{name}"
        self.function = function
        self.is_query = is_query
        self.options = options
        signature = inspect.signature(function)
        self.signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        self.names = tuple(self.signature.parameters)
        self.defaults = {
            parameter.name: parameter.default
            for parameter in self.signature.parameters.values()
            if parameter.default is not parameter.empty
        }
        # For binding arguments several times faster than `inspect`, which only explains a mistake.
        self._positional = [
            name for name, p in self.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY
        ]
        self._known = set(self.names)
        self._required = self._known - self.defaults.keys()
        self._refuse_unstorable_signature()

    def _refuse_unstorable_signature(self) -> None:
        if len(self.name) > MAX_NAME_LENGTH:
            raise TypeError(f"{self.label}: a name has at most {MAX_NAME_LENGTH} characters.")
        if (
            inspect.iscoroutinefunction(self.function)
            or inspect.isgeneratorfunction(self.function)
            or inspect.isasyncgenfunction(self.function)
        ):
            raise TypeError(
                f"{self.label} must be a plain `def`, since a turn is one database transaction. "
                "Async callers use .acall() and .aenqueue()."
            )
        for parameter in self.signature.parameters.values():
            if parameter.kind not in _BY_NAME:
                raise TypeError(
                    f"{self.label}: parameter {parameter.name} is {parameter.kind.description}, "
                    "but a message stores each argument by name."
                )

    # Hints are resolved on first use, so that they may name what the module defines later.

    @cached_property
    def hints(self) -> dict[str, Any]:
        # From the signature, which is all that some decorators pass on.
        signature, inner = self.signature, inspect.unwrap(self.function)
        written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        written["return"] = signature.return_annotation
        given = {name: hint for name, hint in written.items() if hint is not signature.empty}
        is_borrowed = hasattr(inner, "__signature__") or not hasattr(inner, "__globals__")
        names = self.module_names if is_borrowed else inner.__globals__
        owner = SimpleNamespace(
            __annotations__={**self.function.__annotations__, **given},
            __type_params__=getattr(inner, "__type_params__", ()),
        )
        hints = resolve_hints(owner, self.label, names)
        return {name: hints.get(name, Any) for name in (*self.names, "return")}

    @cached_property
    def arguments(self) -> FieldsCodec:
        hints = {name: self.hints[name] for name in self.names}
        return FieldsCodec(hints, place=f"{self.label}: argument")

    @cached_property
    def result(self) -> ValueCodec:
        return ValueCodec(self.hints["return"], place=f"{self.label}: result")

    @cached_property
    def report_type(self) -> type | None:
        """The kind of report that is this operation's one parameter, if it is."""
        hint = self.hints[self.names[0]] if len(self.names) == 1 else None
        return hint if hint in (MessageReport, DeliveryReport) else None

    @cached_property
    def internal(self) -> bool:
        def mentions_report(hint: Any) -> bool:
            is_report = hint is MessageReport or hint is DeliveryReport
            return is_report or any(map(mentions_report, get_args(hint)))

        return self.options.internal or any(mentions_report(self.hints[n]) for n in self.names)

    @property
    def turn_timeout(self) -> float:
        return self.options.turn_timeout or settings.TURN_TIMEOUT

    def build_codecs(self) -> tuple[FieldsCodec, ValueCodec]:
        """Raises `TypeError` for a hint that cannot be stored."""
        return self.arguments, self.result

    def encode_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if (
            len(given) < len(args) + len(kwargs)
            or not self._required <= given.keys() <= self._known
        ):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidArguments(f"{self.label}: {self._explain(error, kwargs)}") from None
        values = {
            name: given[name] if name in given else self.defaults[name] for name in self.names
        }
        text = self.arguments.encode(values, limit=settings.MAX_PAYLOAD_BYTES)
        tree = self.arguments.has_models and fields_set.read(values, whole_models=True)
        return Arguments(text, dumps(tree) if tree else None)

    def _explain(self, error: TypeError, kwargs: Mapping[str, Any]) -> str:
        stray = next((name for name in kwargs if name not in self.names), None)
        if stray is None:
            return f"{error}."
        if stray in _OPTIONS:
            return f"{stray} is not an argument. Give it as .using({stray}=...)."
        return f"unexpected argument {stray[:100]!r}. It takes: {', '.join(self.names) or 'none'}."

    def decode_arguments(self, text: str, tree: str | None = None) -> dict[str, Any]:
        """Stored arguments, with today's defaults for parameters added since."""
        values, unknown = self.arguments.decode(text)
        if tree:
            fields_set.apply(loads(tree), values)
        if unknown:
            raise Unrunnable(f"{self.label} has no parameter {next(iter(unknown))!r}")
        for name in self.names:
            if name not in values:
                if name not in self.defaults:
                    raise Unrunnable(f"{self.label} requires {name!r}, which the message lacks")
                values[name] = deepcopy(self.defaults[name])
        return values

    def same_arguments(self, stored: dict[str, Any], text: str) -> bool:
        try:
            return same(self.decode_arguments(dumps(stored)), self.decode_arguments(text))
        except (Unrunnable, UndecodableValue):
            return False
