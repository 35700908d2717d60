"""A value of each supported type is read back equal to what was stored."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.utils.safestring import mark_safe
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AwareDatetime, Field

from django_actors.codec import FieldsCodec, ValueCodec, dumps, encode_plain, loads, same

from . import shapes as s

pytestmark = pytest.mark.databases("sqlite")

LIMIT = 1 << 20
BERLIN = ZoneInfo("Europe/Berlin")
REPEATED = datetime(2025, 10, 26, 2, 30, tzinfo=BERLIN, fold=1)


def through(hint, value):
    codec = ValueCodec(hint, place="Cart.add: result")
    return codec.decode(codec.encode(value, limit=LIMIT))


def reordered():
    recent = OrderedDict(a=1, b=2)
    recent.move_to_end("a")
    return recent


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (None, None),
        (bool, True),
        (int, -(10**4000) + 1),
        (str, "é\N{TEACUP WITHOUT HANDLE} \\u0000"),
        (list[float], [1e300, -0.0, 0.1, 5e-324]),
        (Any, {"z": [1e300, -0.0, 1.0, 2**200, True, None], "a": {}}),
        (
            list[Decimal],
            [Decimal("1.10"), Decimal("1E+3"), Decimal("-0"), Decimal("1." + "3" * 60)],
        ),
        (datetime, datetime(2025, 1, 2, 3, 4, 5, 6)),
        (datetime, datetime(2025, 1, 2, tzinfo=UTC)),
        (AwareDatetime, REPEATED),
        (datetime, REPEATED.replace(fold=0)),
        (datetime, datetime(2025, 3, 30, 2, 30, tzinfo=BERLIN)),
        (datetime, datetime(1800, 1, 1, tzinfo=BERLIN)),
        (list[date | datetime | time], [date.min, datetime(2025, 1, 1), time(1, 2, tzinfo=UTC)]),
        (list[timedelta], [timedelta(microseconds=-1), timedelta(days=400), timedelta.max]),
        (UUID, UUID(int=7)),
        (bytes, bytes(range(256))),
        (tuple[s.Size, s.Rank, s.Colour], (s.Size.SMALL, s.Rank.FIRST, s.Colour.GREY)),
        (s.Access, s.Access.READ | s.Access.WRITE),
        (set[int], {1, 2}),
        (frozenset[tuple[int, str]], frozenset({(1, "a")})),
        (dict[int, str], {2: "b", 1: "a"}),
        (dict[UUID, Decimal], {UUID(int=1): Decimal(1)}),
        (dict[s.Size, dict[s.Rank, int]], {s.Size.SMALL: {s.Rank.FIRST: 1}}),
        (dict[s.Colour, int], {s.Colour.RED: 1}),
        (dict[datetime, dict[bytes, int]], {REPEATED: {b"\xff": 1}}),
        (dict[float, dict[bool, int]], {0.5: {True: 1}}),
        (list[Literal["a", 2, s.Colour.RED]], ["a", 2, s.Colour.RED]),
        (list[int | float | bool | Decimal | None], [1, 1.0, True, Decimal(1), None]),
        (list[s.Line | s.Point | s.Order], [s.Point(1.0), s.Order(orderId=1), s.Line("a")]),
        (list[s.Pet], [s.Dog(), s.Cat()]),
        (Annotated[Decimal, Field(gt=0, decimal_places=2)], Decimal("9.99")),
        (s.Address, {"city": "Oslo"}),
        (s.Address, {"floor": 2, "city": "Oslo"}),
        (s.Stamp, s.Stamp(REPEATED, b"\xff")),
        (s.Counted, s.changed(s.Counted(["a"]), edits=3)),
        (s.Attachment, s.Attachment(b"\xff")),
        (s.Order, s.Order(orderId=1, hidden="kept", at=REPEATED)),
        (s.Open, s.Open(name="a", more=[1])),
        (s.Prepared, s.Prepared(prices=(Decimal(1),), lines={1: s.Line("a")})),
        (s.Tree, s.Tree(children=[s.Tree()])),
        (s.Box[Decimal], s.Box[Decimal](item=Decimal(1))),
        (s.Blobs, s.Blobs([b"\xff"])),
        (Sequence[bytes], [b"\xff"]),
        (Mapping[str, s.Line], {"a": s.Line("a")}),
        (deque[Decimal], deque([Decimal(1)])),
        (Counter[str], Counter("aab")),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (OrderedDict[str, int], reordered()),
        (tuple[IPv4Address, PurePosixPath], (IPv4Address(1), PurePosixPath("a/b"))),
        (Any, s.nested(100)),
        (s.Chain, s.nested(100, s.Chain)),
    ],
    ids=lambda item: type(item).__name__,
)
def test_a_value_comes_back_as_it_went_in(hint, value):
    _, copy = FieldsCodec({"x": hint}, place="Cart: state field").round_trip(
        {"x": value}, limit=LIMIT
    )
    for back in (through(hint, value), copy["x"]):
        assert back == value
        assert hint is s.Address or repr(back) == repr(value)


def test_an_int_will_do_for_a_float_and_a_str_subclass_for_a_str():
    assert repr(through(float, 2)) == "2.0"
    assert repr(through(list[str], [s.Size.SMALL, mark_safe("<b>")])) == "['s', '<b>']"


def test_a_dataclass_without_equality_is_compared_by_its_fields():
    assert through(s.Incomparable, s.Incomparable(3)).count == 3


def test_storing_a_model_leaves_its_own_behaviour_alone():
    order = s.Order(orderId=2, data=b"a")
    assert order.double == through(s.Order, order).double == 4
    assert s.Order.model_validate({"orderId": "2", "other": 1}).order_id == 2


def test_a_datetime_keeps_its_instant_when_the_rules_of_its_zone_change():
    back = ValueCodec(datetime, place="result").decode('"2025-01-01T12:00:00+05:00[Europe/Berlin]"')
    assert (back.hour, back.tzinfo) == (8, BERLIN)


def test_named_values_are_compact_and_in_the_order_of_the_hints_whatever_their_names():
    names = ["schema", "model_config", "copy", "self", "type", "name", "_x", "é"]
    codec = FieldsCodec(dict.fromkeys(names, str), place="Cart.add: argument")
    text = codec.encode(dict.fromkeys(reversed(names), "é"), limit=LIMIT)
    assert text == "{" + ",".join(f'"{name}":"é"' for name in names) + "}"


def test_there_may_be_no_names():
    assert FieldsCodec({}, place="Cart.add: argument").round_trip({}, limit=2) == ("{}", {})


def test_the_copy_shares_nothing_with_the_original():
    codec = FieldsCodec({"a": list[s.Line], "b": Any, "c": s.Line}, place="Cart: state field")
    values = {"a": [s.Line("a")], "b": {"k": []}, "c": s.Line("c")}
    _, copy = codec.round_trip(values, limit=LIMIT)
    assert copy["a"][0] is not values["a"][0]
    assert copy["b"]["k"] is not values["b"]["k"]


def test_missing_names_are_absent_and_unknown_ones_are_kept_as_plain_json():
    codec = FieldsCodec({"total": Decimal, "count": int}, place="Cart: state field")
    assert codec.decode('{"new":["1.5"],"total":"2"}') == ({"total": 2}, {"new": ["1.5"]})


def test_a_nested_field_added_with_a_default_decodes():
    assert ValueCodec(s.Line, place="result").decode('{"sku":"a"}') == s.Line("a")
    assert ValueCodec(s.Order, place="result").decode('{"order_id":1}') == s.Order(orderId=1)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=10,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(JSON)
def test_any_plain_json_comes_back_exactly(value):
    text = encode_plain(value, place="payload", limit=LIMIT)
    assert text == dumps(value) == encode_plain(value, place="payload", limit=len(text.encode()))
    assert repr(loads(text)) == repr(through(Any, value)) == repr(value)


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (float, FLOATS),
        (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
        (datetime, st.datetimes(timezones=st.none() | st.sampled_from([UTC, BERLIN]))),
        (timedelta, st.timedeltas()),
        (dict[int, bytes], st.dictionaries(st.integers(), st.binary())),
        (set[UUID | date], st.sets(st.uuids() | st.dates())),
        (list[s.Line], st.lists(st.builds(s.Line, TEXT))),
    ],
)
@seeded
@given(st.data())
def test_any_value_of_a_hint_comes_back_equal(hint, values, data):
    value = data.draw(values)
    back = through(hint, value)
    assert back == value
    assert same(back, value)
