import time
from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.template.loader import render_to_string

from django_actors.actors.handles import Target
from django_actors.actors.watching import Peek, Seen, Watch
from django_actors.codec.sealed import mask
from django_actors.codec.secrets import secrets_in
from django_actors.conf import settings
from django_actors.db import database, write_alias
from django_actors.exceptions import InvalidPayload, MessageFailed, Rejected
from django_actors.http import streams
from django_actors.http.actors import ActorView
from django_actors.http.body import parse_arguments
from django_actors.http.logins import Login
from django_actors.http.problems import problem
from django_actors.live.waiter import AsyncWaiter, is_away
from django_actors.timing import clock

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    # Else nginx would hold events back, and GZipMiddleware would make each one a file of its own.
    "X-Accel-Buffering": "no",
    "Content-Encoding": "identity",
}


class WatchView(ActorView):
    """Gives a live query's result, and then each different one, as server-sent events."""

    #: Send this template's HTML instead of JSON. Its context is `result` and `actor_id`.
    template_name: str | None = None
    #: A stream ends after this long, and the browser's next request is authenticated afresh.
    max_age: clock.Duration = 60
    #: A stream that has been quiet this long sends a comment, so that no proxy drops it.
    keep_alive: clock.Duration = 15

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        for name in "max_age", "keep_alive":
            try:
                if not clock.duration(initkwargs.get(name, getattr(cls, name)), name):
                    raise InvalidPayload(f"{name} must be more than zero.")
            except InvalidPayload as error:
                raise ImproperlyConfigured(f"{cls.__name__}: {error}") from None
        return super().as_view(**initkwargs)

    @classmethod
    def _flaw_in(cls, handle: Any) -> str | None:
        flaw = super()._flaw_in(handle)
        if flaw or Target.of(handle).operation.options.live:
            return flaw
        return f"{handle!r} cannot be watched. Declare it with @query(live=True)."

    def get_arguments(self) -> dict[str, Any]:
        """The JSON object in `?arguments=`, converted by the hints. An override may add to it."""
        given = self.request.GET.getlist("arguments")
        if len(given) > 1:
            raise InvalidPayload(f"The query string has `arguments` {len(given)} times.")
        operation = Target.of(self.operation).operation
        arguments = parse_arguments("".join(given), operation)
        for name, value in arguments.items():
            if operation.arguments.has_secrets and list(secrets_in(value)):
                raise InvalidPayload(
                    f"{self.operation!r}: argument {name} holds a secret, which ?arguments= "
                    "refuses, since URLs are logged. Have get_arguments() add it."
                )
        return arguments

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        answer = partial(super().dispatch, request, *args, **kwargs)
        self._began = time.monotonic()
        # Asked on the request's own thread, where a router may keep its choice.
        self._alias = write_alias()
        seat = AsyncWaiter(database(self._alias)) if self._can_stream() else None
        if seat is None or seat.is_private:
            return answer()
        # Each request's own thread would open a connection, and browsers come back in crowds.
        seat.sit_down()
        return async_to_sync(seat.run)(lambda db: answer())

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        target = self._on_actor(self.operation, self.get_authorization_context())
        peek, db = Peek(target, (), self._known_arguments()), database(self._alias)
        watch = Watch(peek, partial(self._event, peek.address.actor_id))
        [first] = watch.look(db)
        if not self._can_stream():
            return HttpResponse(streams.POLL + first, headers=_HEADERS)
        seconds = (clock.duration(v, "").total_seconds() for v in (self.max_age, self.keep_alive))
        login = Login(request, checked_at=self._began)
        watch.check_watcher = partial(self._check_login, login, target)
        stream = streams.Stream(watch, AsyncWaiter(db), login, first, *seconds)
        return StreamingHttpResponse(stream, headers=_HEADERS)

    def _check_login(self, login: Login, target: Target) -> None:
        if login.check():
            target.bound.actor_context = self.get_authorization_context()

    def _can_stream(self) -> bool:
        """Under WSGI a stream would keep a whole process or thread from other requests."""
        request = self.request
        return (
            isinstance(request, ASGIRequest)
            and request.method == "GET"
            and settings.MAX_STREAMS > 0
        )

    def _event(self, actor_id: str, seen: Seen) -> str:
        if self.template_name is None:
            return streams.event(mask(seen.text))
        context = {"result": seen.result, "actor_id": actor_id}
        return streams.event(render_to_string(self.template_name, context, self.request))

    def _failure(self, error: Exception) -> HttpResponseBase:
        if isinstance(error, Rejected):
            return problem(409, "rejected", error.message, code=error.code, details=error.details)
        if isinstance(error, MessageFailed):
            return problem(500, "dead", "The query failed.")
        if is_away(database(self._alias), error):
            # Any other status would have an EventSource give up for good.
            return HttpResponse(f"{streams.POLL}\n", headers=_HEADERS)
        return super()._failure(error)
