from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.urls import NoReverseMatch, reverse

from django_actors.db import database
from django_actors.exceptions import InvalidPayload
from django_actors.http import headers
from django_actors.http.access import GuardedView
from django_actors.http.body import read_arguments
from django_actors.http.problems import problem
from django_actors.identifiers import Id
from django_actors.logs import logger
from django_actors.models import Message
from django_actors.records import MessageStatus
from django_actors.reference import ActorReference, OperationHandle
from django_actors.reference.handles import Target
from django_actors.registry import actor_types
from django_actors.services.messages.wait import CallResult


class OperationView(GuardedView):
    """Sends one operation. A POST's JSON object is the arguments, and `Idempotency-Key` the key."""

    #: Such as `Cart.add`, or `Cart.add.using(timeout=2)`.
    operation: OperationHandle[..., Any] = None  # type: ignore[assignment]
    #: Answer 400 to a request that has no idempotency key.
    require_key = False
    #: The route that a 202's `Location` names. It takes `request_id`.
    lookup_url_name = "django_actors:message"

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        if flaw := _flaw_in(initkwargs.get("operation", cls.operation)):
            raise ImproperlyConfigured(f"{cls.__name__}: {flaw}")
        return super().as_view(**initkwargs)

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
        """What the body holds, by name and converted by the hints. An override may add to it."""
        return read_arguments(self.request, Target.of(self.operation).operation)

    def get_idempotency_key(self) -> Id | None:
        """By default, the `Idempotency-Key` header."""
        return headers.idempotency_key(self.request)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        target = self._target()
        arguments = self.get_arguments()
        for name in arguments:
            # Left to the handle, a stray "timeout" would get advice meant for Python callers.
            if name not in target.operation.names:
                raise InvalidPayload(f"{self.operation!r}: unexpected argument {name[:100]!r}.")
        if headers.prefers_async(request):
            response = self._accepted(target.enqueue((), arguments).request_id)
            response["Preference-Applied"] = "respond-async"
            return response
        return self._answered(target.call((), arguments)[1])

    def _target(self) -> Target:
        context = self.get_authorization_context()
        key = self.get_idempotency_key()
        if key is None and self.require_key:
            raise InvalidPayload("This request needs an Idempotency-Key header, such as a UUID.")
        kind = actor_types[Target.of(self.operation).operation.actor_type]
        actor = ActorReference(kind, self.get_actor_id(), context)
        return Target.of(self.operation.using(idempotency_key=key))._replace(actor=actor)

    def _answered(self, call: CallResult) -> HttpResponse:
        outcome, named = call.outcome, {"request_id": call.request_id}
        if outcome is None:
            return self._accepted(call.request_id)
        if outcome.status is MessageStatus.COMPLETED:
            return JsonResponse({**named, "status": outcome.status, "result": call.stored_result})
        if no := outcome.rejection:
            return problem(409, "rejected", no.message, code=no.code, details=no.details, **named)
        if outcome.status is MessageStatus.CANCELLED:
            detail = "The message was cancelled before it ran."
            return problem(409, "cancelled", detail, code="cancelled", **named)
        return problem(500, "dead", "The operation failed, and changed nothing.", **named)

    def _accepted(self, request_id: UUID) -> HttpResponse:
        status: str = MessageStatus.PENDING
        # A resent key may have got further. The message is stored, so a busy database is no error.
        with database().tries().passing_over_trouble():
            row = Message.objects.filter(request_id=request_id)
            status = row.values_list("status", flat=True).first() or status
        response = JsonResponse({"request_id": request_id, "status": status}, status=202)
        try:
            response["Location"] = reverse(self.lookup_url_name, kwargs={"request_id": request_id})
        except NoReverseMatch:
            logger.warning(
                "A 202 has no Location, because no route is named %r. Add "
                'path("actors/", include("django_actors.urls")), or set lookup_url_name.',
                self.lookup_url_name,
            )
        return response


def _flaw_in(handle: object) -> str | None:
    if not isinstance(handle, OperationHandle) or (target := Target.of(handle)).actor is not None:
        return f"operation is {handle!r}, expected an operation of a class, such as Cart.add."
    if target.operation.internal:
        return f"{handle!r} is internal, so no request may reach it."
    if target.idempotency_key is not None or target.run_after is not None:
        return "operation takes neither idempotency_key nor run_after in using()."
    return None
