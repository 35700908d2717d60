"""One value of each stored form. Releases have stored it, so only add fields, with defaults."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Card:
    number: int
    kind: Literal["card"] = "card"


@dataclass
class Voucher:
    number: int
    kind: Literal["voucher"] = "voucher"


class Size(TypedDict):
    width: float


class Owner(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


@dataclass
class Things:
    text: str
    huge: int
    ratio: float
    price: Decimal
    moments: list[datetime]
    day: date
    hour: time
    length: timedelta
    token: UUID
    blob: bytes
    colour: Colour
    tags: set[str]
    frozen: frozenset[int]
    pair: tuple[int, str]
    by_number: dict[int, str]
    payment: Card | Voucher
    size: Size
    owner: Owner
    plain: Any


PLAIN = {"z": [1, 1.0, True, None], "a": {"é": 2**70}}

THINGS = Things(
    text='it\'s "100%" \\ 茶 🍵\n',
    huge=10**30 + 1,
    ratio=0.1 + 0.2,
    price=Decimal("9.90"),
    moments=[
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2025, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
        datetime(2025, 1, 2, 3, 4),
    ],
    day=date(2024, 2, 29),
    hour=time(23, 59, 1),
    length=timedelta(days=-1, microseconds=1),
    token=UUID("12345678-1234-4678-9234-567812345678"),
    blob=b"\x00\xfb\xff",
    colour=Colour.RED,
    tags={"only"},
    frozen=frozenset({7}),
    pair=(1, "one"),
    by_number={2: "two", 1: "one"},
    payment=Voucher(5),
    size={"width": 1e300},
    owner=Owner(fullName="Ada"),
    plain=PLAIN,
)
