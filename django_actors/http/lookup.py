from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse

from django_actors.actors import lookup
from django_actors.actors.key_owners import owner_digest
from django_actors.actors.reference import ActorReference
from django_actors.codec import masked
from django_actors.db import database
from django_actors.exceptions import InvalidPayload
from django_actors.http.access import GuardedView
from django_actors.http.problems import not_found
from django_actors.models import Message
from django_actors.registry import actor_types

_SELECTORS = ("type", "id", "key")


class LookupView(GuardedView):
    """Gives a message's outcome, by the route's `request_id` or by `?type=&id=&key=`.

    Whatever is absent or refused gets the same 404.
    """

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        context = self.get_authorization_context()
        if "request_id" in kwargs:
            request_id = kwargs["request_id"]
            message = Message.objects.find_by(request_id=request_id, authorization_context=context)
        else:
            message = self._find_key(context)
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

    def _find_key(self, context: Any) -> Message | None:
        query = self.request.GET
        for name in _SELECTORS:
            if (given := len(query.getlist(name))) != 1:
                raise InvalidPayload(
                    f"A lookup by key takes type, id and key once each; {name} came {given} times."
                )
        actor_type, actor_id, key = (query.getlist(name)[0] for name in _SELECTORS)
        try:
            actor = ActorReference(actor_types[actor_type], actor_id, context)
        except (KeyError, InvalidPayload):
            return None
        owner = owner_digest(self.get_key_owner())
        return lookup.find(database(actor.actor_database), None, key, actor, context, owner)

    def _refusal(self) -> HttpResponse:
        return not_found()
