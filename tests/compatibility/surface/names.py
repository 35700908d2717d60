"""What can be imported, and what those objects offer. `manual` picks out the public members."""

import enum
import inspect
import types
import typing
from datetime import timedelta
from importlib import import_module
from unittest import mock

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.dispatch import Signal
from django.views import View

from tests.compatibility.actors import Logbook

SUBMODULES = (
    "admin authorization carriers channels exceptions http models outbox signals tasks testing"
)
MODULES = ["django_actors", *(f"django_actors.{name}" for name in SUBMODULES.split())]
CONSTANT = str | int | float | None


def describe():
    exported = {
        f"{path}.{name}": getattr(module, name)
        for path, module in zip(MODULES, map(import_module, MODULES), strict=True)
        for name in module.__all__
        if hasattr(module, name)
    }
    known = [*exported.values(), PermissionDenied, Model, View]
    found = {}
    for path, value in exported.items():
        found[path] = facts(value)
        if inspect.isclass(value):
            found[path]["ancestors"] = ancestors(value, known)
            found |= members(path, value)
            if issubclass(value, Model):
                found |= members(f"{path}.objects", type(value.objects))
    # These two have no import path, so they are reached as a project reaches them.
    reference = Logbook.ref("any")
    found |= members("ActorReference", type(reference), reference)
    return found | members("OperationHandle", type(reference.note), reference.note)


def facts(value, *, method=False):
    if isinstance(value, enum.Enum):
        return {"value": value.value} if isinstance(value, str) else {}
    if isinstance(value, CONSTANT):
        return {"value": value}
    if isinstance(value, Signal):
        return {"ancestors": ["Signal"]}
    if typing.get_origin(value) in (typing.Union, types.UnionType):
        return {"includes": [each.__name__ for each in typing.get_args(value)]}
    if typing.get_origin(value) or not callable(value):
        return {}
    try:
        given = parameters(value)[method:]
    except ValueError:
        return {}
    found = {"async": iscoroutinefunction(value)}
    # A function that takes only **keywords hands them on, and may come to spell them out.
    return found if [kind for _, kind, *_ in given] == ["**"] else found | {"parameters": given}


KINDS = dict(zip(inspect._ParameterKind, ["position", "either", "*", "keyword", "**"], strict=True))


def parameters(function):
    """[name, kind] for each, and then its default if it has one."""
    return [
        [each.name, KINDS[each.kind], *([] if each.default is each.empty else [_default(each)])]
        for each in inspect.signature(function).parameters.values()
    ]


def _default(parameter):
    if isinstance(parameter.default, timedelta):
        return parameter.default.total_seconds()
    return parameter.default if isinstance(parameter.default, CONSTANT) else "..."


def ancestors(cls, known):
    return [
        parent.__name__
        for parent in cls.__mro__[1:-1]
        if parent.__module__ == "builtins" or any(parent is each for each in known)
    ]


def members(path, cls, instance=None):
    if issubclass(cls, BaseException):
        instance = _example_of(cls)
    own = [parent for parent in cls.__mro__ if parent.__module__.startswith("django_actors")]
    offered = {name for parent in own for name in [*vars(parent), *inspect.get_annotations(parent)]}
    offered |= {*getattr(instance, "__dict__", ()), *getattr(cls, "__members__", ())}
    found = {}
    for name in sorted(offered):
        if not name.startswith("_") or (name == "__call__" and callable(instance)):
            method = inspect.isfunction(inspect.getattr_static(cls, name, None))
            found[f"{path}.{name}"] = facts(getattr(cls, name, ...), method=method)
    if issubclass(cls, Model):
        found |= {f"{path}.{field.name}": {"field": True} for field in cls._meta.fields}
    return found


def _example_of(exception):
    """Its attributes are set by its constructor, whatever that takes."""
    if not inspect.isfunction(exception.__init__):
        return exception()
    needed = [each for each in parameters(exception) if each[1:] in (["either"], ["keyword"])]
    return exception(**{name: mock.MagicMock() for name, _ in needed})
