"""Text that release 0.1 stores. Whatever pydantic is installed must read it, and write the same."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from django_actors.codec import ValueCodec, same

from . import shapes as s

pytestmark = pytest.mark.databases("sqlite")

AT = datetime(2031, 1, 2, 3, 4, tzinfo=UTC)


@pytest.mark.parametrize(
    ("hint", "value", "text"),
    [
        (
            s.Order,
            s.Order(orderId=1, hidden="h", at=AT),
            '{"order_id":1,"data":"/w==","hidden":"h","at":"2031-01-02T03:04:00+00:00"}',
        ),
        (s.Open, s.Open(name="a", more=[1]), '{"name":"a","more":[1]}'),
        (
            s.Prepared,
            s.Prepared(prices=(Decimal("1.50"),), lines={2: s.Line("a")}),
            '{"prices":["1.50"],"lines":{"2":{"sku":"a","price":"1"}}}',
        ),
        (s.Tree, s.Tree(children=[s.Tree()]), '{"children":[{"children":[]}]}'),
        (s.Box[bytes], s.Box[bytes](item=b"\xfb"), '{"item":"+w=="}'),
        (list[s.Pet], [s.Dog(), s.Cat()], '[{"kind":1},{"kind":"cat"}]'),
        (s.Blobs, s.Blobs([b"\xff"]), '["/w=="]'),
        (s.Attachment, s.Attachment(b"\xfb"), '{"data":"+w=="}'),
        (s.GiftLine, s.GiftLine("a", note="n"), '{"sku":"a","price":"1","note":"n"}'),
        (s.Stamp, s.Stamp(AT), '["2031-01-02T03:04:00+00:00",""]'),
        (s.Address, {"city": "Ely"}, '{"city":"Ely"}'),
        (tuple[s.Colour, timedelta], (s.Colour.GREY, timedelta(hours=25)), '[[9,9,9],"P1DT1H"]'),
    ],
)
def test_a_sample_is_read_and_written_as_it_was(hint, value, text):
    codec = ValueCodec(hint, place="sample")
    assert same(value, codec.decode(text))
    assert codec.encode(value, limit=1000) == text
