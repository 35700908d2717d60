"""`OperationView`, which sends a message to an actor, and `LookupView`, which finds its outcome.

A *message* is one stored request to run an operation, and is identified by its `request_id`. If
the message has not finished when `OperationView` must answer, the client gets a 202, whose
`Location` leads to `LookupView`. A client that got no answer at all can send the request again with
the same idempotency key, or look the key up.
"""

from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import NoReverseMatch, reverse

from django_actors.actors import lookup
from django_actors.actors.handles import Target
from django_actors.actors.lookup import owner_digest
from django_actors.actors.message_reference import MessageReference
from django_actors.actors.reference import ActorReference
from django_actors.codec import masked
from django_actors.db import database
from django_actors.exceptions import InvalidPayload
from django_actors.http import parsing
from django_actors.http.base import ActorView, BaseView
from django_actors.http.problems import not_found, problem
from django_actors.identifiers import Id
from django_actors.logs import logger
from django_actors.mailbox.store import lookups
from django_actors.mailbox.wait import CallResult
from django_actors.models import Message
from django_actors.records import MessageStatus
from django_actors.registry import actor_types

#: The query parameters of a lookup by key: the actor's type and id, and the idempotency key.
_KEY_PARAMETERS = ("type", "id", "key")


class OperationView(ActorView):
    """Calls one operation, with the JSON object in a POST's body as its arguments.

    The `Idempotency-Key` header makes the request safe to send again. With `Prefer: respond-async`,
    the operation is only enqueued.
    """

    #: Answer 400 to a request that has no idempotency key.
    require_key = False
    #: The route that a 202's `Location` names. It takes `request_id`.
    lookup_url_name = "django_actors:message"

    def get_arguments(self) -> dict[str, Any]:
        """Return the body's arguments, converted by the type hints. An override may add more."""
        return parsing.read_arguments(self.request, Target.of(self.operation).operation)

    def get_idempotency_key(self) -> Id | None:
        """Return the idempotency key, or None. By default, the `Idempotency-Key` header."""
        return parsing.idempotency_key(self.request)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        target, arguments = self._target(), self._checked_arguments()
        if parsing.prefers_async(request):
            response = self._accepted_response(target.enqueue((), arguments))
            response["Preference-Applied"] = "respond-async"
            return response
        message, call = target.call((), arguments)
        return self._outcome_response(message, call)

    def _target(self) -> Target:
        """Return the operation bound to the request's actor, idempotency key and key owner."""
        context = self.get_authorization_context()
        key = self.get_idempotency_key()
        if key is None and self.require_key:
            raise InvalidPayload("This request needs an Idempotency-Key header, such as a UUID.")
        target = self._bind_to_actor(self.operation.using(idempotency_key=key), context)
        owner = None if key is None else self.get_key_owner()
        return target._replace(key_owner=owner_digest(owner))

    def _outcome_response(self, message: MessageReference[Any], call: CallResult) -> HttpResponse:
        """Return the response for a call: its result, its failure, or a 202 if it is unfinished."""
        outcome, request_id = call.outcome, call.request_id
        if outcome is None:
            if call.held_up_by:
                # The reason for the delay is for the developer, and not for the client.
                logger.warning("Message %s waits: %s.", request_id, call.held_up_by)
            return self._accepted_response(message)
        if outcome.status is MessageStatus.COMPLETED:
            result = masked(call.stored_result)
            return JsonResponse(
                {"request_id": request_id, "status": outcome.status, "result": result}
            )
        if rejection := outcome.rejection:
            return problem(
                409,
                "rejected",
                rejection.message,
                code=rejection.code,
                details=rejection.details,
                request_id=request_id,
            )
        if outcome.status is MessageStatus.CANCELLED:
            detail = "The message was cancelled before it ran."
            return problem(409, "cancelled", detail, code="cancelled", request_id=request_id)
        return problem(
            500, "dead", "The operation failed, and changed nothing.", request_id=request_id
        )

    def _accepted_response(self, message: MessageReference[Any]) -> HttpResponse:
        """Return a 202 with the stored message's status, and the URL at which to look it up."""
        db, request_id = database(message.actor_database), message.request_id
        status: str = MessageStatus.PENDING
        # If the key was sent before, its message may be past "pending". The message is stored in
        # any case, so a busy database must not turn this response into an error.
        with db.retrier().ignoring_transient_errors():
            status = lookups.status_of(db, request_id) or status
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


class LookupView(BaseView):
    """Returns a message's outcome, by the route's `request_id` or by `?type=&id=&key=`.

    A message that does not exist and a message that the client may not see get the same 404, so
    that a client cannot find out which messages exist.
    """

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        context = self.get_authorization_context()
        if "request_id" in kwargs:
            request_id = kwargs["request_id"]
            message = Message.objects.find_by(request_id=request_id, authorization_context=context)
        else:
            message = self._find_by_key(context)
        if message is None:
            return not_found()
        return JsonResponse(
            {
                "request_id": message.request_id,
                "status": message.status,
                "result": masked(message.result),
                "rejection": message.rejection,
                "attempts": message.attempts,
            }
        )

    def _find_by_key(self, context: Any) -> Message | None:
        """Return the message that the query string names by actor and idempotency key, or None."""
        query = self.request.GET
        for name in _KEY_PARAMETERS:
            if (given := len(query.getlist(name))) != 1:
                raise InvalidPayload(
                    f"A lookup by key takes type, id and key once each; {name} came {given} times."
                )
        actor_type, actor_id, key = (query.getlist(name)[0] for name in _KEY_PARAMETERS)
        try:
            actor = ActorReference(actor_types[actor_type], actor_id, context)
        except (KeyError, InvalidPayload):
            return None
        owner = owner_digest(self.get_key_owner())
        return lookup.find(database(actor.actor_database), None, key, actor, context, owner)

    def _refused_response(self) -> HttpResponse:
        return not_found()
