"""Convert an actor's large state turn after turn, at the cost of only what each turn has changed.

A *turn* is one run of an actor's operation. To *convert* a value is to give it a *round trip*: it
is written as JSON, and is read back to check that the copy is equal.

The state is kept as *pieces*. A piece is one field or, if the field is a list or a dict, up to
`_ELEMENTS_PER_PIECE` neighbouring elements. Each piece has passed a round trip of its own, and
keeps the JSON and the decoded copy from it. The next turn is *lent* those copies. Afterwards a
piece is converted again only if its objects have been replaced, or changed in place.

A turn cannot tell lent copies from a fresh decoding. A piece is decoded again before it is lent if
a failed turn has changed it, or if any earlier turn's code still has a reference into it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from django_actors.codec import fields_set
from django_actors.codec.mutations import MutationDetector
from django_actors.codec.plain import dumps
from django_actors.codec.typed import FieldsCodec
from django_actors.exceptions import InvalidPayload, PayloadTooLarge

_ELEMENTS_PER_PIECE = 100


class _Shape(NamedTuple):
    """How a field's value is taken apart into a flat list of *items*, and is put together again.

    The items are a list's elements, a dict's keys and values in turn, or else the value itself.
    """

    items_of: Callable[[Any], list[Any]]
    value_of: Callable[[list[Any]], Any]
    items_per_element: int
    #: The JSON around the elements.
    opening: str
    closing: str


_UNDIVIDED = _Shape(lambda value: [value], lambda items: items[0], 1, "", "")
_LIST = _Shape(list, list, 1, "[", "]")
_DICT = _Shape(
    lambda value: list(chain.from_iterable(value.items())),
    lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    2,
    "{",
    "}",
)
_SHAPES: dict[type, _Shape] = {list: _LIST, dict: _DICT}


class _Field(NamedTuple):
    """One field of the state, and the shape that its present value has."""

    codec: FieldsCodec
    name: str
    shape: _Shape

    @property
    def opening(self) -> str:
        return f"{dumps(self.name)}:{self.shape.opening}"


class _Piece:
    """Neighbouring items of one field: their JSON, and a copy that was decoded from it."""

    def __init__(self, field: _Field, items: list[Any], limit: int) -> None:
        self._field = codec, name, shape = field
        value = shape.value_of(items)
        text, copy = codec.round_trip_one(name, value, limit=limit)
        self.text = text.removeprefix(f"{{{field.opening}").removesuffix(f"{shape.closing}}}")
        #: Which fields of the pydantic models among the items were set explicitly.
        self.tree = fields_set.read(value, whole_models=False) if codec.has_models else None
        self._keep(copy)

    def _keep(self, copy: Any) -> None:
        if self.tree:
            fields_set.apply(self.tree, copy)
        self.items = self._field.shape.items_of(copy)
        # The detector is made when the items are first lent, which the last turn's never are.
        self._detector: MutationDetector | None = None
        #: True from `lend` until `take_back` has found the items unchanged.
        self._may_have_changed = False

    def lend(self) -> list[Any]:
        """Return the items for a turn to use. They are as a fresh decoding would give them."""
        detector, field = self._detector, self._field
        if detector and (
            detector.is_shared() or (self._may_have_changed and detector.has_changed())
        ):
            text = f"{{{field.opening}{self.text}{field.shape.closing}}}"
            self._keep(field.codec.decode(text)[0][field.name])
        self._detector = self._detector or MutationDetector(self.items)
        self._may_have_changed = True
        return self.items

    def take_back(self, items: list[Any]) -> bool:
        """Return whether a turn's items are the very objects that were lent, and are unchanged."""
        are_same = len(items) == len(self.items) and all(map(is_, items, self.items))
        if are_same and self._detector and not self._detector.has_changed():
            self._may_have_changed = False
            return True
        return False


class Pieces:
    """The values of a `FieldsCodec` that `is_divisible`, with their JSON, in pieces."""

    def __init__(self, by_field: dict[_Field, list[_Piece]]) -> None:
        self._by_field = by_field
        #: The JSON in parts. Those of unchanged pieces are the same strings as a turn before.
        self.text_parts = ["{"]
        for number, (field, pieces) in enumerate(by_field.items()):
            separated = [part for piece in pieces for part in (",", piece.text)][1:]
            self.text_parts += "," if number else "", field.opening, *separated, field.shape.closing
        self.text_parts.append("}")
        self.text = "".join(self.text_parts)

    @classmethod
    def of(
        cls, codec: FieldsCodec, values: Mapping[str, Any], earlier: Pieces | None, limit: int
    ) -> Pieces | None:
        """Convert the values, and reuse the pieces of `earlier` that are unchanged among them.

        Return None if the values are invalid, or are over `limit` bytes. Only a round trip of the
        whole can word that error.
        """
        by_field, characters = defaultdict[_Field, list[_Piece]](list), 0
        for name in codec.names:
            value = values[name]
            shape = _SHAPES.get(type(value)) if name in codec.divisible_names else None
            # An empty list or dict has no element that could show that it does not fit the hint.
            field = _Field(codec, name, shape if shape and value else _UNDIVIDED)
            lent = earlier._by_field.get(field, []) if earlier else []
            try:
                for piece in _pieces(field, field.shape.items_of(value), lent, limit):
                    by_field[field].append(piece)
                    if (characters := characters + len(piece.text)) > limit:
                        return None
            except (InvalidPayload, PayloadTooLarge):
                return None
        pieces = cls(by_field)
        return pieces if len(pieces.text.encode()) <= limit else None

    def lend(self) -> dict[str, Any]:
        """Return the values by name, for a turn to use."""
        return {
            field.name: field.shape.value_of(list(chain.from_iterable(map(_Piece.lend, pieces))))
            for field, pieces in self._by_field.items()
        }

    def fields_set_tree(self) -> fields_set.Tree | None:
        """Return what `fields_set.read` would return for the values."""
        trees = {
            field.name: _joined_tree(field.shape, pieces)
            for field, pieces in self._by_field.items()
            if any(piece.tree for piece in pieces)
        }
        return [None, trees] if trees else None


def _pieces(field: _Field, items: list[Any], lent: list[_Piece], limit: int) -> Iterator[_Piece]:
    """Yield pieces for all the items: lent pieces where those are unchanged, and else new ones.

    A lent piece is found by its first item, so it may have moved. Each is tried only once.
    """
    untried = dict[int, deque[_Piece]]()
    for piece in lent:
        untried.setdefault(id(piece.items[0]), deque()).append(piece)
    # The items before `done` have been yielded. No lent piece starts from there up to `position`.
    done = position = 0
    while untried and position < len(items):
        if candidates := untried.get(key := id(items[position])):
            piece = candidates.popleft()
            if not candidates:
                del untried[key]
            if piece.take_back(items[position : position + len(piece.items)]):
                yield from _new_pieces(field, items[done:position], limit)
                yield piece
                done = position = position + len(piece.items)
                continue
        position += field.shape.items_per_element
    yield from _new_pieces(field, items[done:], limit)


def _new_pieces(field: _Field, items: list[Any], limit: int) -> Iterator[_Piece]:
    size = _ELEMENTS_PER_PIECE * field.shape.items_per_element
    for start in range(0, len(items), size):
        yield _Piece(field, items[start : start + size], limit)


def _joined_tree(shape: _Shape, pieces: list[_Piece]) -> fields_set.Tree | None:
    """Join the trees of one field's pieces. A piece of a list counts its own elements from 0."""
    if shape is _UNDIVIDED:
        return pieces[0].tree
    children, start = dict[str, fields_set.Tree](), 0
    for piece in pieces:
        own = piece.tree[1] if piece.tree else {}
        children |= own if shape is _DICT else {str(start + int(n)): own[n] for n in own}
        start += len(piece.items)
    return [None, children]
