"""Parse and show an amount of memory, for the options `max_memory` and `--max-memory`."""

import re
import reprlib
import unicodedata

from django_actors.exceptions import InvalidPayload

_MIB = 1024**2
#: No Python process that has loaded Django is this small, so a lower limit has the wrong unit.
_SMALLEST = 16 * _MIB
_LARGEST = 1024**5
#: The bytes in each unit. A bare letter is binary, as for Docker and systemd.
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *([a-z]*)")
_EXAMPLES = "such as '512MiB' or '1.5GB'"


def memory_size(value: object, name: str) -> int:
    """Return the bytes in a size that is given as text or as a whole number of bytes.

    Raise `InvalidPayload`, whose text calls the value `name`.
    """
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    match = _SIZE.fullmatch(text) if isinstance(value, str | int) else None
    if not match or match[2] not in _BYTES:
        raise InvalidPayload(f"{name} is {reprlib.repr(value)}, expected a size {_EXAMPLES}.")
    size = round(float(match[1]) * _BYTES[match[2]])
    if not _SMALLEST <= size <= _LARGEST:
        raise InvalidPayload(
            f"{name} is {value!r}, which is {size:,} bytes. Expected 16 MiB to 1 PiB, written with "
            f"a unit, {_EXAMPLES}."
        )
    return size


def in_mebibytes(size: int) -> str:
    """Return a number of bytes as text for a log or an error."""
    return f"{size / _MIB:,.0f} MiB"
