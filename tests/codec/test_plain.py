"""JSON and text that are stored with no type hint, and the comparison of values."""

from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from django_actors.codec import clean_text, encode_plain, same
from django_actors.exceptions import InvalidPayload, PayloadTooLarge

from . import shapes as s

pytestmark = pytest.mark.databases("sqlite")

REPEATED = datetime(2025, 10, 26, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        ({"a": ["1"]}, {"a": [Decimal(1)]}, "payload['a'][0] is Decimal, expected dict, list"),
        ([1], (1,), "payload is tuple"),
        ({s.Size.SMALL: s.Size.SMALL}, {1: 1}, "payload has a key that is int 1, expected str."),
        ([1.0], [float("nan")], "payload[0] is float nan"),
        ("\\u0000", "\0", "payload holds a NUL character."),
        ({"é": 1}, {"\udc00": 1}, "payload has a key that holds a lone surrogate."),
        (s.nested(100), s.nested(101), "over 100 levels"),
    ],
)
def test_only_plain_json_is_a_payload(good, bad, words):
    encode_plain(good, place="payload", limit=1000)
    with pytest.raises(InvalidPayload) as refusal:
        encode_plain(bad, place="payload", limit=1000)
    assert words in str(refusal.value)


def test_a_payload_may_fill_its_limit_but_not_pass_it():
    assert encode_plain(["é"], place="payload", limit=6) == '["é"]'
    with pytest.raises(PayloadTooLarge, match="payload takes at least 6 bytes; the limit is 5"):
        encode_plain(["é"], place="payload", limit=5)


@pytest.mark.parametrize(
    ("value", "equal", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}),
        ({0, 8}, {8, 0}, {False, 8}),
        (Decimal("1.0"), Decimal("1.00"), Decimal("1.01")),
        ([1], [1.0], [True]),
        ([1, 2], [1, 2], [2, 1]),
        ({1: "a"}, {1: "a"}, {True: "a"}),
        (s.Incomparable(1), s.Incomparable(1), s.Incomparable(True)),
        (REPEATED, REPEATED.astimezone(UTC), REPEATED.replace(fold=1)),
    ],
)
def test_sameness_is_about_meaning_and_not_spelling(value, equal, other):
    assert same(value, equal)
    assert same(equal, value)
    assert not same(value, other)
    assert not same(other, value)


def test_cleaned_text_shows_what_was_replaced_and_where_it_was_cut():
    assert clean_text("café", 4) == "café"
    assert clean_text("a\0b\ud800", 100) == "a\\x00b\\ud800"
    assert clean_text("a" * 1000, 4) == "aaa…"
    assert len(clean_text("\0" * 10, 10)) == 10
