"""The types that the codec's tests store."""

import enum
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, TypeVar

import pydantic
from django.db import models
from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator
from typing_extensions import TypedDict

T = TypeVar("T")


class Size(models.TextChoices):
    SMALL = "s"


class Rank(enum.IntEnum):
    FIRST = 1


class Colour(enum.Enum):
    RED = 1
    GREY = (9, 9, 9)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Line:
    sku: str
    price: Decimal = Decimal(1)


@dataclass
class GiftLine(Line):
    note: str = ""


@dataclass(frozen=True, slots=True)
class Point:
    x: float


@dataclass
class Chain:
    next: "Chain | None" = None


@dataclass
class Counted:
    words: list[str]
    edits: int = field(init=False, default=0)
    length: int = field(init=False)

    def __post_init__(self):
        self.length = len(self.words)


@dataclass(eq=False)
class Incomparable:
    count: int


@pydantic.dataclasses.dataclass
class Attachment:
    data: bytes


class Stamp(NamedTuple):
    at: datetime
    data: bytes = b""


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    data: bytes = b"\xff"
    hidden: str = Field("", exclude=True)
    at: datetime | None = None
    _cache: int = 0

    @computed_field
    @cached_property
    def double(self) -> int:
        return self.order_id * 2


class RushOrder(Order):
    hours: int = 1


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class Prepared(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)
    prices: tuple[Decimal, ...]
    lines: dict[int, Line]

    @model_validator(mode="before")
    @classmethod
    def prepare(cls, data):
        return data


class Tree(BaseModel):
    children: list["Tree"] = []


class Box(BaseModel, Generic[T]):
    item: T


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal[Colour.RED] = Colour.RED


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Blobs = pydantic.RootModel[list[bytes]]


def changed(instance, **fields):
    for name, value in fields.items():
        setattr(instance, name, value)
    return instance


def nested(levels, wrap=lambda inner: [inner], inner=None):
    for _ in range(levels):
        inner = wrap(inner)
    return inner
