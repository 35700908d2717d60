"""`WatchView`, which sends a live query's results to a browser as server-sent events.

A *live query* is a `@query(live=True)`, which is run again whenever its actor changes (see
`live/__init__.py`). The browser connects with an `EventSource`, which reconnects by itself whenever
a response ends. The view answers in one of two ways:

- With a *stream*: a response that stays open for `max_age`, and has an event for each new result.
- With the current result alone, after which the browser reconnects, and so polls. This is the
  answer under WSGI, and when the process already has `MAX_STREAMS` streams open.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.template.loader import render_to_string

from django_actors.actors.handles import Target
from django_actors.actors.watching import Peek, PeekResult, QueryWatcher
from django_actors.codec.sealed import mask
from django_actors.codec.secrets import secrets_in
from django_actors.conf import settings
from django_actors.db import database, write_alias
from django_actors.exceptions import InvalidPayload, MessageFailed, Rejected
from django_actors.http.base import ActorView
from django_actors.http.logins import Login
from django_actors.http.parsing import parse_arguments
from django_actors.http.problems import problem
from django_actors.live.waiter import AsyncWaiter, can_retry_later
from django_actors.logs import logger
from django_actors.timing import clock

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    # Without this header, nginx would buffer the events.
    "X-Accel-Buffering": "no",
    # Without this header, GZipMiddleware would compress each event as a separate gzip file.
    "Content-Encoding": "identity",
}
#: The line that tells a browser how many milliseconds to wait before it reconnects after a stream.
_RETRY_AFTER_STREAM = "retry: 1000\n"
#: The line for a response that is not a stream. It sets the interval at which the browser polls.
_RETRY_AFTER_POLL = "retry: 2000\n"
#: An empty comment, which a browser ignores.
_KEEP_ALIVE = ":\n\n"

#: This process's open streams, which `MAX_STREAMS` limits.
_open_streams: set["EventStream"] = set()


class WatchView(ActorView):
    """Sends a live query's result, and then each different result, as server-sent events."""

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
    def _why_unusable(cls, handle: Any) -> str | None:
        if reason := super()._why_unusable(handle):
            return reason
        if not Target.of(handle).operation.options.live:
            return f"{handle!r} cannot be watched. Declare it with @query(live=True)."
        return None

    def get_arguments(self) -> dict[str, Any]:
        """Return the JSON object in `?arguments=`, converted by the query's type hints.

        An override may add more arguments.
        """
        given = self.request.GET.getlist("arguments")
        if len(given) > 1:
            raise InvalidPayload(f"The query string has `arguments` {len(given)} times.")
        operation = Target.of(self.operation).operation
        arguments = parse_arguments(given[0] if given else "", operation)
        for name, value in arguments.items():
            if operation.arguments.has_secrets and list(secrets_in(value)):
                raise InvalidPayload(
                    f"{self.operation!r}: argument {name} holds a secret, which ?arguments= "
                    "refuses, since URLs are logged. Have get_arguments() add it."
                )
        return arguments

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        """Handle a request for a stream on the few threads that all live queries share.

        Under ASGI each request has a thread of its own, which would open its own connection. Many
        browsers reconnect at once after a restart, and could exhaust the database's connections.
        """
        respond = partial(super().dispatch, request, *args, **kwargs)
        self._started_at = time.monotonic()
        # The router is asked now, because it may keep its choice on the request's own thread.
        self._alias = write_alias()
        waiter = AsyncWaiter(database(self._alias)) if self._can_stream() else None
        if waiter is None or waiter.uses_callers_thread:
            return respond()
        waiter.close_callers_connections()
        return async_to_sync(waiter.run)(lambda db: respond())

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        target = self._bind_to_actor(self.operation, self.get_authorization_context())
        query = Peek(target, (), self._checked_arguments())
        db = database(self._alias)
        watcher = QueryWatcher(query, partial(self._render_event, query.address.actor_id))
        # The first run comes before the response starts, so that its failure can set the status.
        [first_event] = watcher.run_query(db)
        if not self._can_stream():
            return HttpResponse(_RETRY_AFTER_POLL + first_event, headers=_HEADERS)
        login = Login(request, checked_at=self._started_at)
        watcher.check_access = partial(self._check_login, login, target)
        stream = EventStream(
            watcher,
            AsyncWaiter(db),
            login,
            first_event,
            max_age=clock.duration(self.max_age, "max_age").total_seconds(),
            keep_alive=clock.duration(self.keep_alive, "keep_alive").total_seconds(),
        )
        return StreamingHttpResponse(stream, headers=_HEADERS)

    def _check_login(self, login: Login, target: Target) -> None:
        """Raise `PermissionDenied` after a logout, and else renew the authorization context."""
        if login.check():
            target.bound.actor_context = self.get_authorization_context()

    def _can_stream(self) -> bool:
        """Return whether the response may stay open. Under WSGI it would occupy a whole thread."""
        request = self.request
        return (
            isinstance(request, ASGIRequest)
            and request.method == "GET"
            and settings.MAX_STREAMS > 0
        )

    def _render_event(self, actor_id: str, peeked: PeekResult) -> str:
        """Return the event for a result: its JSON with secrets masked, or the template's HTML."""
        if self.template_name is None:
            return _format_event(mask(peeked.text))
        context = {"result": peeked.result, "actor_id": actor_id}
        return _format_event(render_to_string(self.template_name, context, self.request))

    def _error_response(self, error: Exception) -> HttpResponseBase:
        if isinstance(error, Rejected):
            return problem(409, "rejected", error.message, code=error.code, details=error.details)
        if isinstance(error, MessageFailed):
            return problem(500, "dead", "The query failed.")
        if can_retry_later(database(self._alias), error):
            # This is a 200 with no event, because any other status makes an EventSource give up.
            return HttpResponse(f"{_RETRY_AFTER_POLL}\n", headers=_HEADERS)
        return super()._error_response(error)


def _format_event(text: str) -> str:
    """Return the text as one server-sent event.

    Every line gets the prefix "data: ", so that no text can end the event or set another field. The
    browser joins the lines again with line feeds.
    """
    return "".join(f"data: {line}\n" for line in re.split(r"\r\n|\r|\n", text)) + "\n"


@dataclass(eq=False)
class EventStream:
    """The body of one open response: the first event, and then an event for each new result."""

    watcher: QueryWatcher[str]
    waiter: AsyncWaiter
    login: Login
    first_event: str
    #: Seconds after which the stream ends.
    max_age: float
    #: Seconds without an event after which the stream sends a comment.
    keep_alive: float

    async def __aiter__(self) -> AsyncIterator[str]:
        if len(_open_streams) >= settings.MAX_STREAMS:
            yield _RETRY_AFTER_POLL + self.first_event
            return
        loop, watcher = asyncio.get_running_loop(), self.watcher
        ends_at = loop.time() + self.max_age
        with ExitStack() as cleanup:
            _open_streams.add(self)
            cleanup.callback(_open_streams.discard, self)
            subscription = cleanup.enter_context(
                self.waiter.subscribe(watcher.query.address, watcher.version)
            )
            # If the client stops reading, this generator never resumes from its `yield`. So a timer
            # frees the stream's place and its subscription at `max_age` in any case.
            timer = loop.call_at(ends_at, cleanup.close)
            cleanup.callback(timer.cancel)
            to_send = [_RETRY_AFTER_STREAM + self.first_event]
            while True:
                for text in to_send:
                    yield text
                    sent_at = loop.time()
                keep_alive_at = min(sent_at + self.keep_alive, ends_at)
                has_changed = await subscription.wait_for_change(
                    max(0, keep_alive_at - loop.time())
                )
                if loop.time() >= ends_at:
                    return
                to_send = []
                if has_changed:
                    self.login.expect_check()
                    try:
                        async with asyncio.timeout_at(ends_at):
                            to_send = await watcher.rerun_query(self.waiter, subscription)
                    except Exception as error:
                        # The status has been sent, so the stream can only end. The browser then
                        # reconnects, and that request gets a status that says what is wrong.
                        if loop.time() < ends_at:
                            self._log_if_unexpected(error)
                        return
                if not to_send and loop.time() >= keep_alive_at:
                    to_send = [_KEEP_ALIVE]

    def _log_if_unexpected(self, error: Exception) -> None:
        # A refusal or a rejection is no fault, and a failed query has been logged where it ran.
        if not isinstance(error, PermissionDenied | Rejected | MessageFailed):
            logger.error("The stream of %s failed.", self.watcher.query.target, exc_info=error)
