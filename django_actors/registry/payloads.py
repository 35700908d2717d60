"""Convert a channel's payloads and results to stored JSON, and back.

A channel is a function that sends deliveries. It is *typed* if its parameter is annotated as
`ClaimedDelivery[SomePayload]`. Payloads are then converted by that hint, and results by the return
hint. Any other channel takes and returns plain JSON.

A value's `fields_set` is stored beside it. It records which fields were set explicitly on the
value's pydantic models, which the JSON alone would lose. Parameters named `tree` hold one.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple, Union, get_args

from django_actors import keyring
from django_actors.codec import ValueCodec, dumps, encode_plain, fields_set, loads, masked, same
from django_actors.conf import settings
from django_actors.exceptions import UndecodableValue
from django_actors.records import ClaimedDelivery, Verdict
from django_actors.registry.introspection import class_of, resolve_hints, signature_of, unwrap_hint


class Codecs(NamedTuple):
    """The converters for a delivery's payload and for its result."""

    payload: ValueCodec
    result: ValueCodec


class Conversion:
    """The conversion of one channel's payloads and results. With no `function`, it is plain JSON.

    `module_names` are the globals of the module that declared the channel, for resolving hints.
    """

    def __init__(
        self,
        channel: str,
        function: Callable[..., Any] | None = None,
        module_names: dict[str, Any] | None = None,
    ) -> None:
        self.label = f"Channel {channel!r}"
        self.function, self.module_names = function, module_names

    @cached_property
    def codecs(self) -> Codecs | None:
        """The codecs of a typed channel, or None for a channel of plain JSON.

        They are built on first use, so that a hint may name a class that its module defines later.
        """
        try:
            signature = signature_of(self.function)  # type: ignore[arg-type]
            written = next(iter(signature.parameters.values())).annotation
            hint = self._resolve(written)
        except (StopIteration, ValueError, AttributeError):
            # The function has no parameter, or no signature that Python can read.
            return None
        except TypeError:
            # There is no function, or its hint cannot be resolved. That is only an error if the
            # channel is evidently meant to be typed.
            if self.function and f"{ClaimedDelivery.__name__}[" in str(signature):
                raise
            return None
        if class_of(hint) is not ClaimedDelivery or not get_args(hint):
            return None
        returned = self._resolve(signature.return_annotation)
        alternatives = (
            get_args(returned) if class_of(returned) in (Union, UnionType) else [returned]
        )
        # A verdict, such as `Retry`, says how the attempt ended. It is not stored as the result.
        results = tuple(
            alternative for alternative in alternatives if alternative not in get_args(Verdict)
        )
        result = Union[results] if results else Any  # noqa: UP007
        return Codecs(
            ValueCodec(get_args(hint)[0], place=f"{self.label}: payload"),
            ValueCodec(result, place=f"{self.label}: result"),
        )

    def _resolve(self, written: Any) -> Any:
        """Return one annotation of the function as an evaluated hint. A missing one is `Any`."""
        if written is inspect.Signature.empty:
            return Any
        inner = inspect.unwrap(self.function)  # type: ignore[arg-type]
        names = getattr(inner, "__globals__", self.module_names)
        owner = SimpleNamespace(__annotations__={"hint": written})
        hint = resolve_hints(owner, self.label, names)["hint"]
        return unwrap_hint(hint) if class_of(hint) in (ClaimedDelivery, Union, UnionType) else hint

    def encode_payload(self, payload: Any) -> tuple[str, str | None]:
        """Return the text of a delivery's columns `payload` and `fields_set`."""
        limit = settings.MAX_PAYLOAD_BYTES
        if self.codecs is None:
            return encode_plain(payload, place=f"{self.label}: payload", limit=limit), None
        text = self.codecs.payload.encode(payload, limit=limit)
        tree = fields_set.read(payload, whole_models=False)
        return text, dumps(tree) if tree else None

    def decode_payload(self, stored: Any, tree: Any = None) -> Any:
        """Return a stored payload as the channel's function expects it, or raise."""
        if self.codecs is None:
            return stored
        payload = self.codecs.payload.decode(dumps(stored))
        if tree:
            fields_set.apply(tree, payload)
        return payload

    def require_key_for_result(self) -> None:
        """Raise if the result can hold a secret, but no encryption key is configured.

        This is checked before a send, because afterwards the result could only be thrown away.
        """
        result = self.codecs and self.codecs.result
        if result and result.has_secrets:
            keyring.current()

    def same_payload(self, stored: Any, text: str) -> bool:
        """Whether a resend's payload (`text`) equals that stored under its idempotency key."""
        with suppress(UndecodableValue):
            return same(self.decode_payload(stored), self.decode_payload(loads(text)))
        return False

    def encode_result(self, result: Any) -> str:
        """Return the text of a delivery's column `result`. Raise if the result cannot be stored."""
        limit = settings.MAX_PAYLOAD_BYTES
        if self.codecs is None:
            return encode_plain(result, place=f"{self.label}: result", limit=limit)
        return self.codecs.result.encode(result, limit=limit)

    def result_fields_set(self, result: Any) -> str | None:
        """Return the column `result_fields_set`, for a result that `encode_result` has accepted."""
        return self.codecs.result.fields_set_of(result) if self.codecs else None

    def readable_payload(self, stored: Any, tree: Any) -> Any:
        """Return a stored payload for a report, even if the channel's hints have changed since.

        A payload that does not fit the present hint is returned as plain JSON, with secrets masked.
        """
        with suppress(UndecodableValue):
            if self.codecs:
                return self.decode_payload(stored, tree)
        return masked(stored)

    def readable_result(self, stored: Any, tree: Any) -> Any:
        """Return a stored result for a report, as `readable_payload` does for a payload."""
        with suppress(UndecodableValue):
            if self.codecs:
                return self.codecs.result.view(stored, tree)
        return masked(stored)
