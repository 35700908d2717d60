"""Converts an actor's state between its stored JSON and the values that a turn works on.

Each turn gets freshly decoded values, so a turn that fails leaves no trace in the next turn's
state. State that was stored at an older `state_version` goes through the class's `migrate_state`
first. A large state is not converted whole by each turn of a batch: see `codec.pieces`.

Beside the JSON, the column `fields_set` records which fields of pydantic models were set
explicitly. It holds `[checksum, tree]`: the checksum of the JSON that it describes, and a tree in
the format of `codec.fields_set`. Each node of the tree is `[names that were set, subtrees by
name]`. The root stands for the state and not for a model, so its names are None.

A *turn* is one run of an operation. `kind` is the registered description of the actor's class, and
`kind.state` converts its fields. `sealed` handles the fields that are stored encrypted.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

from django_actors.codec import dumps, encode_plain, fields_set, loads, redaction, same, sealed
from django_actors.codec.pieces import Pieces
from django_actors.conf import settings
from django_actors.current_turn import Turn
from django_actors.exceptions import QueryMutatedState, UndecodableValue
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.records import ErrorInfo
from django_actors.registry import ActorType, Operation, Unrunnable, actor_types

#: The text of the columns `state` and `fields_set`, and a fresh copy of the values in that text.
Encoded = tuple[str, str | None, dict[str, Any] | Pieces]

#: A state is converted in pieces if it has this many values for each of its fields. Each field
#: takes at least one piece, so with fewer values the pieces would cost more time than they save.
LARGE_STATE = 100


class State:
    """One actor's state during one transaction. `changed` says whether it must be saved."""

    def __init__(self, kind: ActorType, instance: InstanceRow) -> None:
        self.kind = kind
        self.text, self.fields_set = instance.state, instance.fields_set
        self.version = version = instance.state_version
        self.changed = False
        self._stored_version = version
        #: Stored fields that the class does not declare.
        self._undeclared: dict[str, Any] = {}
        #: The copy that `encode` made to check its text. The next turn uses it, to save decoding.
        self._decoded: dict[str, Any] | Pieces | None = None
        #: For a large state: how long its decoding took, and its first encoding as `Pieces`.
        self._decoding_seconds = self._dividing_seconds = 0.0

    @classmethod
    def of(cls, address: Address, instance: InstanceRow) -> State:
        return cls(actor_types[address.actor_type], instance)

    def operation(self, name: str) -> Operation:
        """Return the named operation. `Unrunnable` leaves the message for another process."""
        if name not in self.kind.operations:
            raise Unrunnable(f"{self.kind.name} has no operation {name!r}")
        self.require_known_version()
        return self.kind.operations[name]

    def require_known_version(self) -> None:
        """Raise `Unrunnable` if newer code than this process's has stored the state."""
        if self.version > self.kind.cls.state_version:
            raise Unrunnable(
                f"{self.kind.name} is stored at state_version {self.version}, "
                f"but this code is at {self.kind.cls.state_version}"
            )

    @property
    def setup_seconds(self) -> float:
        """How long a large state's whole decoding and encoding took, which later turns skip."""
        return self._decoding_seconds + self._dividing_seconds

    @property
    def text_parts(self) -> Sequence[str]:
        """The JSON in parts. A batch can keep each turn's, since unchanged parts are shared."""
        if isinstance(self._decoded, Pieces):
            return self._decoded.text_parts
        return [self.text or "{}"]

    def load(self) -> dict[str, Any]:
        """Return the state's values by field name. No other code can reach or change them."""
        if isinstance(self._decoded, Pieces):
            return self._decoded.lend()
        values, self._decoded = self._decoded, None
        if values is not None:
            if self.kind.state.has_secrets:
                # Decoding would have recorded the secrets, so that errors can mask them.
                redaction.note(values)
            return values
        if self.text is None:
            return self.kind.with_defaults({})
        if self.version < self.kind.cls.state_version:
            migrated = self._migrated(self.text)
            self.fields_set = self._migrated_fields_set(self.text, migrated)
            self.text, self.version = migrated, self.kind.cls.state_version
        began = time.monotonic()
        values, self._undeclared = self.kind.state.decode(self.text)
        if self._undeclared:
            self._refuse_renamed_fields(values)
        if tree := self._stored_fields_set(self.text):
            fields_set.apply(tree, values)
        if self._is_converted_in_pieces():
            self._decoding_seconds = time.monotonic() - began
        return self.kind.with_defaults(values)

    def _is_converted_in_pieces(self) -> bool:
        codec = self.kind.state
        # The commas in the JSON are a quick estimate of the number of values.
        return isinstance(self._decoded, Pieces) or (
            codec.is_divisible and (self.text or "").count(",") > LARGE_STATE * len(codec.names)
        )

    def _refuse_renamed_fields(self, values: Mapping[str, Any]) -> None:
        """Raise if a field seems to have been renamed without a migration.

        The renamed field would silently start again at its default.
        """
        if missing := [name for name in self.kind.defaults if name not in values]:
            raise UndecodableValue(
                f"{self.kind.name}: the stored state has {', '.join(self._undeclared)}, which the "
                f"class does not declare, and lacks {', '.join(missing)}. Raise state_version, and "
                "have migrate_state() rename or remove what the class no longer declares."
            )

    def _stored_fields_set(self, text: str) -> fields_set.Tree | None:
        """Return the tree in `fields_set`, or None if its checksum shows that it is out of date."""
        if not self.fields_set:
            return None
        checksum, tree = loads(self.fields_set)
        return tree if checksum == _checksum(text) else None

    def _migrated_fields_set(self, text: str, migrated: str) -> str | None:
        """Return the column `fields_set` for the values that a migration kept, or only renamed."""
        if not (tree := self._stored_fields_set(text)):
            return None
        before, after = loads(text), loads(migrated)
        removed = [name for name in tree[1] if name not in after]
        kept = {}
        for name, value in after.items():
            # The value comes from the field with its name or, if the name is new, from the one
            # removed field that had an equal value.
            sources = [
                old for old in ([name] if name in before else removed) if before[old] == value
            ]
            if len(sources) == 1 and sources[0] in tree[1]:
                kept[name] = tree[1][sources[0]]
        return dumps([_checksum(migrated), [None, kept]])

    def encode(self, values: Mapping[str, Any]) -> Encoded:
        """Convert a turn's values for storing. Raises if they are invalid or too large."""
        codec, limit = self.kind.state, settings.MAX_STATE_BYTES
        copy: dict[str, Any] | Pieces
        if self._is_converted_in_pieces() and (pieces := self._in_pieces(values, limit)):
            text, copy, tree = pieces.text, pieces, pieces.fields_set_tree()
        else:
            (text, copy), tree = codec.round_trip(values, limit=limit), None
            if codec.has_models:
                fields = {name: values[name] for name in codec.names}
                if tree := fields_set.read(fields, whole_models=False):
                    fields_set.apply(tree, copy)
        if self._undeclared:
            # During a deploy, another version of the class may still use these fields.
            text = dumps({**loads(text), **self._undeclared})
        if codec.has_secrets and self.text and sealed.equivalent(text, self.text):
            # Encrypting a secret again gives different text, which would look like a change.
            text = self.text
        return text, dumps([_checksum(text), tree]) if tree else None, copy

    def _in_pieces(self, values: Mapping[str, Any], limit: int) -> Pieces | None:
        earlier = self._decoded if isinstance(self._decoded, Pieces) else None
        began = time.monotonic()
        pieces = Pieces.of(self.kind.state, values, earlier, limit)
        if earlier is None:
            self._dividing_seconds = time.monotonic() - began
        return pieces

    def store(self, encoded: Encoded) -> None:
        """Make the result of `encode` the current state."""
        before, self.version = (self.text, self.fields_set), self.kind.cls.state_version
        self.text, self.fields_set, self._decoded = encoded
        self.changed |= encoded[:2] != before or self.version != self._stored_version

    @property
    def columns(self) -> dict[str, Any]:
        """The columns of the actor's row that hold the state."""
        columns = {"state": self.text, "state_version": self.version}
        return {**columns, "fields_set": self.fields_set} if self.kind.state.has_models else columns

    def require_unchanged(self, values: Mapping[str, Any], query: Turn) -> None:
        """Raise if a query has changed the state, or has tried to write and caught the error."""
        if query.tried_to_write:
            # This raises `QueryMutatedState` again, which the query's own code has caught.
            query.about_to_write()
        for name, before in self.load().items():
            if before != values[name] and not same(before, values[name]):
                raise QueryMutatedState(
                    f"{query} is a query, but changed the state field {name}. "
                    "Make it an @operation."
                )

    def _migrated(self, text: str) -> str:
        """Return the JSON after each step of `migrate_state`, which sees no secrets."""
        text, put_secrets_back = sealed.with_placeholders(text)
        state = loads(text)
        for version in range(self.version, self.kind.cls.state_version):
            step = f"{self.kind.name}.migrate_state({version}, ...)"
            try:
                state = self.kind.cls.migrate_state(version, state)
            except Exception as error:
                raise UndecodableValue(f"{step} raised {ErrorInfo.of(error)}") from error
            if not isinstance(state, dict):
                raise UndecodableValue(f"{step} returned {type(state).__name__}, expected a dict.")
        place = f"{self.kind.name}: migrated state"
        return put_secrets_back(encode_plain(state, place=place, limit=settings.MAX_STATE_BYTES))


def _checksum(text: str) -> int:
    """Return a checksum of the state's JSON. It ignores secrets, which may be re-encrypted."""
    return crc32(sealed.mask(text).encode())
