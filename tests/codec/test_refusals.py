"""The codec refuses a value or a type hint that it cannot store, and says where and why."""

import sys
import typing
from collections.abc import Callable, Iterable
from dataclasses import make_dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from django.db import models
from pydantic import AfterValidator, Field

from django_actors.codec import FieldsCodec, ValueCodec
from django_actors.exceptions import InvalidPayload, PayloadTooLarge, UndecodableValue

from . import shapes as s

pytestmark = pytest.mark.databases("sqlite")

LIMIT = 1 << 20
NOW = datetime(2025, 1, 1)


def arguments(**hints):
    return FieldsCodec(hints, place="Cart.add: argument")


def cycle():
    value = [1]
    value.append({"again": value})
    return value


def order(**fields):
    return s.changed(s.Order(orderId=1), **fields)


@pytest.mark.parametrize(
    ("hint", "good", "bad", "words"),
    [
        (Decimal, Decimal(1), 9.99, "x is float 9.99, expected Decimal."),
        (Decimal, Decimal(1), 1, "x is int 1, expected Decimal."),
        (Decimal, Decimal(1), "1", "x is str '1', expected Decimal."),
        (int, 1, True, "x is bool True, expected int."),
        (int, 1, 1.0, "x is float 1.0, expected int."),
        (int, 1, None, "x is None, expected int."),
        (int, 1, object(), "x is object, expected int."),
        (int | str, 1, 1.5, "x is float 1.5, expected int or str."),
        (bool, True, 1, "x is int 1, expected bool."),
        (float, 1, True, "x is bool True, expected float."),
        (float, 1.5, Decimal("1.5"), "x is Decimal, expected float."),
        (float, 2**53, 2**53 + 1, "x is int 9007199254740993, which would come back as float"),
        (str, "a", b"a", "x is bytes b'a'"),
        (bytes, b"abcd", "abcd", "x is str 'abcd', expected bytes."),
        (UUID, UUID(int=1), str(UUID(int=1)), "expected UUID."),
        (date, NOW.date(), NOW, "x is datetime, expected date."),
        (datetime, NOW, NOW.date(), "x is date, expected datetime."),
        (s.Size, s.Size.SMALL, "s", "x is str 's', expected Size."),
        (s.Rank, s.Rank.FIRST, True, "x is bool True, expected Rank."),
        (Literal["a"], "a", "b", "x is str 'b', expected 'a'."),
        (Literal[1], 1, True, "x is bool True"),
        (Annotated[int, Field(gt=0)], 1, 0, "x is int 0: Input should be greater than 0."),
        (Annotated[str, AfterValidator(str.upper)], "A", "a", "would come back as str 'A'"),
        (tuple[int, ...], (1,), [1], "x is list, expected tuple."),
        (list[int], [1], (1,), "x is tuple"),
        (list[int], [1], [1, True], "x[1] is bool True, expected int."),
        (list[int], [1], (n for n in [1]), "x is generator"),
        (frozenset[int], frozenset(), set(), "x is set, expected frozenset."),
        (dict[int, int], {1: 1}, {"1": 1}, "x has the key '1'"),
        (dict[int, int], {1: 1}, {True: 1}, "x has the key 'true', expected int."),
        (dict[str, int], {"1": 1}, {1: 1}, "x has the key 1"),
        (dict[int, int], {7: 1}, {7: "a"}, "x[7] is str 'a', expected int."),
        (s.Line, s.Line("a"), {"sku": "a"}, "x is dict, expected Line."),
        (s.Line, s.Line("a"), s.GiftLine("a"), "x is GiftLine, expected Line."),
        (s.Line | None, None, s.Line("a", 1), "x.price is int 1, expected Decimal."),
        (s.Point | s.Line, s.Line("a"), s.Line("a", 1), "x.price is int 1, expected Decimal."),
        (s.Stamp, s.Stamp(NOW), s.Stamp(1), "x.at is int 1, expected datetime."),
        (s.Order, order(), order(order_id=True), "x.order_id is bool True, expected int."),
        (s.Order, order(), order(_cache=1), "x._cache is int 1, which would come back as int 0."),
        (s.Order, order(), s.RushOrder(orderId=1), "x is RushOrder, expected Order."),
        (s.Order, order(), 5, "x is int 5, expected Order."),
        (s.Address, {"city": "a"}, {}, "x lacks 'city'."),
        (s.Address, {"city": "a"}, {"city": "a", "zip": 1}, "'zip'"),
        (list[s.Pet], [s.Cat()], [s.Line("a")], "x[0] is Line"),
        (Decimal | str, "one", "1", "x is str '1', expected Decimal."),
        (Any, ["1"], [Decimal(1)], "x[0] is Decimal, which would come back as str '1'"),
        (Any, [[1]], [(1,)], "x[0] is tuple, which would come back as list"),
        (Any, {"1": 1}, {1: 1}, "x has the key 1"),
        (Any, {"a": None}, {"a": object()}, "x['a'] is object"),
        (Any, [1.0], [float("inf")], "x[0] is float inf, expected a finite number."),
        (float, 1.0, float("nan"), "x is float nan, expected a finite number."),
        (Decimal, Decimal(1), Decimal("sNaN"), "x is Decimal('sNaN'), expected a finite number."),
        (list[s.Line], [s.Line("\\u0000")], [s.Line("\0")], "x[0].sku holds a NUL character."),
        (str, "\U0001f375", "\ud83c", "x holds a lone surrogate."),
        (dict[str, int], {"a": 1}, {"\0": 1}, "x has a key that holds a NUL character."),
        (int, 10**3999, 10**10_000, "x is an integer of over 4000 digits."),
        (Any, [[1]] * 2, cycle(), "x[1]['again'] contains itself"),
        (Any, s.nested(100), s.nested(101), "nested over 100 levels"),
        (s.Chain, s.Chain(), s.nested(101, s.Chain), "nested over 100 levels"),
        (int, 1, "\n" * 100_000, "x is str '\\n"),
    ],
    ids=lambda item: type(item).__name__,
)
def test_what_would_not_come_back_is_refused_by_naming_its_place(hint, good, bad, words):
    codec = arguments(other=int, x=hint)
    codec.encode({"other": 1, "x": good}, limit=LIMIT)
    with pytest.raises(InvalidPayload, match=r"^Cart\.add: argument x") as refusal:
        codec.encode({"other": 1, "x": bad}, limit=LIMIT)
    assert words in str(refusal.value)
    assert len(str(refusal.value)) < 200
    with pytest.raises(InvalidPayload, match=r"^Cart\.add: result"):
        ValueCodec(hint, place="Cart.add: result").encode(bad, limit=LIMIT)


def test_absurd_depth_is_refused_without_recursing_into_it():
    with pytest.raises(InvalidPayload, match="over 100 levels"):
        arguments(x=Any).encode({"x": s.nested(100_000)}, limit=LIMIT)


def test_the_limit_counts_utf8_bytes():
    codec = ValueCodec(str, place="Cart.add: result")
    assert codec.encode("éé", limit=6) == '"éé"'
    with pytest.raises(PayloadTooLarge, match="result takes at least 6 bytes; the limit is 5"):
        codec.encode("éé", limit=5)


@pytest.mark.parametrize(
    "value",
    ["a" * 2000, ["a" * 900] * 1_000_000, s.nested(60, lambda inner: [inner, inner])],
    ids=["long", "repeated", "doubling"],
)
def test_too_large_a_value_is_named_without_being_written_out(value):
    with pytest.raises(PayloadTooLarge, match=r"argument big.* the limit is 1000"):
        arguments(a=int, big=Any, z=int).encode({"a": 1, "big": value, "z": 1}, limit=1000)


@pytest.mark.parametrize(
    ("hint", "good", "bad", "words"),
    [
        (int, "1", '"1"', "x is str '1', expected int."),
        (Decimal, '"1.5"', "1.5", "x is float 1.5, expected Decimal."),
        (Decimal, '"1.5"', '"NaN"', "finite"),
        (float, "1e300", "1e999", "finite"),
        (datetime, '"2025-01-01T00:00Z[UTC]"', '"2025-01-01T00:00Z[No/Where]"', "datetime"),
        (s.Size, '"s"', '"xl"', "x is str 'xl', expected Size."),
        (s.Line, '{"sku":"a"}', "{}", "x lacks 'sku'."),
        (s.Line, '{"sku":"a"}', '{"sku":"a","new":1}', "x['new'] is not a field"),
        (s.Attachment, '{"data":""}', '{"data":"","new":1}', "x['new'] is not a field"),
        (s.Order, '{"order_id":1}', '{"order_id":1,"new":1}', "x['new'] is not a field"),
        (s.Address, '{"city":"a"}', '{"city":"a","new":1}', "x['new'] is not a field"),
    ],
)
def test_stored_text_that_no_longer_fits_names_the_field(hint, good, bad, words):
    codec = arguments(x=hint)
    codec.decode(f'{{"x":{good}}}')
    with pytest.raises(UndecodableValue, match="argument x") as refusal:
        codec.decode(f'{{"x":{bad}}}')
    assert words in str(refusal.value)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, "\ud800"], ids=len)
def test_text_that_is_no_json_object_is_undecodable(text):
    with pytest.raises(UndecodableValue):
        arguments(x=int).decode(text)


@pytest.mark.parametrize(
    ("hint", "fix"),
    [
        (models.Model, "primary key"),
        (list[models.Model], "primary key"),
        (Callable[[], int], "no stored form"),
        (Iterable[int], "no stored form"),
        (type, "no stored form"),
        (dict[tuple[int, int], int], "keys must be simple"),
        (make_dataclass("Early", [("late", "Late")]), "Define Late"),
    ],
)
def test_a_hint_that_cannot_be_stored_is_refused_at_once_with_the_fix(hint, fix):
    with pytest.raises(TypeError, match=f"Cart.add: argument x .*{fix}"):
        arguments(fine=int, x=hint)
    with pytest.raises(TypeError, match=f"Cart.add: result .*{fix}"):
        ValueCodec(hint, place="Cart.add: result")


def test_the_standard_typed_dict_works_or_says_which_to_import():
    class Row(typing.TypedDict):
        a: int

    if sys.version_info >= (3, 12):
        assert arguments(x=Row).encode({"x": {"a": 1}}, limit=LIMIT) == '{"x":{"a":1}}'
    else:
        with pytest.raises(TypeError, match="import TypedDict from typing_extensions"):
            arguments(x=Row)
