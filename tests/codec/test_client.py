"""JSON that a client wrote, read by type hints."""

from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AwareDatetime, BeforeValidator, Field

from django_actors.codec import ClientReader, FieldsCodec, ValueCodec, same
from django_actors.exceptions import InvalidPayload, UndecodableValue
from tests.codec import shapes
from tests.codec.shapes import Box, Line

pytestmark = pytest.mark.databases("sqlite")

LONG = "0.10000000000000000000000000000000010"


def read(hint, text):
    return ClientReader({"x": hint}, place="argument").read(f'{{"x": {text}}}')["x"]


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (Decimal, str(10**40 + 1), Decimal(10**40 + 1)),
        (Decimal, LONG, Decimal(LONG)),
        (Decimal, f'"{LONG}"', Decimal(LONG)),
        (Decimal, "-1.50e400", Decimal("-1.50e400")),
        (Decimal | None, "9.90", Decimal("9.90")),
        (int | Decimal, "9.90", Decimal("9.90")),
        (int | Decimal, "9", 9),
        (float | Decimal, "1.5", 1.5),
        (dict[int, list[Decimal]], f'{{"1": [{LONG}]}}', {1: [Decimal(LONG)]}),
        (Sequence[Decimal], "[1.10]", [Decimal("1.10")]),
        (Line, '{"sku": "a", "price": 1.10}', Line("a", Decimal("1.10"))),
        (Box[Decimal], '{"item": 1.10}', Box[Decimal](item=Decimal("1.10"))),
        (float, "1e2", 100.0),
        (Any, '{"a": [0.1, 1, "]]"]}', {"a": [0.1, 1, "]]"]}),
        (datetime, '"2030-06-03T10:00:00.000Z"', datetime(2030, 6, 3, 10, tzinfo=UTC)),
        (datetime, '"2030-06-03T10:00"', datetime(2030, 6, 3, 10)),
    ],
)
def test_a_value_keeps_every_digit_and_can_be_stored(hint, text, expected):
    value = read(hint, text)
    assert repr(value) == repr(expected)
    _, stored = FieldsCodec({"x": hint}, place="argument").round_trip({"x": value}, limit=1000)
    assert repr(stored["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (shapes.Colour, shapes.Colour.GREY),
        (shapes.Access, shapes.Access.READ | shapes.Access.WRITE),
        (shapes.Stamp, shapes.Stamp(datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=2))))),
        (shapes.Chain, shapes.Chain(shapes.Chain())),
        (shapes.Attachment, shapes.Attachment(b"\xff")),
        (shapes.Address, {"city": "Bern"}),
        (shapes.Order, shapes.Order(orderId=1)),
        (shapes.Prepared, shapes.Prepared(prices=(Decimal(1),), lines={1: Line("a")})),
        (shapes.Pet, shapes.Dog()),
        (shapes.Blobs, shapes.Blobs([b"a"])),
        (frozenset[UUID], frozenset({UUID(int=1)})),
        (deque[tuple[timedelta, float]], deque([(timedelta(days=1), 0.5)])),
    ],
)
def test_a_stored_form_is_read_too(hint, value):
    assert same(value, read(hint, ValueCodec(hint, place="x").encode(value, limit=1000)))


@given(st.decimals(allow_nan=False, allow_infinity=False).filter(bool))
def test_any_decimal_survives_as_a_json_number(number):
    assert read(Decimal, number).as_tuple() == number.as_tuple()


def test_a_stored_decimal_is_still_only_ever_a_string():
    with pytest.raises(UndecodableValue):
        ValueCodec(Decimal, place="x").decode("1.5")


@pytest.mark.parametrize(
    ("hint", "text", "cause"),
    [
        (Decimal, "true", "x is bool True, expected Decimal"),
        (Decimal, '"1,5"', "x is str '1,5', expected Decimal"),
        (Decimal, '"NaN"', "finite"),
        (Decimal, "1e999999999", "exponent"),
        (Decimal, "1e99999999999999999999999", "expected Decimal"),
        (Annotated[Decimal, Field(decimal_places=2)], "1.234", "2 decimal places"),
        (list[Line], '[{"sku": 1.5}]', r"x\[0\]\['sku'\] is float 1.5, expected str"),
        (int, "2.0", "x is float 2.0, expected int"),
        (float, "1e999", "finite"),
        (float, "NaN", "NaN is not a JSON number"),
        (Any, "-Infinity", "-Infinity is not a JSON number"),
        (Any, '[{"a": 1, "\\u0061": 2}]', "duplicate name, 'a'"),
        (datetime, '"2030-06-03"', "expected datetime"),
        (AwareDatetime, '"2030-06-03T10:00"', "timezone"),
        (Annotated[int, BeforeValidator(lambda value: value["secret"])], "{}", "KeyError.$"),
        pytest.param(int, "9" * 4001, "over 4000 digits", id="long"),
        pytest.param(Any, "[" * 101 + "]" * 101, "over 100 levels", id="deep"),
        pytest.param(Any, '"' + '\\"' * 500_000, "Unterminated string", id="unclosed"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(hint, text, cause):
    with pytest.raises(InvalidPayload, match=cause):
        read(hint, text)


def test_what_is_just_within_the_limits_is_read():
    assert read(Any, "[" * 100 + "null" + "]" * 100) == shapes.nested(100)
    assert read(int, "-" + "9" * 4000) == 1 - 10**4000
    assert read(str, '"\\"' + "[" * 200 + '"') == '"' + "[" * 200
