"""Turn Python values into the JSON text that is stored in a column, and back.

Actor state, arguments, results and delivery payloads all pass through this package. Its one rule is
that a value is stored only if it would be read back equal. A bad value therefore fails in the code
that sent it, and not later in a worker. Nothing here uses a database.

When an actor or a channel is registered, each type hint gets a `ValueCodec` (for one value) or a
`FieldsCodec` (for named values), both in `typed.py`. `schemas.py` asks pydantic for the hint's
schema and rewrites the schema to be exact. `scalars.py` has the text forms of dates, bytes and the
like.

Writing a value (`converters.py`) has three steps:

1. `plain.screen` walks the value, and refuses what no hint could store: a cycle, a NUL character,
   NaN, or too much data.
2. Pydantic writes the JSON, and reads the JSON back.
3. The copy is compared with the value. If `==` is false, `comparison.py` looks for the difference
   and `flaws.py` words the error, as in "Cart.add: argument items[2].price is str '9', expected
   int."

Reading is a single call of pydantic's validator. JSON with no type hint goes through `plain.py`,
and JSON from an HTTP client through `client.py`. JSON cannot say which fields of a pydantic model
were set explicitly, so `fields_set.py` records that separately.

`pieces.py` converts only those parts of a large state that a turn has changed. `mutations.py` finds
the changes.

A *secret* is a value with the hint `SecretStr` or `SecretBytes`. A hint with no secret skips nearly
all of the following.

- `secrets.py` adds encryption and decryption to the schema, with the keys of `keyring.py`. An
  encrypted secret is called *sealed*.
- `sealed.py` defines how a sealed secret is spelled in JSON. Other code can thus mask, compare and
  re-encrypt stored secrets without knowing the hint.
- `redaction.py` remembers the secrets that running work has used, and masks them in that work's
  errors.

Many functions take a `place`: the words that start an error message and say whose value it is, such
as "Cart.add: result". A `limit` is a size in bytes of UTF-8 unless its function says otherwise.
"""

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
