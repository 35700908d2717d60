"""What the views of one operation share."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase

from django_actors.actors.handles import OperationHandle, Target
from django_actors.actors.reference import ActorReference
from django_actors.exceptions import InvalidPayload
from django_actors.http.access import GuardedView
from django_actors.identifiers import Id
from django_actors.registry import actor_types


class ActorView(GuardedView):
    #: Such as `Cart.add`, or `Cart.add.using(timeout=2)`.
    operation: OperationHandle[..., Any] = None  # type: ignore[assignment]

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        if flaw := cls._flaw_in(initkwargs.get("operation", cls.operation)):
            raise ImproperlyConfigured(f"{cls.__name__}: {flaw}")
        return super().as_view(**initkwargs)

    @classmethod
    def _flaw_in(cls, handle: Any) -> str | None:
        if not isinstance(handle, OperationHandle) or (target := Target.of(handle)).actor:
            return f"operation is {handle!r}, expected an operation of a class, such as Cart.add."
        if target.operation.internal:
            return f"{handle!r} is internal, so no request may reach it."
        if target.idempotency_key is not None or target.run_after is not None:
            return "operation takes neither idempotency_key nor run_after in using()."
        return None

    def get_actor_id(self) -> Id:
        """By default, what the route captured as `actor_id`."""
        if "actor_id" not in self.kwargs:
            raise ImproperlyConfigured(
                f"{type(self).__name__} for {self.operation!r} needs <actor_id> in its route, "
                "or a get_actor_id() of its own."
            )
        actor_id: Id = self.kwargs["actor_id"]
        return actor_id

    def get_arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    def _on_actor(self, handle: OperationHandle[..., Any], context: Any) -> Target:
        target = Target.of(handle)
        kind = actor_types[target.operation.actor_type]
        return target._replace(actor=ActorReference(kind, self.get_actor_id(), context))

    def _known_arguments(self) -> dict[str, Any]:
        arguments = self.get_arguments()
        for name in arguments:
            # Left to the handle, a stray "timeout" would get advice meant for Python callers.
            if name not in Target.of(self.operation).operation.names:
                raise InvalidPayload(f"{self.operation!r}: unexpected argument {name[:100]!r}.")
        return arguments
