"""Poll a database for changes on behalf of all the async waiters in this process.

A waiter is a live query that watches an actor, or an `await_()` of a message. Each adds a
`Subscription` to the database's `Hub`. The hub reads the *versions* of all the subscribed actors
and messages together, and wakes the waiters whose version has changed. A version is a value that
is only compared for equality: an actor's differs after each change of its state, and a message's is
its status. `live/__init__.py` tells the whole story.
"""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.db.connection_state import clean_up_connections
from django_actors.db.listener import listen_for_notifications
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.logs import logger
from django_actors.mailbox.change_notifications import wake_events
from django_actors.mailbox.store import versions
from django_actors.mailbox.store.versions import Version
from django_actors.thread_pool import ThreadPool

T = TypeVar("T")

#: What a subscription waits on: an actor by its address, or a message by its request id.
SubscriptionKey = Address | UUID

#: The most threads, and so database connections, in each of a hub's three pools.
_QUERY_THREADS, _TURN_THREADS, _OUTCOME_THREADS = 3, 3, 1
#: A thread of those pools disconnects and ends after this many seconds without a job.
_IDLE_THREAD_SECONDS = 1.5
#: The most actors and messages whose versions one statement reads.
_KEYS_PER_STATEMENT = 5000
#: After a poll that a notification caused, the hub pauses for this multiple of the poll's duration.
#: However many notifications arrive, polling then takes at most a third of the time.
_PAUSE_PER_POLL_TIME = 2
#: The fewest seconds that such a pause lasts.
_SHORTEST_PAUSE = 0.01
#: A poll that fails, or that takes longer than this many seconds, counts as having taken this long.
_LONGEST_POLL_TIME = 0.5
#: Seconds between the checks of a listening thread that cannot listen, for whether it may end.
_IDLE_LISTENER_PAUSE = 0.5


class Subscription:
    """One waiter's interest in one actor or message. Use it on the waiter's event loop."""

    def __init__(self, key: SubscriptionKey, seen: Version) -> None:
        self.key = key
        #: The version that the waiter has already dealt with.
        self.seen = seen
        #: The version that was read most recently. There is a change while it differs from `seen`.
        self.latest = seen
        self.loop = asyncio.get_running_loop()
        #: Set when a poll has updated `latest`.
        self.updated = asyncio.Event()

    async def wait_for_change(self, seconds: float | None = None) -> bool:
        """Wait until the version differs from `seen`. Return False if `seconds` pass first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.latest == self.seen:
                    self.updated.clear()
                    await self.updated.wait()
        return self.latest != self.seen

    def mark_seen(self, version: Version) -> None:
        """Record that the waiter has dealt with this version.

        If a poll has reported a change since the previous call, `latest` keeps what the poll read.
        That may be newer than `version`, and the waiter must then be woken again.
        """
        if self.latest == self.seen:
            self.latest = version
        self.seen = version


def read_versions(db: Database, keys: Collection[SubscriptionKey]) -> dict[object, Version]:
    """Return the current version of each of these actors and messages that has a row."""
    found: dict[object, Version] = {}
    all_keys = list(keys)
    for start in range(0, len(all_keys), _KEYS_PER_STATEMENT):
        chunk = all_keys[start : start + _KEYS_PER_STATEMENT]
        found |= versions.of_actors(db, [key for key in chunk if isinstance(key, Address)])
        found |= versions.of_messages(db, [key for key in chunk if isinstance(key, UUID)])
    return found


#: A call that was submitted to a `HubExecutor`, and the future that receives its result.
_Submitted = tuple[Callable[[], Any], Future[Any]]


class HubExecutor(ThreadPool[_Submitted], Executor):
    """An `Executor` for functions that use the database. Its idle threads disconnect and end."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size, _IDLE_THREAD_SECONDS)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self.add([(partial(function, *args, **kwargs), future)])
        return future

    def _run_job(self, job: _Submitted) -> None:
        call, future = job
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                result = call()
            finally:
                clean_up_connections()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Hub:
    """This process's subscriptions on one database, and the threads that serve them.

    One thread polls, and another listens for the notifications that make the first poll sooner.
    Both run only while there are subscriptions. Use `hub_for` to get a database's hub.
    """

    def __init__(self, alias: str) -> None:
        self.alias = alias
        #: Runs the hub's polls, and the live queries with their authorization hooks.
        self.query_pool = HubExecutor(f"actors-live-queries-{alias}", _QUERY_THREADS)
        #: Runs turns, because an `await_()` runs its own message if no worker has yet. Turns may be
        #: slow, and must not delay the polls and queries.
        self.turn_pool = HubExecutor(f"actors-live-turns-{alias}", _TURN_THREADS)
        #: Reads the outcomes of awaited messages, which no slow query or turn may delay.
        self.outcome_pool = HubExecutor(f"actors-live-outcomes-{alias}", _OUTCOME_THREADS)
        self.subscriptions: set[Subscription] = set()
        #: Set to ask for a poll soon: by the listening thread, and by commits in this process.
        self._notified = wake_events.setdefault(alias, threading.Event())
        #: Guards the decisions to start and to end the polling and listening threads.
        self._lock = threading.Lock()
        #: Which of `_keep_polling` and `_keep_listening` have a thread now.
        self._running: set[Callable[[], None]] = set()

    def add(self, subscription: Subscription) -> None:
        """Include the subscription in every poll from now on."""
        with self._lock:
            self.subscriptions.add(subscription)
            self._ensure_thread(self._keep_polling)
            # Notifications announce changes of actors, and not the outcomes of messages.
            if isinstance(subscription.key, Address):
                self._ensure_thread(self._keep_listening)

    def remove(self, subscription: Subscription) -> None:
        self.subscriptions.discard(subscription)

    def _ensure_thread(self, target: Callable[[], None]) -> None:
        """Start a thread for `target`, unless it has one. The caller holds `_lock`."""
        if target not in self._running:
            name = f"actors-hub-{self.alias}"
            threading.Thread(target=self._run_thread, args=[target], name=name, daemon=True).start()
            self._running.add(target)

    def _run_thread(self, target: Callable[[], None]) -> None:
        # `target` returns when it finds no subscription. If one has been added since, `add` took
        # this thread to be running and started no other, so `target` must run again.
        while True:
            target()
            with self._lock:
                if not self.subscriptions:
                    self._running.remove(target)
                    return

    def _keep_polling(self) -> None:
        """Poll twice in each `POLL_INTERVAL` and at each notification, while anyone subscribes."""
        while self.subscriptions:
            was_notified = self._notified.wait(settings.POLL_INTERVAL / 2)
            self._notified.clear()
            try:
                # Polling on the pool spares this thread a database connection of its own.
                poll_time = self.query_pool.submit(self._poll).result()
            except Exception:
                logger.exception(
                    "Could not ask %r whether what is watched has changed.", self.alias
                )
                poll_time = _LONGEST_POLL_TIME
            if was_notified:
                time.sleep(max(poll_time * _PAUSE_PER_POLL_TIME, _SHORTEST_PAUSE))
            else:
                time.sleep(poll_time)

    def _poll(self) -> float:
        """Read all versions, and wake the subscriptions that changed. Return the seconds taken."""
        subscriptions = self.subscriptions.copy()
        started = time.monotonic()
        db = database(self.alias)
        with db.retrier().ignoring_transient_errors():
            current = read_versions(db, {subscription.key for subscription in subscriptions})
            changes_by_loop = defaultdict(list)
            for subscription in subscriptions:
                if (version := current.get(subscription.key)) != subscription.latest:
                    changes_by_loop[subscription.loop].append((subscription, version))
            for loop, changes in changes_by_loop.items():
                if loop.is_closed():
                    # The waiters of a closed event loop will never unsubscribe themselves.
                    self.subscriptions.difference_update(each for each, _ in changes)
                else:
                    loop.call_soon_threadsafe(_wake_subscriptions, changes)
        return min(time.monotonic() - started, _LONGEST_POLL_TIME)

    def _keep_listening(self) -> None:
        """Ask for a poll at each notification of a changed actor, while anyone subscribes."""
        could_listen = listen_for_notifications(
            self.alias, self._on_notification, lambda: not self.subscriptions, logger
        )
        if not could_listen:
            # Returning would have `_run_thread` try again at once.
            while self.subscriptions:
                time.sleep(_IDLE_LISTENER_PAUSE)

    def _on_notification(self, table: str) -> None:
        if table == INSTANCE:
            self._notified.set()


def _wake_subscriptions(changes: list[tuple[Subscription, Version]]) -> None:
    """Hand each subscription the version that a poll read. This runs on their event loop."""
    for subscription, version in changes:
        subscription.latest = version
        subscription.updated.set()


_hubs: dict[str, Hub] = {}
if hasattr(os, "register_at_fork"):
    # A forked child has none of the hubs' threads, so it must make new hubs.
    os.register_at_fork(after_in_child=_hubs.clear)
    os.register_at_fork(after_in_child=wake_events.clear)


def hub_for(alias: str) -> Hub:
    """Return this process's hub for the database, and create it on first use."""
    return _hubs.get(alias) or _hubs.setdefault(alias, Hub(alias))
