"""One operation of an actor type: its signature, and the conversion of its arguments and result.

An operation is a method with `@operation` or `@query`. A message stores the operation's arguments
as a JSON object, by parameter name. A sender encodes them here, and the turn (the run of the
operation) decodes them here, perhaps in another process that has newer or older code.

An operation may take a *report*: a `MessageReport` or `DeliveryReport` that tells how other work
ended. That work names the operation as its `reply_to`, and may *bind* the operation's other
arguments with `functools.partial`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Optional, Self, get_args

from django_actors.codec import FieldsCodec, ValueCodec, dumps, fields_set, loads, same
from django_actors.conf import LONGEST_WAIT, settings
from django_actors.exceptions import InvalidArguments, InvalidPayload, UndecodableValue
from django_actors.identifiers import MAX_NAME_LENGTH, count, priority_of
from django_actors.records import DeliveryReport, MessageReport
from django_actors.registry.introspection import (
    annotations_of,
    class_of,
    mentions,
    resolve_hints,
    signature_of,
    unwrap_hint,
)
from django_actors.registry.payloads import Codecs
from django_actors.timing import clock

_NAMEABLE_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_REPORT_CLASSES = MessageReport, DeliveryReport
#: The keywords of `OperationHandle.using`, for the error when one is passed as an argument.
_USING_KEYWORDS = (
    "idempotency_key",
    "timeout",
    "run_after",
    "max_attempts",
    "reply_to",
    "priority",
)

Values = dict[str, Any]


class Arguments(NamedTuple):
    """An operation's arguments, as a message's columns store them."""

    #: A JSON object with each argument, by parameter name.
    text: str
    #: JSON that records which fields were set explicitly on the arguments' pydantic models.
    fields_set: str | None = None


class Unrunnable(Exception):
    """This process lacks the code for a message, so the message is left for another process.

    During a deploy, a process with older or newer code may be able to run it.
    """


class Operation:
    """An `@operation` or `@query` method of one actor type, with the codecs for its values."""

    def __init__(
        self,
        actor_type: str,
        name: str,
        function: Callable[..., Any],
        *,
        is_query: bool,
        options: OperationOptions,
        module_names: dict[str, Any] | None = None,
    ) -> None:
        #: The globals of the module that declared the operation, for resolving its hints.
        self.module_names = module_names
        self.actor_type = actor_type
        self.name = name
        self.label = f"{actor_type}.{name}"
        self.function = function
        self.is_query = is_query
        self.options = options
        self.signature = _signature_without_self(function)
        #: The names of the parameters, without `self`.
        self.names = tuple(self.signature.parameters)
        self.defaults = {
            parameter.name: parameter.default
            for parameter in self.signature.parameters.values()
            if parameter.default is not parameter.empty
        }
        # With these three, `_bind` is several times faster than `inspect.Signature.bind`.
        self._positional = [
            name for name, p in self.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY
        ]
        self._known = set(self.names)
        self._required = self._known - self.defaults.keys()
        self._refuse_unstorable_signature()

    def _refuse_unstorable_signature(self) -> None:
        """Raise `TypeError` unless the method can be stored as a message and run as a turn."""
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
            if parameter.kind not in _NAMEABLE_KINDS:
                raise TypeError(
                    f"{self.label}: parameter {parameter.name} is {parameter.kind.description}, "
                    "but a message stores each argument by name."
                )

    # Hints are resolved on first use, so that they may name what the module defines later.

    @cached_property
    def hints(self) -> dict[str, Any]:
        """The resolved hint of each parameter and of `"return"`. A missing hint is `Any`."""
        # The hints come from the signature, because some decorators pass on nothing else. The
        # signature is read again, because on Python 3.14 `self.signature` could not resolve the
        # names that were defined after the class.
        signature, inner = _signature_without_self(self.function), inspect.unwrap(self.function)
        written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        written["return"] = signature.return_annotation
        given = {name: hint for name, hint in written.items() if hint is not signature.empty}
        # A decorator's wrapper that only sets `__signature__` has the decorator's globals, and a
        # callable object has none. The hints must then be resolved in the actor's module.
        lacks_own_globals = hasattr(inner, "__signature__") or not hasattr(inner, "__globals__")
        names = self.module_names if lacks_own_globals else inner.__globals__
        owner = SimpleNamespace(
            __annotations__={**annotations_of(self.function), **given},
            __type_params__=getattr(inner, "__type_params__", ()),
        )
        hints = resolve_hints(owner, self.label, names)
        return {name: hints.get(name, Any) for name in (*self.names, "return")}

    @cached_property
    def arguments(self) -> FieldsCodec:
        """The codec that converts all of the arguments to JSON and back."""
        hints = {name: self.hints[name] for name in self.names}
        if self.report_parameter and self._report_hints:
            hints[self.report_parameter] = DeliveryReport[self._report_hints]  # type: ignore[name-defined]
        return FieldsCodec(hints, place=f"{self.label}: argument")

    @cached_property
    def result(self) -> ValueCodec:
        """The codec that converts the result to JSON and back."""
        return ValueCodec(self.hints["return"], place=f"{self.label}: result")

    @cached_property
    def report_parameter(self) -> str | None:
        """The name of the parameter that takes a report. None unless there is exactly one."""
        names = [name for name in self.names if class_of(self.hints[name]) in _REPORT_CLASSES]
        return names[0] if len(names) == 1 else None

    @cached_property
    def report_type(self) -> type | None:
        """`MessageReport` or `DeliveryReport`, whichever `report_parameter` takes, or None."""
        return class_of(self.hints[self.report_parameter]) if self.report_parameter else None

    @cached_property
    def _report_hints(self) -> tuple[Any, ...]:
        """The payload and result hints of a `DeliveryReport[Payload, Result]` parameter, or `()`.

        Both are made optional: only a success has a result, and an erased report has no payload.
        """
        if not self.report_parameter or self.report_type is not DeliveryReport:
            return ()
        given = get_args(unwrap_hint(self.hints[self.report_parameter]))
        return tuple(hint if hint is Any else Optional[hint] for hint in given)  # noqa: UP045

    @cached_property
    def report_codecs(self) -> Codecs | None:
        """The codecs for the payload and result of a `DeliveryReport[Payload, Result]`, or None."""
        if not self._report_hints:
            return None
        payload, result = self._report_hints
        return Codecs(
            ValueCodec(payload, place=f"{self.label}: the report's payload"),
            ValueCodec(result, place=f"{self.label}: the report's result"),
        )

    @cached_property
    def _bound_arguments(self) -> FieldsCodec:
        """The codec for every argument except the report."""
        hints = {name: self.hints[name] for name in self.names if name != self.report_parameter}
        return FieldsCodec(hints, place=f"{self.label}: argument")

    @cached_property
    def internal(self) -> bool:
        """Whether only turns, reminders, reports and the context `SYSTEM` may send the operation.

        An operation that takes a report is always internal, or any caller could forge a report.
        """
        takes_report = any(mentions(self.hints[name], _REPORT_CLASSES) for name in self.names)
        return self.options.internal or takes_report

    @property
    def turn_timeout(self) -> float:
        """The seconds that a worker allows one turn of this operation."""
        return self.options.turn_timeout or settings.TURN_TIMEOUT

    def build_codecs(self) -> tuple[FieldsCodec, ValueCodec]:
        """Build the codecs at once, so that a hint that cannot be stored raises its `TypeError`."""
        return self.arguments, self.result

    def encode_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """Check a sender's arguments against the signature, and return them in stored form."""
        return _encode(self.arguments, self._bind(args, kwargs))

    def encode_bound(self, keywords: Mapping[str, Any]) -> Arguments:
        """Return, in stored form, the keywords that `reply_to=partial(operation, ...)` binds."""
        name = str(self.report_parameter)
        if name in keywords:
            raise InvalidArguments(f"{self.label}: {name} takes the report, and cannot be bound.")
        return _encode(self._bound_arguments, self._bind((), {**keywords, name: None}))

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return each parameter's argument or default, by name. Raise `InvalidArguments`."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        has_surplus = len(given) < len(args) + len(kwargs)
        if has_surplus or not self._required <= given.keys() <= self._known:
            # The arguments do not fit, and `inspect` can say why.
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                explanation = self._explain_mismatch(error, kwargs)
                raise InvalidArguments(f"{self.label}: {explanation}") from None
        return {name: given[name] if name in given else self.defaults[name] for name in self.names}

    def _explain_mismatch(self, error: TypeError, kwargs: Mapping[str, Any]) -> str:
        """Return the text of the error for arguments that do not fit the signature."""
        unexpected = next((name for name in kwargs if name not in self.names), None)
        if unexpected is None:
            return f"{error}."
        if unexpected in _USING_KEYWORDS:
            return f"{unexpected} is not an argument. Give it as .using({unexpected}=...)."
        known = ", ".join(self.names) or "none"
        return f"unexpected argument {unexpected[:100]!r}. It takes: {known}."

    def decode_arguments(
        self, text: str, stored_fields_set: str | None = None, /, **given: Any
    ) -> Values:
        """Return a message's stored arguments as the keywords with which to call the operation.

        `text` and `stored_fields_set` are the two parts of `Arguments`. `given` are further
        arguments that need no decoding. A parameter that was added after the message was stored
        gets its default. Raise `Unrunnable` if the arguments do not fit the present signature.
        """
        values, unknown = self.arguments.decode(text)
        values.update(given)
        if stored_fields_set:
            fields_set.apply(loads(stored_fields_set), values)
        if unknown:
            raise Unrunnable(f"{self.label} has no parameter {next(iter(unknown))!r}")
        for name in self.names:
            if name not in values:
                if name not in self.defaults:
                    raise Unrunnable(f"{self.label} requires {name!r}, which the message lacks")
                values[name] = deepcopy(self.defaults[name])
        return values

    def same_arguments(self, stored: dict[str, Any], text: str) -> bool:
        """Whether a resend's arguments (`text`) equal those stored under its idempotency key.

        They are compared after decoding, so a parameter added since, with a default, is no
        difference.
        """
        try:
            return same(self.decode_arguments(dumps(stored)), self.decode_arguments(text))
        except (Unrunnable, UndecodableValue):
            return False


def _signature_without_self(function: Callable[..., Any]) -> inspect.Signature:
    signature = signature_of(function)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _encode(codec: FieldsCodec, values: Values) -> Arguments:
    text = codec.encode(values, limit=settings.MAX_PAYLOAD_BYTES)
    fields_set_tree = codec.has_models and fields_set.read(values, whole_models=True)
    return Arguments(text, dumps(fields_set_tree) if fields_set_tree else None)


@dataclass(frozen=True, slots=True)
class OperationOptions:
    """The keywords of `@operation(...)` or `@query(...)`, with durations in seconds.

    An option that is None falls back on the actor class's attribute, or on the settings.
    """

    #: Only turns, reminders, reports and the context `SYSTEM` may send it.
    internal: bool = False
    priority: int = 0
    max_attempts: int | None = None
    backoff: float | None = None
    turn_timeout: float | None = None
    #: It is a query whose result can be followed with `.watch()`.
    live: bool = False

    @classmethod
    def checked(
        cls,
        internal: bool,
        priority: object,
        max_attempts: object,
        backoff: object,
        turn_timeout: object,
    ) -> Self:
        """Validate the keywords that a project gave to `@operation`, and return them as options."""
        return cls(
            internal,
            priority_of(priority),
            None if max_attempts is None else count(max_attempts, "max_attempts"),
            _optional_seconds(backoff, "backoff"),
            _optional_seconds(turn_timeout, "turn_timeout"),
        )


def _optional_seconds(value: object, name: str) -> float | None:
    if value is None:
        return None
    duration = clock.duration(value, name)
    if not duration or duration > LONGEST_WAIT:
        raise InvalidPayload(f"{name} is {value!r}, expected more than zero and at most 7 days.")
    return duration.total_seconds()
