"""Values to stored JSON text and back. What would not come back equal is refused."""

from django_actors.codec.client import ClientReader
from django_actors.codec.comparison import same
from django_actors.codec.plain import clean_text, dumps, encode_plain, loads, masked
from django_actors.codec.typed import FieldsCodec, ValueCodec

__all__ = [
    "ClientReader",
    "FieldsCodec",
    "ValueCodec",
    "clean_text",
    "dumps",
    "encode_plain",
    "loads",
    "masked",
    "same",
]
