"""Mask secrets (`SecretStr` and `SecretBytes` values) in the errors of the work that used them.

The *work* is a turn (one run of an actor's operation) or a channel's send. It runs inside an
`OpenedSecrets`, to which the codec adds each secret that it converts. When the work fails, those
secrets are replaced by asterisks in whatever is stored, logged or raised.

A mask also reveals something: that the text in its place equals a secret. If a failure repeats a
caller's list of guesses, the mask would point out the right one. So text that occurs in the work's
*input*, which is all that the work was given apart from secrets, is never masked.
"""

import json
import re
import sys
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from traceback import walk_tb
from types import FrameType, FunctionType, TracebackType
from typing import Any
from urllib.parse import quote, quote_plus

from django.db.models import QuerySet
from pydantic_core import ValidationError, from_json

from django_actors.codec.parts import parts_of
from django_actors.codec.sealed import MASK, mask
from django_actors.codec.secrets import Secret, secrets_in

#: A part of a secret with this many characters is masked too, since errors often shorten quotes.
_PART_LENGTH = 12
#: Parts are taken from this many characters at each end of a long secret.
_END_LENGTH = 2_000
#: A secret with fewer characters is masked only as a whole word, so that other words stay intact.
_SHORT_IN_TEXT = 4
#: That limit for rejection codes and dict keys: "weak_password" must survive the secret "password".
_SHORT_IN_NAMES = 16
#: A chain of exceptions is cut after this many.
_MAX_CHAIN_LENGTH = 100

_current: ContextVar["OpenedSecrets | None"] = ContextVar("django_actors_secrets", default=None)


def note(value: Any) -> None:
    """Add the secrets in `value` to those of the running turn or send, if there is one."""
    if (opened := _current.get()) is not None:
        opened.add_secrets(value)


def current() -> "OpenedSecrets":
    """Return the secrets of the running turn or send. Elsewhere there are none."""
    return opened if (opened := _current.get()) is not None else OpenedSecrets()


class OpenedSecrets:
    """The secrets and input of one attempt. With no secret, it is falsy and masks nothing."""

    def __init__(self) -> None:
        outer = _current.get()
        # A task that calls an actor may quote what the actor's turn opened, and the reverse.
        self._secrets: set[Secret] = set() if outer is None else outer._secrets
        self._input: list[str] = [] if outer is None else outer._input.copy()
        self._json_input: list[tuple[str, ...]] = [] if outer is None else outer._json_input.copy()
        #: The exception that the caller was handling when the work began.
        self._callers_error: BaseException | None = None

    def __enter__(self) -> None:
        self._token, self._callers_error = _current.set(self), sys.exception()

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add(self, value: Any) -> None:
        """Note a value that the work was given: its secrets, and the rest as input."""
        with suppress(RecursionError):
            items = list(_keys_and_leaves(value))
            self._secrets.update(item for item in items if isinstance(item, Secret) and item)
            self._input += _texts(items)

    def add_json(self, *parts: str) -> None:
        """Note a JSON text as input. This is cheaper than `add`: only a failure parses the text."""
        self._json_input.append(parts)

    def add_secrets(self, value: Any) -> None:
        """Note only the secrets in a value. The work may have copied a secret into the rest."""
        # What a failed turn has left in its state may have a cycle.
        with suppress(RecursionError):
            self._secrets.update(filter(None, secrets_in(value)))

    def masked_text(self, text: str) -> str:
        return self._masker().text(text) if self else text

    def masked_rejection(self, code: str, message: str, details: Any) -> tuple[str, str, Any]:
        """Mask whole secrets in a rejection, whose `details` must be parsed JSON.

        Parts of secrets are not masked, because an HTTP client sees a rejection. A client who got
        text into one other than as input could work out a long secret one character at a time.
        """
        masker = self._masker(masks_parts=False)
        return masker.name(code), masker.text(message), masker.value(details)

    def masked_error(self, error: BaseException) -> BaseException:
        """Return the exception with no secret in its chain, and no variables in its tracebacks.

        Each exception that quotes a secret is replaced by a masked copy. Any other exception is
        kept, and only its traceback and its links to other exceptions are changed.
        """
        return self._masker().error(error) if self else error

    def _masker(self, *, masks_parts: bool = True) -> "_Masker":
        parsed = [from_json(mask("".join(parts))) for parts in self._json_input]
        given = _Input([*self._input, *_texts(_keys_and_leaves(parsed))])
        return _Masker(self._secrets, given, self._callers_error, masks_parts=masks_parts)


class _Input:
    """Tells whether text in a failure may have come from the work's input."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        # Code often joins its input, changes its case or drops its punctuation before quoting it.
        joined = "".join(texts).casefold()
        self._variants = joined, re.sub(r"[\W_]", "", joined)

    def has(self, text: str) -> bool:
        return any(text.casefold() in variant for variant in self._variants)

    def has_in_any_spelling(self, text: str) -> bool:
        return self.has(text) or text in self._all_spellings

    @cached_property
    def _all_spellings(self) -> str:
        return "\0".join(spelling for text in set(self._texts) for spelling in _spellings(text))


class _Masker:
    """Masks one failure. It finds a secret in several *spellings*, such as escaped or base64."""

    def __init__(
        self,
        secrets: Iterable[Secret],
        given: _Input,
        callers_error: BaseException | None,
        *,
        masks_parts: bool,
    ) -> None:
        self._input, self._callers_error, self._masks_parts = given, callers_error, masks_parts
        values = [secret.get_secret_value() for secret in tuple(secrets)]
        self._spellings = {
            spelling
            for value in values
            if not given.has(_as_text(value))
            for spelling in _spellings(value)
            if not given.has(spelling)
        }
        #: By the id of each exception that has been met: that exception, or its masked copy.
        self._results: dict[int, BaseException] = {}

    @cached_property
    def _parts(self) -> set[str]:
        ends = (
            end for whole in self._spellings for end in {whole[:_END_LENGTH], whole[-_END_LENGTH:]}
        )
        return {
            end[i : i + _PART_LENGTH] for end in ends for i in range(len(end) - _PART_LENGTH + 1)
        }

    def text(self, text: str) -> str:
        return _replaced(text, [*self._part_spans(text), *self._whole_spans(text, _SHORT_IN_TEXT)])

    def name(self, name: str) -> str:
        """Mask a rejection code or a dict key. Programs branch on these, so less is masked."""
        return _replaced(name, self._whole_spans(name, _SHORT_IN_NAMES))

    def _part_spans(self, text: str) -> Iterator[tuple[int, int]]:
        if self._masks_parts and (parts := self._parts):
            for start in range(len(text) - _PART_LENGTH + 1):
                part = text[start : start + _PART_LENGTH]
                if part in parts and not self._input.has_in_any_spelling(part):
                    yield start, start + _PART_LENGTH

    def _whole_spans(self, text: str, short: int) -> Iterator[tuple[int, int]]:
        for spelling in self._spellings:
            if spelling in text:
                exact = re.escape(spelling)
                pattern = rf"(?<!\w){exact}(?!\w)" if len(spelling) < short else exact
                yield from (match.span() for match in re.finditer(pattern, text))

    def value(self, value: Any) -> Any:
        """Mask the strings in plain containers. Return the same object if none needs a mask."""
        if isinstance(value, str):
            return value if (text := self.text(value)) == value else text
        if type(value) in (list, tuple):
            items = type(value)(map(self.value, value))
            return value if _are_same(items, value) else items
        if type(value) is dict:
            keys, items = list(map(self._key, value)), list(map(self.value, value.values()))
            is_same = keys == list(value) and _are_same(items, value.values())
            return value if is_same else dict(zip(keys, items, strict=True))
        return value

    def _key(self, key: Any) -> Any:
        return self.name(key) if isinstance(key, str) else key

    def error(self, error: BaseException, *, may_change: bool = True) -> BaseException:
        """Mask an exception and its chain.

        An exception that the work's caller was already handling is copied, and never changed.
        """
        if id(error) not in self._results:
            may_change = may_change and error is not self._callers_error
            # An attribute that leads back to this exception gets a placeholder, which ends the
            # recursion and holds no secret.
            self._results[id(error)] = Exception()
            result = self._results[id(error)] = self._kept_or_copied(error, may_change)
            # A frozen dataclass would refuse a plain assignment.
            assign, suppresses_context = BaseException.__setattr__, error.__suppress_context__
            assign(result, "__traceback__", _without_variables(error.__traceback__))
            for link in "__cause__", "__context__":
                if (linked := getattr(error, link)) is not None:
                    fits = len(self._results) < _MAX_CHAIN_LENGTH
                    masked = self.error(linked, may_change=may_change) if fits else None
                    assign(result, link, masked)
            assign(result, "__suppress_context__", suppresses_context)
        return self._results[id(error)]

    def _kept_or_copied(self, error: BaseException, may_keep: bool) -> BaseException:
        """Return the exception if it quotes no secret, or else a masked copy without its chain."""
        text = self.text(_shown(str, error))
        with suppress(Exception):
            args = tuple(self._attribute(item, may_keep) for item in error.args)
            attributes = {key: self._attribute(item, may_keep) for key, item in vars(error).items()}
            is_same = _are_same([*args, *attributes.values()], [*error.args, *vars(error).values()])
            if isinstance(error, BaseExceptionGroup):
                members = [self.error(each, may_change=may_keep) for each in error.exceptions]
                args = self.text(error.message), members
                is_same = is_same and _are_same(members, error.exceptions)
            if may_keep and is_same and not self._shows_secret(error):
                return error
            if (copy := self._copy(type(error), text, args, attributes)) is not None:
                return copy
        return _named_like(type(error), Exception, text)(text)

    def _shows_secret(self, error: BaseException) -> bool:
        texts = [_shown(str, error), _shown(repr, error)]
        if isinstance(error, ValidationError):
            # Pydantic shortens each input in the text, but `errors()` gives the whole input.
            texts.append(_shown(repr, error.errors()))
        return any(self.text(text) != text for text in texts)

    def _copy(
        self, kind: Any, text: str, args: tuple[Any, ...], attributes: dict[str, Any]
    ) -> BaseException | None:
        """Make an exception that shows `text`: of the class `kind`, or else of a subclass."""
        for is_same_class in True, False:
            with suppress(Exception):
                cls = kind if is_same_class else _named_like(kind, kind, text)
                copy: BaseException = _builtin_base(kind).__new__(cls, *args)
                BaseException.__init__(copy, *args)
                vars(copy).update(attributes)
                if str(copy) == text and self.text(repr(copy)) == repr(copy):
                    return copy
        return None

    def _attribute(self, value: Any, may_change: bool) -> Any:
        """Mask an argument or attribute. An object that shows a secret becomes masked text."""
        if isinstance(value, BaseException):
            return self.error(value, may_change=may_change)
        value = self.value(value)
        if isinstance(value, str | int | None):
            return value
        # A QuerySet's repr would run a query.
        shown = "" if isinstance(value, QuerySet) else _shown(repr, value)
        return value if (masked := self.text(shown)) == shown else masked


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(this is that for this, that in zip(first, second, strict=True))


def _shown(show: Callable[[Any], str], value: Any) -> str:
    """Return `str(value)` or `repr(value)`, which run the project's code and so may fail."""
    try:
        return show(value)
    except BaseException:
        return f"(the exception's __{show.__name__}__ failed)"


def _keys_and_leaves(value: Any) -> Iterator[Any]:
    """Yield all that a value holds, with the keys of its dicts, which a caller may also choose."""
    if (parts := parts_of(value)) is None:
        yield value
        return
    for key, part in parts.items():
        if isinstance(value, Mapping):
            yield key
        yield from _keys_and_leaves(part)


def _texts(items: Iterable[Any]) -> list[str]:
    return [_as_text(item) for item in items if not isinstance(item, Secret | None)]


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else _shown(str, value)


def _spellings(value: str | bytes) -> Iterator[str]:
    """Yield the ways in which an error is likely to spell a value."""
    data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    text = _as_text(value)
    yield from (text, text.strip(), repr(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1])
    yield from (quote(data), quote(data, safe=""), quote_plus(data))
    if len(data) >= _SHORT_IN_TEXT:
        yield from (data.hex(), b64encode(data).decode(), urlsafe_b64encode(data).decode())
    if len(data) >= 2 * _SHORT_IN_TEXT:
        yield from _base64_within_longer_data(data)


def _base64_within_longer_data(data: bytes) -> Iterator[str]:
    """Yield the base64 of `data` as a part of longer data, such as a Basic login's "user:password".

    Base64 encodes three bytes at a time, so the result depends on whether 0, 1 or 2 bytes of the
    first group come before `data`. The characters at each end may also encode the neighbouring
    bytes, which are unknown, so those characters are left out.
    """
    for bytes_before, characters_to_skip in (0, 1), (1, 2), (2, 4):
        encoded = b64encode(bytes(bytes_before) + data).decode().rstrip("=")
        yield encoded[characters_to_skip:-1]


def _replaced(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Put one mask in place of each run of spans that overlap."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += text[done:start], MASK
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _builtin_base(kind: type) -> Any:
    """Return the built-in base class, whose `__new__` makes a `kind` and runs no project code."""
    return next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")


def _named_like(kind: type, base: type, text: str) -> type[BaseException]:
    """Make a subclass of `base` that has the name of `kind` and always shows `text`."""
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: text,
        "__repr__": lambda self: f"{kind.__name__}({text!r})",
    }
    return type(kind.__name__, (base,), members)


def _without_variables(traceback: TracebackType | None) -> TracebackType | None:
    """Copy a traceback's files, functions and lines, but not the variables that trackers record."""
    copy = None
    for frame, line in reversed(list(walk_tb(traceback))):
        copy = TracebackType(copy, _empty_frame(frame, line or 0), -1, line or 0)
    return copy


def _never_started() -> Iterator[None]:
    yield


def _empty_frame(like: FrameType, line: int) -> FrameType:
    """Make a frame with no variables and no caller. Only a new generator has such a frame."""
    real = like.f_code
    code = _never_started.__code__.replace(
        co_filename=real.co_filename,
        co_name=real.co_name,
        co_qualname=real.co_qualname,
        co_firstlineno=line,
    )
    names = {name: like.f_globals.get(name) for name in ("__name__", "__file__")}
    frame: FrameType = FunctionType(code, names)().gi_frame
    return frame
