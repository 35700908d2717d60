"""Server-sent events, for one watcher."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass

from django.core.exceptions import PermissionDenied

from django_actors.actors.watching import Watch
from django_actors.conf import settings
from django_actors.exceptions import MessageFailed, Rejected
from django_actors.http.logins import Login
from django_actors.live.waiter import AsyncWaiter
from django_actors.logs import logger

#: How long a browser waits to come back: after a stream, and after an answer with just one event.
RECONNECT, POLL = "retry: 1000\n", "retry: 2000\n"
_KEEP_ALIVE = ":\n\n"

_open: set[object] = set()


def event(text: str) -> str:
    """Each line is data, whatever it says. A browser joins them again with line feeds."""
    return "".join(f"data: {line}\n" for line in re.split(r"\r\n|\r|\n", text)) + "\n"


@dataclass(eq=False)
class Stream:
    watch: Watch[str]
    seat: AsyncWaiter
    login: Login
    first: str
    max_age: float
    keep_alive: float

    async def __aiter__(self) -> AsyncIterator[str]:
        if len(_open) >= settings.MAX_STREAMS:
            yield POLL + self.first
            return
        loop, watch = asyncio.get_running_loop(), self.watch
        ends_at = loop.time() + self.max_age
        with ExitStack() as held:
            _open.add(self)
            held.callback(_open.discard, self)
            follower = held.enter_context(self.seat.following(watch.peek.address, watch.version))
            # For a client that has stopped reading, this code never gets past its yield.
            held.callback(loop.call_at(ends_at, held.close).cancel)
            news = [RECONNECT + self.first]
            while True:
                for text in news:
                    yield text
                    sent_at = loop.time()
                quiet_until = min(sent_at + self.keep_alive, ends_at)
                has_changed = await follower.changed(max(0, quiet_until - loop.time()))
                if loop.time() >= ends_at:
                    return
                if has_changed:
                    self.login.expect_check()
                try:
                    async with asyncio.timeout_at(ends_at):
                        news = await watch.look_again(self.seat, follower) if has_changed else []
                except Exception as error:
                    _note(error, watch, is_late=loop.time() >= ends_at)
                    return
                if not news and loop.time() >= quiet_until:
                    news = [_KEEP_ALIVE]


def _note(error: Exception, watch: Watch[str], *, is_late: bool) -> None:
    """The stream just ends. The browser comes back, and then gets a status that says why."""
    # A query's failure has been logged already.
    if not (is_late or isinstance(error, PermissionDenied | Rejected | MessageFailed)):
        logger.error("The stream of %s failed.", watch.peek.target, exc_info=error)
