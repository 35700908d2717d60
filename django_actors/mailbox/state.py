"""An actor's state, between its stored text and the values that a turn works on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from zlib import crc32

from django_actors.codec import dumps, encode_plain, fields_set, loads, redaction, same, sealed
from django_actors.conf import settings
from django_actors.current_turn import Turn
from django_actors.exceptions import QueryMutatedState, UndecodableValue
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.records import ErrorInfo
from django_actors.registry import ActorType, Operation, Unrunnable, actor_types

#: The columns `state` and `fields_set`, and values that were decoded from them.
Encoded = tuple[str, str | None, dict[str, Any]]


class State:
    def __init__(self, kind: ActorType, instance: InstanceRow) -> None:
        self.kind = kind
        self.text, self.fields_set = instance.state, instance.fields_set
        self.version = version = instance.state_version
        self.changed = False
        self._stored_version = version
        self._unknown: dict[str, Any] = {}
        self._spare: dict[str, Any] | None = None

    @classmethod
    def of(cls, address: Address, instance: InstanceRow) -> State:
        return cls(actor_types[address.actor_type], instance)

    def operation(self, name: str) -> Operation:
        """The code that can run on this state, or `Unrunnable`."""
        if name not in self.kind.operations:
            raise Unrunnable(f"{self.kind.name} has no operation {name!r}")
        self.require_known_version()
        return self.kind.operations[name]

    def require_known_version(self) -> None:
        if self.version > self.kind.cls.state_version:
            raise Unrunnable(
                f"{self.kind.name} is stored at state_version {self.version}, "
                f"but this code is at {self.kind.cls.state_version}"
            )

    def load(self) -> dict[str, Any]:
        """Values that share nothing with any given out before."""
        values, self._spare = self._spare, None
        if values is not None:
            if self.kind.state.has_secrets:
                redaction.note(values)
            return values
        if self.text is None:
            return self.kind.with_defaults({})
        if self.version < self.kind.cls.state_version:
            migrated = self._migrated(self.text)
            self.fields_set = self._fields_set_after(self.text, migrated)
            self.text, self.version = migrated, self.kind.cls.state_version
        values, self._unknown = self.kind.state.decode(self.text)
        if self._unknown:
            self._refuse_renamed_fields(values)
        if tree := self._tree(self.text):
            fields_set.apply(tree, values)
        return self.kind.with_defaults(values)

    def _refuse_renamed_fields(self, values: Mapping[str, Any]) -> None:
        """A field that was renamed with no migration would silently start again at its default."""
        if missing := [name for name in self.kind.defaults if name not in values]:
            raise UndecodableValue(
                f"{self.kind.name}: the stored state has {', '.join(self._unknown)}, which the "
                f"class does not declare, and lacks {', '.join(missing)}. Raise state_version, and "
                "have migrate_state() rename or remove what the class no longer declares."
            )

    def _tree(self, text: str) -> fields_set.Tree | None:
        """Return which fields of models were set, unless 0.1 has changed the state since."""
        if not self.fields_set:
            return None
        checksum, tree = loads(self.fields_set)
        return tree if checksum == _checksum(text) else None

    def _fields_set_after(self, text: str, migrated: str) -> str | None:
        """Return the column `fields_set` for the values that a migration kept, or only renamed."""
        if not (tree := self._tree(text)):
            return None
        before, after = loads(text), loads(migrated)
        gone = [name for name in tree[1] if name not in after]
        kept = {}
        for name, value in after.items():
            sources = [old for old in ([name] if name in before else gone) if before[old] == value]
            if len(sources) == 1 and sources[0] in tree[1]:
                kept[name] = tree[1][sources[0]]
        return dumps([_checksum(migrated), [None, kept]])

    def encode(self, values: Mapping[str, Any]) -> Encoded:
        fields = {name: values[name] for name in self.kind.defaults}
        text, copy = self.kind.state.round_trip(fields, limit=settings.MAX_STATE_BYTES)
        if self._unknown:
            # Fields that only newer or older code knows are kept for it.
            text = dumps({**loads(text), **self._unknown})
        if self.kind.state.has_secrets and self.text and sealed.equivalent(text, self.text):
            text = self.text
        if self.kind.state.has_models and (tree := fields_set.read(fields, whole_models=False)):
            fields_set.apply(tree, copy)
            return text, dumps([_checksum(text), tree]), copy
        return text, None, copy

    def store(self, encoded: Encoded) -> None:
        """Take it as the new state."""
        before, self.version = (self.text, self.fields_set), self.kind.cls.state_version
        self.text, self.fields_set, self._spare = encoded
        self.changed |= encoded[:2] != before or self.version != self._stored_version

    @property
    def columns(self) -> dict[str, Any]:
        columns = {"state": self.text, "state_version": self.version}
        return {**columns, "fields_set": self.fields_set} if self.kind.state.has_models else columns

    def require_unchanged(self, values: Mapping[str, Any], query: Turn) -> None:
        if query.tried_to_write:
            query.about_to_write()
        for name, before in self.load().items():
            if before != values[name] and not same(before, values[name]):
                raise QueryMutatedState(
                    f"{query} is a query, but changed the state field {name}. "
                    "Make it an @operation."
                )

    def _migrated(self, text: str) -> str:
        text, put_secrets_back = sealed.set_aside(text)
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
    """Re-encryption leaves it true."""
    return crc32(sealed.mask(text).encode())
