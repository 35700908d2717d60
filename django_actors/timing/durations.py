"""Parse a duration that is written as text, in a setting, an argument or a command's option."""

import re
import reprlib
import unicodedata
from datetime import timedelta
from fractions import Fraction

#: The length of each unit in microseconds, under each spelling of the unit.
_MICROSECONDS = {
    name: length // timedelta(microseconds=1)
    for names, length in {
        "ms msec msecs millisecond milliseconds": timedelta(milliseconds=1),
        "s sec secs second seconds": timedelta(seconds=1),
        "m min mins minute minutes": timedelta(minutes=1),
        "h hr hrs hour hours": timedelta(hours=1),
        "d day days": timedelta(days=1),
        "w wk wks week weeks": timedelta(weeks=1),
    }.items()
    for name in names.split()
}
#: These units are refused with their own message, since their length varies.
_CALENDAR_UNITS = {"mo", "mos", "mon", "mons", "month", "months", "y", "yr", "yrs", "year", "years"}
_LONGEST_TEXT = 200
_UNITS = "ms, s, m, h, d or w, as in 7d or 1h30m"

_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]++)")
_TERMS = re.compile(rf"{_TERM.pattern}(?: ?,? ?(?:and )?{_TERM.pattern})*")
_ISO = re.compile(rf"p((?:{_NUMBER}[ymwd])*)(?:t((?:{_NUMBER}[hms])+))?")


def parse_duration(text: str) -> timedelta:
    """Parse `7d`, `1h 30m`, `1.5 hours`, `PT1H30M` and the like, or raise `ValueError`."""
    try:
        return timedelta(microseconds=round(_microseconds(text)))
    except OverflowError:
        raise ValueError(f"{reprlib.repr(text)} is too long a duration.") from None
    except ValueError as error:
        raise ValueError(f"{reprlib.repr(text)} {error}.") from None


def _microseconds(text: str) -> Fraction:
    """Return the exact length. An error's text continues a sentence that starts with the input."""
    words = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    if len(words) > _LONGEST_TEXT:
        raise OverflowError
    if re.match(r"[-\N{MINUS SIGN}] ?[0-9.p]", words):
        raise ValueError("is negative; a duration is zero or more")
    if re.fullmatch(_NUMBER, words):
        raise ValueError(f"has no unit; add one of {_UNITS}")
    if re.fullmatch(f"(?:{_NUMBER}) ?m", words) and "M" in text:
        raise ValueError("could be minutes or months; write minutes as in 5m, or use days")
    if iso := _ISO.fullmatch(words.replace(",", ".")):
        # Before the T, ISO 8601's M means months.
        words = iso[1].replace("m", "mo") + (iso[2] or "")
    if not _TERMS.fullmatch(words):
        raise ValueError(f"is not a duration; write numbers with the units {_UNITS}")
    total = Fraction()
    for number, unit in _TERM.findall(words):
        if unit in _CALENDAR_UNITS:
            raise ValueError("counts months or years, whose length varies; use days, as in 30d")
        if unit not in _MICROSECONDS:
            raise ValueError(f"has the unknown unit {unit!r}; use {_UNITS}")
        total += Fraction(number) * _MICROSECONDS[unit]
    return total
