"""Durable actors and a delivery outbox, on the database that a Django project already has.

This module exports the public names for actors. The other public modules are `outbox`, `channels`,
`tasks`, `testing`, `http`, `authorization`, `carriers`, `exceptions`, `signals`, `models`, `admin`
and `urls`.

Two engines do the work. `mailbox` stores the messages that are sent to actors, and runs each in a
transaction. `deliveries` stores work that is slow or external, and runs it outside any transaction.
Each engine's `__init__.py` tells its lifecycle.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from django_actors.actors.base import Actor, Ref
    from django_actors.actors.message_reference import MessageReference, afind_by, find_by
    from django_actors.actors.operations import operation, query
    from django_actors.actors.reference import atomic, bulk
    from django_actors.authorization import SYSTEM, AuthorizationRequest
    from django_actors.records import (
        CurrentMessage,
        ErrorInfo,
        MessageReport,
        MessageStatus,
        Outcome,
        Rejection,
    )
    from django_actors.routing import current_database, on_database
    from django_actors.schedules.declaration import schedule

__all__ = [
    "SYSTEM",
    "Actor",
    "AuthorizationRequest",
    "CurrentMessage",
    "ErrorInfo",
    "MessageReference",
    "MessageReport",
    "MessageStatus",
    "Outcome",
    "Ref",
    "Rejection",
    "afind_by",
    "atomic",
    "bulk",
    "current_database",
    "find_by",
    "on_database",
    "operation",
    "query",
    "schedule",
]

#: The modules that `__getattr__` searches, in this order, for a name in `__all__`.
_MODULES = (
    "routing",
    "authorization",
    "records",
    "actors.message_reference",
    "actors.reference",
    "actors.operations",
    "actors.base",
    "schedules.declaration",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Django imports this package while it is loading the apps, when models cannot be imported
        # yet. Most public names need the models, so each name is imported on first use.
        for module in _MODULES if name in __all__ else ():
            names = vars(import_module(f"{__name__}.{module}"))
            if name in names:
                globals()[name] = names[name]
                return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
