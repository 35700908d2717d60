"""Record which fields of each pydantic model in a value were set explicitly.

`model_dump(exclude_unset=True)` depends on a model's `model_fields_set`. The stored JSON of a model
has every field, including defaults, so that hooks see the whole value. The names that were set are
therefore stored separately, as a `Tree`, and applied again after decoding.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from hashlib import sha256
from typing import Any

from pydantic import BaseModel

from django_actors.codec.parts import SCALARS, parts_of

#: `[names, children]`. `names` lists the fields that were set, or is None if nothing is recorded
#: for this value. `children` maps a step (a key, index or field name, as text) to that part's tree.
Tree = list[Any]


def read(value: Any, *, whole_models: bool) -> Tree | None:
    """Return the tree for the models within `value`, or None if there is nothing to record.

    A model that has every field set is recorded only if `whole_models` is true.
    """
    names = None
    if isinstance(value, BaseModel):
        given = value.model_fields_set
        if whole_models or not given.issuperset(type(value).model_fields):
            names = sorted(given)
    trees = ((step, read(part, whole_models=whole_models)) for step, part in _parts(value))
    children = {step: tree for step, tree in trees if tree}
    return [names, children] if children or names is not None else None


def apply(tree: Tree, value: Any) -> None:
    """Change the models in a decoded value, so that only the recorded fields count as set."""
    names, children = tree
    if names is not None and isinstance(value, BaseModel):
        value.model_fields_set.intersection_update(names)
    for step, part in _parts(value) if children else ():
        if step in children:
            apply(children[step], part)


def agree(one: Tree, other: Tree) -> bool:
    """Return whether two trees record the same set fields wherever both have an entry.

    A part that is in only one tree is ignored, since a deploy may have added that part between the
    two recordings.
    """
    (names, children), (other_names, other_children) = one, other
    shared = children.keys() & other_children.keys()
    return names == other_names and all(
        agree(children[step], other_children[step]) for step in shared
    )


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the step and the value of each part that could contain a model."""
    parts = _members(value) if isinstance(value, set | frozenset) else parts_of(value)
    return ((str(step), part) for step, part in (parts or {}).items() if type(part) not in SCALARS)


def _members(value: Set[Any]) -> dict[str, Any]:
    """Return a set's members by step. A member has no index, so its step is a content hash."""
    by_digest = defaultdict(list)
    for member in value:
        if type(member) not in SCALARS and parts_of(member) is not None:
            by_digest[sha256(_content(member).encode()).hexdigest()[:16]].append(member)
    # The text of a secret is always asterisks, so members that differ only in a secret have the
    # same hash. Such members are left out.
    return {digest: alike[0] for digest, alike in by_digest.items() if len(alike) == 1}


def _content(value: Any) -> str:
    """Return text that is the same for a value and for its stored copy, in any process."""
    if isinstance(value, set | frozenset):
        return str(sorted(map(_content, value)))
    if (parts := parts_of(value)) is None:
        return str(value)
    return str(sorted((str(step), _content(part)) for step, part in parts.items()))
