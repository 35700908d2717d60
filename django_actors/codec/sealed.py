r"""Find, mask, compare and re-encrypt the encrypted (*sealed*) secrets in stored JSON text.

None of these functions needs a type hint, because a sealed secret has a spelling that no other
value can have. In a column it is the string "\u0024secret:<Fernet token>", where the token is the
ciphertext. No JSON writer escapes a dollar sign, so a project's own text "$secret:..." is never
mistaken for a secret.

Parsing would lose that spelling. So before parsing, the escape is replaced by that of a NUL
character, which no stored value may contain. The NUL cannot be used in the column itself, because
PostgreSQL could then not read the row as `jsonb`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from django_actors import keyring
from django_actors.exceptions import SecretUnavailable

#: What is shown in place of a secret.
MASK = "**********"
#: The start of a sealed secret in a parsed Python string.
PARSED = "\0secret:"
#: The start of a sealed secret in a column. Including the opening quote ensures that the backslash
#: is not itself escaped.
STORED = r'"\u0024secret:'

#: The JSON text that parses to `PARSED`.
_TO_PARSE = r'"\u0000secret:'
_SECRET = re.compile(rf'{re.escape(STORED)}([\w=-]*)"', re.ASCII)


def for_parsing(text: str) -> str:
    """Respell the secrets in a column's text, so that they are recognisable after parsing."""
    return text.replace(STORED, _TO_PARSE)


def for_storing(text: str) -> str:
    """Respell the secrets in newly serialized JSON for a column. This undoes `for_parsing`."""
    return text.replace(_TO_PARSE, STORED)


def mask(text: str) -> str:
    """Return the JSON text with asterisks in place of each secret."""
    return _SECRET.sub(f'"{MASK}"', text) if STORED in text else text


def equivalent(one: str, other: str) -> bool:
    """Return whether two JSON texts would be equal if their secrets were decrypted.

    Encrypting one secret twice gives two different tokens, so `==` is not enough.
    """
    if one == other or STORED not in one:
        return one == other
    pieces, other_pieces = _SECRET.split(one), _SECRET.split(other)
    # The pieces alternate between ordinary JSON text and tokens.
    return pieces[::2] == other_pieces[::2] and all(
        map(_same_plaintext, pieces[1::2], other_pieces[1::2])
    )


def _same_plaintext(one: str, other: str) -> bool:
    if one == other:
        return True
    keys = keyring.current()
    data = keys.decrypt(one)
    return data is not None and data == keys.decrypt(other)


def renew(text: str) -> tuple[str, int]:
    """Re-encrypt the secrets in JSON text with the first key of `ENCRYPTION_KEYS`.

    Return the new text, and the number of secrets left unchanged because no key decrypts them.
    """
    keys, unopened = keyring.current(), 0

    def renewed(match: re.Match[str]) -> str:
        nonlocal unopened
        token = keys.renewed(match[1])
        if token is None:
            unopened += 1
        return f'{STORED}{token or match[1]}"'

    return _SECRET.sub(renewed, text), unopened


def for_copying(text: str) -> str:
    """Return JSON text that is about to be copied to another row, re-encrypted if possible.

    `actors_migrate --reencrypt` may have passed the destination row already, and would then miss a
    secret that arrives there under an old key.
    """
    if STORED in text:
        with suppress(SecretUnavailable):
            return renew(text)[0]
    return text


def with_placeholders(text: str) -> tuple[str, Callable[[str], str]]:
    """Replace each secret in JSON text by an ordinary string, as a placeholder.

    Return the new text, and a function that restores the secrets in text derived from it. A
    project's `migrate_state` can thus move a secret without decrypting it.
    """
    if STORED not in text:
        return text, str
    start, secrets = f'"{MASK}{uuid4().hex}-', list[str]()

    def placeholder(match: re.Match[str]) -> str:
        secrets.append(match[0])
        return f'{start}{len(secrets) - 1}"'

    def put_back(changed: str) -> str:
        return re.sub(rf'{re.escape(start)}(\d+)"', lambda match: secrets[int(match[1])], changed)

    return _SECRET.sub(placeholder, text), put_back
