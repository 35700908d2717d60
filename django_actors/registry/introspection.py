"""Inspect a project's code: read its type hints, and recognize a module that was reloaded.

The registries need the hints because state, arguments, payloads and results are converted to JSON
by their hints. They need to recognize a reload because a name may be registered only once, except
by the same module being imported again.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from typing_extensions import Format, get_annotations

# From Python 3.14, an annotation is evaluated when it is read, and may name what is not defined
# yet. The next two functions return such a name as a `ForwardRef`, which `resolve_hints` accepts.


def annotations_of(owner: Any) -> dict[str, Any]:
    """Return a class's or a function's own annotations, without resolving them."""
    return get_annotations(owner, format=Format.FORWARDREF)


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return a function's signature, without resolving its annotations."""
    if sys.version_info >= (3, 14):
        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def resolve_hints(owner: Any, label: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the evaluated hints of a class or function, or raise a `TypeError` with advice.

    `label` names the owner in the error. `names` are the globals in which to evaluate the hints.
    """
    try:
        return get_type_hints(owner, names, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"{label}: a type hint cannot be resolved ({error}). Values are converted by their "
            "hints, so import the name at module level, outside `if TYPE_CHECKING`."
        ) from error


def unwrap_hint(hint: Any) -> Any:
    """Return the hint without an outer `Annotated`, and with a `type X = ...` alias expanded."""
    if get_origin(hint) is Annotated:
        return unwrap_hint(get_args(hint)[0])
    if hasattr(hint, "__value__"):
        return unwrap_hint(hint.__value__[get_args(hint)] if get_args(hint) else hint.__value__)
    return hint


def class_of(hint: Any) -> Any:
    """Return the class that a hint names, without its type arguments: `list` for `list[int]`."""
    return get_origin(unwrap_hint(hint)) or unwrap_hint(hint)


def mentions(hint: Any, classes: tuple[type, ...], enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether one of the classes appears anywhere in the hint, as `X` does in `list[X] | None`.

    `enclosing` holds the hints that are being searched already, so that a recursive alias ends.
    """
    if class_of(hint) in classes:
        return True
    parts = () if hint in enclosing else get_args(unwrap_hint(hint))
    return any(mentions(part, classes, (*enclosing, hint)) for part in parts)


class Source(NamedTuple):
    """Which module registered an actor type, a channel or a schedule, and in which import.

    Registering a name twice is an error, unless the same module has been reloaded.
    """

    module: str
    #: The module's `__spec__`. Python makes a new spec object for each import or reload.
    spec: object

    @classmethod
    def of(cls, module: str) -> "Source":
        """Return the source for the module of this name, as it is imported at present."""
        return cls(module, getattr(sys.modules.get(module), "__spec__", None))

    def is_reload_of(self, earlier: "Source | None") -> bool:
        """Whether this is a later import of the module that `earlier` stands for."""
        if earlier is None:
            return False
        return self.module == earlier.module and self.spec is not earlier.spec
