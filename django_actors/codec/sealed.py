r"""Secrets within stored JSON. No hint is needed to find them, and no other value can pass for one.

In a column, a secret is the string "\u0024secret:<Fernet token>". No JSON writer spells a dollar
sign like that, so a project's own "$secret:..." stays apart. Parsing would lose the spelling, so
once parsed it starts with a NUL instead, which no stored value may hold. The NUL itself cannot go
in the column, because PostgreSQL could then not read the row as `jsonb`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from django_actors import keyring
from django_actors.exceptions import SecretUnavailable

MASK = "**********"
#: How a secret's string starts once it is parsed.
PARSED = "\0secret:"
#: The same in a column. The quote shows that the backslash is not itself escaped.
STORED = r'"\u0024secret:'

_TO_PARSE = r'"\u0000secret:'
_SECRET = re.compile(rf'{re.escape(STORED)}([\w=-]*)"', re.ASCII)


def for_parsing(text: str) -> str:
    return text.replace(STORED, _TO_PARSE)


def for_storing(text: str) -> str:
    return text.replace(_TO_PARSE, STORED)


def mask(text: str) -> str:
    return _SECRET.sub(f'"{MASK}"', text) if STORED in text else text


def equivalent(one: str, other: str) -> bool:
    """Whether two texts are equal but for their tokens, which differ each time they are made."""
    if one == other or STORED not in one:
        return one == other
    ours, theirs = _SECRET.split(one), _SECRET.split(other)
    return ours[::2] == theirs[::2] and all(map(_hide_the_same, ours[1::2], theirs[1::2]))


def _hide_the_same(one: str, other: str) -> bool:
    if one == other:
        return True
    keys = keyring.current()
    data = keys.decrypt(one)
    return data is not None and data == keys.decrypt(other)


def renew(text: str) -> tuple[str, int]:
    """With its secrets under the first key, and how many stay as they are since no key fits."""
    keys, unopened = keyring.current(), 0

    def renewed(match: re.Match[str]) -> str:
        nonlocal unopened
        token = keys.renewed(match[1])
        unopened += token is None
        return f'{STORED}{token or match[1]}"'

    return _SECRET.sub(renewed, text), unopened


def copied(text: str) -> str:
    """For text that goes from one row into another, which re-encryption may have passed already."""
    if STORED in text:
        with suppress(SecretUnavailable):
            return renew(text)[0]
    return text


def set_aside(text: str) -> tuple[str, Callable[[str], str]]:
    """With an ordinary string standing in for each secret, and a function that puts them back."""
    if STORED not in text:
        return text, str
    start, secrets = f'"{MASK}{uuid4().hex}-', list[str]()

    def stand_in(match: re.Match[str]) -> str:
        secrets.append(match[0])
        return f'{start}{len(secrets) - 1}"'

    def put_back(changed: str) -> str:
        return re.sub(rf'{re.escape(start)}(\d+)"', lambda match: secrets[int(match[1])], changed)

    return _SECRET.sub(stand_in, text), put_back
