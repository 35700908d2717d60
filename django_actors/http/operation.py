from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import NoReverseMatch, reverse

from django_actors.actors.handles import Target
from django_actors.actors.key_owners import owner_digest
from django_actors.actors.message_reference import MessageReference
from django_actors.codec import masked
from django_actors.db import database
from django_actors.exceptions import InvalidPayload
from django_actors.http import headers
from django_actors.http.actors import ActorView
from django_actors.http.body import read_arguments
from django_actors.http.problems import problem
from django_actors.identifiers import Id
from django_actors.logs import logger
from django_actors.mailbox.wait import CallResult
from django_actors.models import Message
from django_actors.records import MessageStatus


class OperationView(ActorView):
    """Sends one operation. A POST's JSON object is the arguments, and `Idempotency-Key` the key."""

    #: Answer 400 to a request that has no idempotency key.
    require_key = False
    #: The route that a 202's `Location` names. It takes `request_id`.
    lookup_url_name = "django_actors:message"

    def get_arguments(self) -> dict[str, Any]:
        """What the body holds, by name and converted by the hints. An override may add to it."""
        return read_arguments(self.request, Target.of(self.operation).operation)

    def get_idempotency_key(self) -> Id | None:
        """By default, the `Idempotency-Key` header."""
        return headers.idempotency_key(self.request)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        target, arguments = self._target(), self._known_arguments()
        if headers.prefers_async(request):
            response = self._accepted(target.enqueue((), arguments))
            response["Preference-Applied"] = "respond-async"
            return response
        return self._answered(*target.call((), arguments))

    def _target(self) -> Target:
        context = self.get_authorization_context()
        key = self.get_idempotency_key()
        if key is None and self.require_key:
            raise InvalidPayload("This request needs an Idempotency-Key header, such as a UUID.")
        target = self._on_actor(self.operation.using(idempotency_key=key), context)
        owner = None if key is None else self.get_key_owner()
        return target._replace(key_owner=owner_digest(owner))

    def _answered(self, message: MessageReference[Any], call: CallResult) -> HttpResponse:
        outcome, named = call.outcome, {"request_id": call.request_id}
        if outcome is None:
            if call.held_up_by:
                # It is for the developer, and not for the client.
                logger.warning("Message %s waits: %s.", call.request_id, call.held_up_by)
            return self._accepted(message)
        if outcome.status is MessageStatus.COMPLETED:
            result = masked(call.stored_result)
            return JsonResponse({**named, "status": outcome.status, "result": result})
        if no := outcome.rejection:
            return problem(409, "rejected", no.message, code=no.code, details=no.details, **named)
        if outcome.status is MessageStatus.CANCELLED:
            detail = "The message was cancelled before it ran."
            return problem(409, "cancelled", detail, code="cancelled", **named)
        return problem(500, "dead", "The operation failed, and changed nothing.", **named)

    def _accepted(self, message: MessageReference[Any]) -> HttpResponse:
        db, request_id = database(message.actor_database), message.request_id
        status: str = MessageStatus.PENDING
        # A resent key may have got further. The message is stored, so a busy database is no error.
        with db.retrier().ignoring_transient_errors():
            row = Message.objects.on(db).filter(request_id=request_id)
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
