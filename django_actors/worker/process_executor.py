"""The process executor: run a send in a child process, and stop that process if need be.

A *send* is one call of a channel's function, or one attempt at a task. A thread of the worker
process calls `ProcessExecutor.run`, and waits there until the send has a verdict or the child has
died. The worker process keeps the claim on the delivery all that time, and stores the verdict.
`child_sends.py` has the child's side, and describes the messages between the two.

All moments are readings of `time.monotonic()`.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from django_actors.deliveries import outcomes
from django_actors.deliveries.send import Send
from django_actors.deliveries.verdicts import Crashed, Unsent
from django_actors.exceptions import ActorError, ProcessDied, TimeLimitExceeded
from django_actors.logs import worker_logger as logger
from django_actors.records import Dead, Retry, Snooze, Verdict
from django_actors.registry.channels import ChannelOptions
from django_actors.sizes import in_mebibytes
from django_actors.worker.child_pool import CannotStart, ChildPool
from django_actors.worker.child_sends import Finished, Notice, Started, run_sends
from django_actors.worker.children import LOAD_TIMEOUT, Child, ChildEnded
from django_actors.worker.pool import Pool

#: Seconds that a send gets to end by itself, after its time-out or a cancel, before it is killed.
KILL_AFTER = 5.0
#: Seconds that a child gets to exit after a send that was cut short, to report the send's error.
_EXIT_TIMEOUT = 1.0
#: Seconds between checks of a running child's memory, and of whether there is news for the child.
_CHECK_INTERVAL = 0.05
#: A child starts the further sends of one call only for these seconds. They must be fewer than
#: `_CHECK_INTERVAL`, since the first check takes those sends back.
_CALL_SECONDS = 0.025
_MAX_SENDS_IN_CALL = 64
#: A child is replaced once an ended send has left it with this share of `max_memory`. Otherwise a
#: slow leak would be blamed on whichever send happened to cross the limit.
_REPLACE_AT_MEMORY_SHARE = 0.75


class ProcessExecutor:
    """Runs one channel's sends in `children`. Any number of the pool's threads may call `run`."""

    def __init__(self, children: ChildPool, pool: Pool[Send]) -> None:
        self.children, self._pool = children, pool
        #: How many sends to give a child in one call. It is 1 until the sends have proved quick.
        self._sends_in_call = 1

    def run(self, send: Send, on_verdict: Callable[[Send], None], *, with_queued: bool) -> None:
        """Run the send, and with `with_queued` perhaps further sends from the pool's queue.

        `on_verdict` is called with each send as soon as none of its code is running any more.
        """
        send.is_in_child = True
        if (child := self._borrow_child(send)) is None:
            on_verdict(send)
            return
        runs_left = (send.channel.max_runs_per_process or math.inf) - child.run_count
        more = int(min(self._sends_in_call, runs_left)) - 1 if with_queued else 0
        call = _Call(child, self._pool, [send, *self._pool.take_queued(more)])
        try:
            call.run(on_verdict)
        finally:
            self.children.give_back(child, is_reusable=_is_reusable(child, send.channel))
        seconds_each = (time.monotonic() - call.called_at) / call.verdict_count
        # The next call gets as many sends as fill half its time, which leaves room for a child that
        # has to wait for a core. The number at most doubles from one call to the next.
        sends_in_time = int(_CALL_SECONDS / 2 / seconds_each)
        self._sends_in_call = max(
            1, min(sends_in_time, 2 * self._sends_in_call, _MAX_SENDS_IN_CALL)
        )

    def _borrow_child(self, send: Send) -> Child | None:
        """Return a child for the send. If there is none, set the send's verdict."""
        host = send.host
        try:
            child = self.children.borrow(
                lambda: send.is_interrupted or bool(host and host.is_stopping)
            )
        except CannotStart as failure:
            send.verdict = Unsent.for_another_worker(send.records[0], failure)
            return None
        if child is None:
            send.verdict = Unsent(0)
        return child


def _is_reusable(child: Child, options: ChannelOptions) -> bool:
    if child.is_dead or child.run_count >= (options.max_runs_per_process or math.inf):
        return False
    limit = options.max_memory
    return not limit or child.memory() <= limit * _REPLACE_AT_MEMORY_SHARE


class _Call:
    """One call of `run_sends` in a child, with one send or with several quick ones."""

    def __init__(self, child: Child, pool: Pool[Send], sends: list[Send]) -> None:
        self._child, self._pool = child, pool
        #: The sends that the child has been given, and has not reached.
        self._waiting = deque(sends)
        self.called_at = time.monotonic()
        self.verdict_count = 0

    def run(self, on_verdict: Callable[[Send], None]) -> None:
        send, child = self._waiting[0], self._child
        requests = [(s.records, s.confirmed_at, s.rate_allows_until) for s in self._waiting]
        child.call(partial(run_sends, send.channel.name, requests, self.called_at + _CALL_SECONDS))
        self._waiting.popleft()
        while True:
            finished = _Monitor(send, child).wait(on_check=self._take_back_waiting)
            if finished.verdict is None:
                self._waiting.appendleft(send)
                break
            send.verdict = finished.verdict
            self.verdict_count += 1
            on_verdict(send)
            if finished.is_last:
                break
            if not self._waiting:
                # The child was held up before it sent that message, and its remaining sends have
                # been taken back. It starts none of them, but has not ended the call yet.
                child.end(_EXIT_TIMEOUT)
                break
            send = self._waiting.popleft()
            send.is_in_child = True
            self._pool.continue_with(send)
        self._take_back_waiting()

    def _take_back_waiting(self) -> None:
        if self._waiting:
            self._pool.put_back(list(self._waiting))
            self._waiting.clear()


class _Monitor:
    """Watches one send in a child, and ends the child if the send is cut short."""

    def __init__(self, send: Send, child: Child) -> None:
        self._send, self._child = send, child
        self._load_deadline = time.monotonic() + LOAD_TIMEOUT
        self._has_started = False
        #: The verdict for a failure of this attempt, with a blank error. None for a plain `Retry`.
        self._failure: Retry | Dead | None = None
        self._notices_sent: set[Notice] = set()
        #: Infinity until the send has been told to end.
        self._kill_at = math.inf

    def wait(self, on_check: Callable[[], None]) -> Finished:
        """Wait for the send's end. `on_check` is called whenever the child has been silent."""
        while True:
            try:
                message = self._child.receive(_CHECK_INTERVAL)
            except ChildEnded as ending:
                return Finished(self._died(f"The child process {ending}."), is_last=True)
            if isinstance(message, Started):
                self._note_start(message)
            elif isinstance(message, Finished):
                if message.was_overdue or self._kill_at < math.inf:
                    # The send may have left threads or programs, which would overlap its retry.
                    self._child.end(_EXIT_TIMEOUT)
                    return message._replace(is_last=True)
                return message
            else:
                on_check()
                if verdict := self._check_running() if self._has_started else self._check_loading():
                    return Finished(verdict, is_last=True)

    def _note_start(self, started: Started) -> None:
        self._has_started, self._send.started_at = True, started.at
        self._child.run_count += 1
        if started.own_rules:
            timeout, self._failure = started.own_rules
            self._send.options = ChannelOptions(timeout=timeout)

    def _check_loading(self) -> Verdict | None:
        is_late = time.monotonic() > self._load_deadline
        return self._died("The child process hung.") if is_late else None

    def _check_running(self) -> Verdict | None:
        """Pass any news on to the child. Return a verdict if the child has had to be killed."""
        send, limit = self._send, self._send.channel.max_memory
        if send.has_lost_claim:
            self._child.kill()
            logger.warning(
                "%s has lost its claim, and was killed.", outcomes.name_of(send.records[0])
            )
            # The ack is normally refused. If it is not, the send must not be charged.
            return Snooze(0)
        if limit and (used := self._child.memory_over(limit)):
            return self._died(
                f"The child process used {in_mebibytes(used)}, which is over its max_memory of "
                f"{in_mebibytes(limit)}, and was killed."
            )
        if send.host and send.host.is_stopping:
            self._notify(Notice.STOPPING)
        if send.is_interrupted:
            self._notify(Notice.INTERRUPTED)
        if send.is_overdue:
            self._notify(Notice.TIMED_OUT)
        if time.monotonic() < self._kill_at:
            return None
        killed = f"It was still running {KILL_AFTER:g} s later, so its process was killed."
        if send.is_overdue:
            return self._failed(TimeLimitExceeded(f"{send.options.timeout_error} {killed}"))
        return self._failed(ProcessDied(f"The send was cancelled. {killed}"))

    def _notify(self, notice: Notice) -> None:
        if notice not in self._notices_sent:
            self._notices_sent.add(notice)
            self._child.notify(notice)
            if notice is not Notice.STOPPING:
                self._kill_at = min(self._kill_at, time.monotonic() + KILL_AFTER)

    def _died(self, cause: str) -> Verdict:
        """Return the verdict on a send whose process has died, or has to be killed."""
        if not self._has_started:
            self._child.kill()
            first, reason = self._send.records[0], f"{cause} The code was still being loaded."
            outcomes.log_wait(first, reason)
            return Unsent.for_another_worker(first, reason)
        if self._send.channel.executor == "thread":
            # The send is here as a suspect. `Crashed` counts a lost claim in place of an attempt,
            # which makes its next run go to a child process too.
            self._failure = Crashed("")
        return self._failed(ProcessDied(cause))

    def _failed(self, error: ActorError) -> Verdict:
        """Kill the child, unless it is dead, and return the verdict of a failed attempt."""
        self._child.kill()
        outcomes.log_failure(self._send.records[0], error, None)
        return replace(self._failure, error=error) if self._failure else Retry(error)
