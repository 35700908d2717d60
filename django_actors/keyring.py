"""Encrypt and decrypt with the keys in the setting `ENCRYPTION_KEYS`.

The codec uses this module for `SecretStr` and `SecretBytes` values. The first key encrypts, and
every key is tried for decrypting, so that keys can be rotated. A *token* is Fernet's ciphertext.

Error reports show each frame's variables, so no exception may be raised from a frame that holds a
key. That is why the private functions return a problem as text, for their callers to raise.
"""

from collections.abc import Sequence
from functools import lru_cache

from django.conf import settings

from django_actors.exceptions import SecretUnavailable

SETTING = 'DJANGO_ACTORS["ENCRYPTION_KEYS"]'


class Keyring:
    """A list of Fernet keys. The optional package `cryptography` is imported when one is built."""

    def __init__(self, keys: Sequence[str | bytes]) -> None:
        from cryptography.fernet import Fernet, InvalidToken, MultiFernet

        fernets = [Fernet(key) for key in keys]
        self._first, self._all, self._invalid = fernets[0], MultiFernet(fernets), InvalidToken

    def encrypt(self, data: bytes) -> str:
        return self._first.encrypt(data).decode()

    def decrypt(self, token: str) -> bytes | None:
        """Return the plaintext, or None if no key decrypts the token."""
        try:
            return self._all.decrypt(token)
        except self._invalid:
            return None

    def renewed(self, token: str) -> str | None:
        """Return the token re-encrypted with the first key, or None if no key decrypts it.

        A token that already uses the first key is returned unchanged.
        """
        try:
            # This checks the token's signature against the first key, without decrypting.
            self._first.extract_timestamp(token)
        except self._invalid:
            try:
                return self._all.rotate(token).decode()
            except self._invalid:
                return None
        return token


def _configured() -> Keyring | str | None:
    return _load(getattr(settings, "DJANGO_ACTORS", {}).get("ENCRYPTION_KEYS"))


def current() -> Keyring:
    """Return the configured keys, or raise `SecretUnavailable` if they are missing or malformed."""
    found = _configured()
    if isinstance(found, Keyring):
        return found
    raise SecretUnavailable(f"{SETTING}: {found}" if found else f"{SETTING} is not set.")


def parse(value: object) -> Keyring | None:
    """Validate the setting's value for `conf.py`. Return None if the value has no keys."""
    found = _load(value)
    # The keys must not be among this frame's variables when it raises.
    del value
    if isinstance(found, str):
        raise ValueError(found)
    return found


def _load(value: object) -> Keyring | str | None:
    """Return the keyring, or None if there are no keys, or text that says what is wrong."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return f"expected a list of keys, got {type(value).__name__}."
    for number, key in enumerate(value, 1):
        if not isinstance(key, str | bytes):
            return f"key {number} of {len(value)} is {type(key).__name__}, expected str or bytes."
    return _build(tuple(value)) if value else None


@lru_cache(maxsize=1)
def _build(keys: tuple[str | bytes, ...]) -> Keyring | str:
    for number, key in enumerate(keys, 1):
        try:
            Keyring([key])
        except ImportError:
            return 'it needs cryptography: pip install "django-actors[encryption]".'
        except ValueError:
            return (
                f"key {number} of {len(keys)} is not 32 bytes in URL-safe base64. "
                "Make one with cryptography.fernet.Fernet.generate_key()."
            )
    return Keyring(keys)
