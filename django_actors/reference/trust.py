"""Work that the project's own code declares, and for which no hook is asked."""

from functools import partial
from typing import Any

from django_actors.authorization import SYSTEM
from django_actors.reference.actors import ActorReference
from django_actors.reference.handles import OperationHandle, Target


def trusted(target: Any) -> Any:
    """A handle, or a `partial` of one, with the context `SYSTEM`. Anything else stays as it is."""
    if isinstance(target, partial):
        return partial(trusted(target.func), *target.args, **target.keywords)
    if not isinstance(target, OperationHandle):
        return target
    named = Target.of(target)
    actor = ActorReference(named.bound.actor_kind, named.bound.actor_id, SYSTEM)
    actor.actor_database = named.bound.actor_database
    return OperationHandle(named._replace(actor=actor))
