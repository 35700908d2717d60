"""Numbers as a client wrote them, since only the hint can say whether a float will do."""

from decimal import Decimal
from typing import Any, Self

from django_actors.codec.scalars import text_reader
from django_actors.codec.screening import MAX_DIGITS

_read_text = text_reader("decimal")


class WrittenFloat(float):
    """A JSON number with a fraction or an exponent, which keeps its digits for a `Decimal`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


# Errors name a value by its type.
WrittenFloat.__name__ = "float"


def read_float(value: Any) -> Any:
    return float(value) if isinstance(value, WrittenFloat) else value


def read_decimal(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        value = value.text
    number = Decimal(value) if type(value) is int else _read_text(value)
    # A dozen characters can stand for a number that takes hours to make an int of.
    if isinstance(number, Decimal) and abs(number.adjusted()) >= MAX_DIGITS:
        raise ValueError(f"a Decimal's exponent must be within {MAX_DIGITS} of zero")
    return number
