"""A process asks each database about all that it follows at once, and wakes whom it concerns."""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from uuid import UUID

from django.db import Error

from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.db.postgresql import NOTIFY_INTERVAL
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.live.thread_pool import ThreadPool
from django_actors.logs import logger
from django_actors.mailbox.changes import wake_events
from django_actors.mailbox.store import versions
from django_actors.mailbox.store.versions import Version

#: An actor, or a message by its request id.
Subject = Address | UUID

READERS, HELPERS = 3, 3
_PER_STATEMENT = 5000
#: However many hints come, polls take no more than a third of the time.
_REST_PER_POLL, _SHORTEST_REST = 2, 0.01
_RECONNECT_WAIT = 0.5


class Subscription:
    """One who waits, on an event loop, for a subject's version to be another than `seen`."""

    def __init__(self, subject: Subject, seen: Version) -> None:
        self.subject, self.seen, self.latest = subject, seen, seen
        self.loop, self.stirred = asyncio.get_running_loop(), asyncio.Event()

    async def changed(self, seconds: float | None = None) -> bool:
        """False if that long passes first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.latest == self.seen:
                    self.stirred.clear()
                    await self.stirred.wait()
        return self.latest != self.seen

    def saw(self, version: Version) -> None:
        """A poll that has found another version since the last call still counts."""
        self.latest = version if self.latest == self.seen else self.latest
        self.seen = version


def read_versions(db: Database, subjects: Collection[Subject]) -> dict[object, Version]:
    found: dict[object, Version] = {}
    listed = list(subjects)
    for start in range(0, len(listed), _PER_STATEMENT):
        part = listed[start : start + _PER_STATEMENT]
        found |= versions.of_actors(db, [each for each in part if isinstance(each, Address)])
        found |= versions.of_messages(db, [each for each in part if isinstance(each, UUID)])
    return found


class Hub:
    """Its threads run only while it has followers."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        #: For hooks, queries and polls.
        self.readers = ThreadPool(f"actors-readers-{alias}", READERS)
        #: For turns that those who wait run themselves, which may be slow.
        self.helpers = ThreadPool(f"actors-helpers-{alias}", HELPERS)
        #: For the outcomes of those messages, which neither of the others may hold up.
        self.collectors = ThreadPool(f"actors-collectors-{alias}", 1)
        self.followers: set[Subscription] = set()
        self.hinted = wake_events.setdefault(alias, threading.Event())
        self._lock = threading.Lock()
        self._running: set[str] = set()

    def add(self, follower: Subscription) -> None:
        is_watcher = isinstance(follower.subject, Address)
        with self._lock:
            self.followers.add(follower)
            for job in [self._keep_polling, self._keep_listening][: 1 + is_watcher]:
                if (name := job.__name__) not in self._running:
                    label = f"actors-hub-{self.alias}"
                    threading.Thread(target=self._run, args=[job], name=label, daemon=True).start()
                    self._running.add(name)

    def remove(self, follower: Subscription) -> None:
        self.followers.discard(follower)

    def _run(self, job: Callable[[], None]) -> None:
        while True:
            job()
            with self._lock:
                if not self.followers:
                    self._running.remove(job.__name__)
                    return

    def _keep_polling(self) -> None:
        was_hinted = False
        while self.followers:
            # A sender drops the hints that closely follow one, so a second poll stands for those.
            was_hinted = self.hinted.wait(
                NOTIFY_INTERVAL if was_hinted else settings.POLL_INTERVAL / 2
            )
            self.hinted.clear()
            try:
                took = self.readers.submit(self._poll).result()
            except Exception:
                logger.exception(
                    "Could not ask %r whether what is watched has changed.", self.alias
                )
                took = _RECONNECT_WAIT
            time.sleep(max(took * _REST_PER_POLL, _SHORTEST_REST) if was_hinted else took)

    def _poll(self) -> float:
        """Gives the seconds that it took."""
        followers, began, db = self.followers.copy(), time.monotonic(), database(self.alias)
        with db.retrier().ignoring_transient_errors():
            found = read_versions(db, {follower.subject for follower in followers})
            by_loop = defaultdict(list)
            for follower in followers:
                if (version := found.get(follower.subject)) != follower.latest:
                    by_loop[follower.loop].append((follower, version))
            for loop, changes in by_loop.items():
                if loop.is_closed():
                    self.followers.difference_update(follower for follower, _ in changes)
                else:
                    loop.call_soon_threadsafe(_stir, changes)
        return min(time.monotonic() - began, _RECONNECT_WAIT)

    def _keep_listening(self) -> None:
        """Hints only shorten the wait for a poll."""
        gave_up = False

        def wake(table: str) -> None:
            if table == INSTANCE:
                self.hinted.set()

        def is_deserted() -> bool:
            nonlocal gave_up
            gave_up = not self.followers
            return gave_up

        try:
            database(self.alias).listen(wake, is_deserted)
        except Error:
            time.sleep(_RECONNECT_WAIT)
            return
        except Exception:
            logger.exception("Cannot listen for hints from %r, so watchers only poll.", self.alias)
        while not (gave_up or is_deserted()):
            time.sleep(_RECONNECT_WAIT)


def _stir(changes: list[tuple[Subscription, Version]]) -> None:
    for follower, version in changes:
        follower.latest = version
        follower.stirred.set()


_hubs: dict[str, Hub] = {}
if hasattr(os, "register_at_fork"):
    # A child has none of their threads.
    os.register_at_fork(after_in_child=_hubs.clear)
    os.register_at_fork(after_in_child=wake_events.clear)


def hub_for(alias: str) -> Hub:
    return _hubs.get(alias) or _hubs.setdefault(alias, Hub(alias))
