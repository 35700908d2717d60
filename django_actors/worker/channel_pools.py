"""The pools that run the sends of a worker's channels on one database.

A *send* is one call of a channel's function, or one attempt at a task. Each channel has a pool that
runs up to `concurrency` sends at once. The pool hands a send to one of three executors:

    a thread of the worker process   `thread_executor.py`
    the process's event loop         `async_pool.py`, for an `async def` channel
    a child process                  `process_executor.py`, while a thread of the pool waits

A pool only appends the send to `finished`, or to `unstarted` if it is too late to start. The loop
in `sends.py` does all that follows, through `acks.py` and `in_flight.py`.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import Error

from django_actors.db import database
from django_actors.deliveries.recovery import needs_child_process
from django_actors.deliveries.running import with_saved_progress
from django_actors.deliveries.send import START_WITHIN, Send
from django_actors.deliveries.verdicts import HitByStopSignal, Unsent
from django_actors.records import Snooze
from django_actors.registry import Channel
from django_actors.registry.channels import MAX_THREADS
from django_actors.tenant_schemas import aliases_with_schemas
from django_actors.worker.async_pool import AsyncPool
from django_actors.worker.child_pool import CannotStart, ChildPool
from django_actors.worker.pool import Pool
from django_actors.worker.process_executor import ProcessExecutor
from django_actors.worker.process_state import MAX_SUSPECT_CHILDREN
from django_actors.worker.thread_executor import send_in_thread
from django_actors.worker.thread_group import ThreadGroup

#: The most sends that a worker claims for one channel beyond the channel's `concurrency`.
MAX_CLAIMED_AHEAD = 1000


class ChannelPools:
    """A pool for each channel. This is also the `SendHost` of the sends in the worker process."""

    def __init__(
        self, group: ThreadGroup, channels: Sequence[Channel], on_idle: Callable[[], None]
    ) -> None:
        self._group = group
        group.on_abandon.append(self.mark_claims_as_lost)
        self.by_channel = {channel: self._new_pool(channel, on_idle) for channel in channels}
        children = group.process.children_by_channel
        #: Empty in a worker that has no child processes.
        self._process_executors = {
            channel: ProcessExecutor(children[channel.name], pool)
            for channel, pool in self.by_channel.items()
            if channel.name in children
        }
        #: Sends that have a verdict, and wait for their ack.
        self.finished: deque[Send] = deque()
        #: Sends that will not start, and wait for their claims to be given back.
        self.unstarted: deque[Send] = deque()
        #: The *suspects*, sends that may have crashed a worker, that are out of their pools while
        #: child processes start for them.
        self.awaiting_children: set[Send] = set()
        #: The threads on which those sends, and an async channel's suspects, wait for the children.
        self._waiting_threads = ThreadPoolExecutor(MAX_SUSPECT_CHILDREN, "actors-waiting-suspects")

    def sends(self) -> list[Send]:
        """Return the sends that are running or waiting."""
        # Another thread may be moving a send between its pool and `awaiting_children`, so that set
        # is read both before and after the pools.
        awaiting = self.awaiting_children.copy()
        in_pools = [send for pool in self.by_channel.values() for send in pool.jobs()]
        return [*in_pools, *awaiting.union(self.awaiting_children.copy()).difference(in_pools)]

    def running_for(self, seconds: float) -> list[Send]:
        return [send for pool in self.by_channel.values() for send in pool.running_for(seconds)]

    def mark_claims_as_lost(self) -> None:
        """Have the sends in child processes killed, because nothing extends their claims now."""
        for send in self.sends():
            send.has_lost_claim = True

    def close(self) -> None:
        self._waiting_threads.shutdown(wait=False)
        for pool in self.by_channel.values():
            pool.close()

    def _new_pool(self, channel: Channel, on_idle: Callable[[], None]) -> Pool[Send]:
        name, size = f"channel-{channel.name}", channel.concurrency
        options: dict[str, Any] = {"max_prefetch": MAX_CLAIMED_AHEAD, "idle_seconds": 1}
        options |= {"on_idle": on_idle, "may_start": self._may_start, "uses_connection_pool": True}
        # django-tenants keeps the current schema on the connection. Sends in an `AsyncPool` share
        # a connection, so with django-tenants each async send gets a thread for its sync code.
        if channel.is_async and not aliases_with_schemas():
            return AsyncPool(self._group, name, self._asend, size=size, **options)
        return Pool(self._group, name, self._send, size=min(size, MAX_THREADS), **options)

    # What a running send asks of its host

    @property
    def is_stopping(self) -> bool:
        return self._group.stopping

    @property
    def signalled_at(self) -> float:
        return self._group.process.signalled_at()

    def send_starts(self, send: Send) -> None:
        """Do nothing, since `InFlight` reads the start from the send itself."""

    # Called by the pools

    def _may_start(self, send: Send) -> bool:
        """Return False, and have the claim given back, if the send is too late or was cancelled."""
        if time.monotonic() > send.start_by or send.is_interrupted:
            self.unstarted.append(send)
            return False
        return True

    def _send(self, send: Send) -> None:
        executor, hit_by_signal = self._executor_for(send), list[Send]()
        is_suspect = executor and send.channel.executor == "thread" and not send.is_in_child
        if executor and is_suspect and not executor.children.has_idle_child:
            send.is_in_child = True
            self.awaiting_children.add(send)
            self._waiting_threads.submit(self._start_child_for, send, executor.children)
            return

        def on_verdict(ended: Send) -> None:
            is_hit = isinstance(ended.verdict, HitByStopSignal)
            (hit_by_signal if is_hit else self.finished).append(ended)

        # On a channel with the thread executor, the queued sends do not belong in a child.
        _execute(send, executor, on_verdict, with_queued=send.channel.executor == "process")
        for hit in hit_by_signal:
            self._run_again(hit, executor)

    def _start_child_for(self, suspect: Send, children: ChildPool) -> None:
        """Have a child ready, and queue the suspect again. Other sends use its slot meanwhile."""
        with self._group.stopping_if_it_raises("waiting-suspects"):
            # The suspect's own `borrow` reports a child that cannot start.
            with suppress(CannotStart):
                if child := children.borrow(lambda: self.is_stopping):
                    children.give_back(child, is_reusable=True)
            suspect.start_by = time.monotonic() + START_WITHIN
            self.by_channel[suspect.channel].put_back([suspect])
            self.awaiting_children.discard(suspect)

    def _run_again(self, send: Send, executor: ProcessExecutor | None) -> None:
        """Run a send once more that a stop signal has hit, since a stopping worker finishes it."""
        self.by_channel[send.channel].continue_with(send)
        try:
            send.records = with_saved_progress(database(self._group.alias), send.records)
        except Error:
            # The send's verdict leaves the delivery to another worker.
            self.finished.append(send)
        else:
            _execute(send, executor, lambda ended: None)
            if isinstance(send.verdict, Unsent):
                # The first run did reach the channel's function.
                send.verdict = Snooze(0)
            self.finished.append(send)

    async def _asend(self, send: Send) -> None:
        if executor := self._executor_for(send):
            run = partial(_execute, send, executor, self.finished.append)
            await asyncio.get_running_loop().run_in_executor(self._waiting_threads, run)
        else:
            await send.arun()
            self.finished.append(send)

    def _executor_for(self, send: Send) -> ProcessExecutor | None:
        """Return the executor that runs the send in a child, or None if this process runs it."""
        executor = self._process_executors.get(send.channel)
        lost_claims = max(record._lost_claims for record in send.records)
        if executor is None or send.is_in_child or needs_child_process(send.channel, lost_claims):
            return executor
        # Most sends that died with a worker were not the cause, and there may be thousands. So
        # after one lost claim, a send leaves the worker process only if a child is free for it.
        has_room = executor.children.has_room and len(self.awaiting_children) < MAX_SUSPECT_CHILDREN
        return executor if lost_claims and has_room else None


def _execute(
    send: Send,
    executor: ProcessExecutor | None,
    on_verdict: Callable[[Send], None],
    *,
    with_queued: bool = False,
) -> None:
    """Run the send on this thread, or in a child if there is an executor."""
    if executor:
        executor.run(send, on_verdict, with_queued=with_queued)
    else:
        send_in_thread(send)
        on_verdict(send)
