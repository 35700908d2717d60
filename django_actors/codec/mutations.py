"""Tell whether any of some decoded values has been changed in place, without encoding them.

`pieces.py` uses the answer to skip the conversion of state that a turn has left alone.

A `MutationDetector` lists every container within the values, with the objects that the container
holds. Nothing has changed if each container still holds those very objects. The comparison is by
`is`, since `==` would miss `True` in place of `1`. Containers of one type are compared together,
so the loops run in C, many times faster than an encoding.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import attrgetter, is_
from types import MemberDescriptorType
from typing import Any, NamedTuple

from django_actors.codec.parts import SCALARS

_flatten = chain.from_iterable


class _UnknownType(Exception):
    """An object may have contents that this module cannot list."""


class _Group(NamedTuple):
    """Containers of one type, and what they held when the detector was made."""

    kind: type
    containers: list[Any]
    #: None unless the containers can grow, as dicts, lists and sets can.
    lengths: list[int] | None
    contents: list[Any]

    def has_changed(self) -> bool:
        # The lengths reveal an item that has moved from the end of one container to the next.
        if self.lengths and self.lengths != list(map(len, self.containers)):
            return True
        return not all(map(is_, _contents(self.kind, self.containers), self.contents))


class MutationDetector:
    """Remembers the contents of `values`. If in doubt, it answers that they have changed."""

    def __init__(self, values: Iterable[Any]) -> None:
        try:
            self._groups, self._is_complete = _groups_within(values), True
        except (_UnknownType, AttributeError):
            self._groups, self._is_complete = [], False
        self._reference_counts = self._count_references()

    def has_changed(self) -> bool:
        """Whether any container within the values holds other objects than it did."""
        try:
            return not self._is_complete or any(map(_Group.has_changed, self._groups))
        except AttributeError:
            # An attribute has been deleted.
            return True

    def is_shared(self) -> bool:
        """Whether other code has kept a container within the values, as a callback may do.

        Such a container has more references than it had when the detector was made.
        """
        return self._count_references() != self._reference_counts

    def _count_references(self) -> list[int]:
        return list(map(sys.getrefcount, _flatten(group.containers for group in self._groups)))


def _groups_within(values: Iterable[Any]) -> list[_Group]:
    """List the containers at any depth of the values, one level at a time."""
    groups = list[_Group]()
    # A `__post_init__` can make a cycle. The empty tuple is shared by the whole process.
    seen = {id(())}
    while True:
        by_kind = defaultdict(list)
        for value in values:
            if (kind := type(value)) not in SCALARS and id(value) not in seen:
                # A fresh decoding would give the same enum member, and the same class.
                if not issubclass(kind, (Enum, type)):
                    by_kind[kind].append(value)
                seen.add(id(value))
        if not by_kind:
            return groups
        level = [_group(kind, containers) for kind, containers in by_kind.items()]
        groups += level
        values = _flatten(group.contents for group in level)


def _group(kind: type, containers: list[Any]) -> _Group:
    lengths = list(map(len, containers)) if kind in (dict, list, set) else None
    return _Group(kind, containers, lengths, list(_contents(kind, containers)))


def _contents(kind: type, containers: list[Any]) -> Iterator[Any]:
    """Yield the objects that containers of this type hold directly."""
    if kind is dict:
        return chain(_flatten(containers), _flatten(map(dict.values, containers)))
    # The last test is for tuples and named tuples, unless they can be given further attributes.
    if kind in (list, set, frozenset) or (issubclass(kind, tuple) and not kind.__dictoffset__):
        return _flatten(containers)
    return _flatten([map(read, containers) for read in _attribute_readers(kind)])


@lru_cache(maxsize=1024)
def _attribute_readers(kind: type) -> list[Any]:
    """Return functions that read an instance's class, its `__dict__`, and each of its slots."""
    if kind.__new__ is not object.__new__:  # type: ignore[comparison-overlap]
        # The class may extend one that is written in C, which keeps its contents elsewhere.
        raise _UnknownType
    members = _flatten(vars(base).items() for base in kind.__mro__)
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return [type, *([vars] if kind.__dictoffset__ else []), *map(attrgetter, slots)]
