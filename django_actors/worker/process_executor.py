"""The process executor: run a send in a child process, and stop that process if need be.

A *send* is one call of a channel's function, or one attempt at a task. A thread of the worker
process calls `send_in_child`, and waits there until the send has a verdict or the child has died.
The child runs `_send_as_child`, which is the second half of this module. The two exchange these
messages:

    worker process                 child
    the call            ------>    loads the code
                        <------    `_Started`: the time-out counts from now
    any `_Notice`       ------>    (on another thread)
                        <------    `_Finished`, with the verdict

The worker process keeps the claim on the delivery all that time, and stores the verdict.
"""

import enum
import math
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from django_actors.db.connection_pools import stop_pooling
from django_actors.deliveries import outcomes
from django_actors.deliveries.send import Send
from django_actors.deliveries.store.transitions import Records
from django_actors.deliveries.verdicts import Crashed, Unsent, portable
from django_actors.exceptions import ActorError, ProcessDied, TimeLimitExceeded
from django_actors.records import Dead, Retry, Verdict
from django_actors.registry import channels
from django_actors.registry.channels import ChannelOptions
from django_actors.sizes import in_mebibytes
from django_actors.worker.child_main import Parent
from django_actors.worker.child_pool import CannotStart, ChildPool
from django_actors.worker.children import LOAD_TIMEOUT, Child, ChildEnded
from django_actors.worker.thread_executor import send_in_thread

#: Seconds that a send gets to end by itself, after its time-out or a cancel, before it is killed.
KILL_AFTER = 5.0
#: Seconds that a child gets to exit after a send that was cut short, to report the send's error.
_EXIT_TIMEOUT = 1.0
#: Seconds between checks of a running child's memory, and of whether there is news for the child.
_CHECK_INTERVAL = 0.05
#: A child is replaced once an ended send has left it with this share of `max_memory`. Otherwise a
#: slow leak would be blamed on whichever send happened to cross the limit.
_REPLACE_AT_MEMORY_SHARE = 0.75


class _Started(NamedTuple):
    at: float
    #: For a task with options of its own, which only the child has imported: its `timeout`, and
    #: the verdict to store if the attempt fails.
    own_rules: tuple[float, Retry | Dead] | None


class _Finished(NamedTuple):
    verdict: Verdict


class _Notice(enum.Enum):
    STOPPING = enum.auto()
    INTERRUPTED = enum.auto()
    TIMED_OUT = enum.auto()


# In the worker process


def send_in_child(send: Send, pool: ChildPool) -> None:
    """Set the send's verdict. When this returns, none of the send's code is running any more."""
    first, host = send.records[0], send.host
    try:
        child = pool.borrow(lambda: send.is_interrupted or bool(host and host.is_stopping))
    except CannotStart as failure:
        send.verdict = Unsent.for_another_worker(first, failure)
        return
    if child is None:
        send.verdict = Unsent(0)
        return
    is_reusable = False
    try:
        child.call(partial(_send_as_child, send.channel.name, send.records, send.confirmed_at))
        monitor = _Monitor(send, child)
        send.verdict = monitor.wait_for_verdict()
        if monitor.was_cut_short:
            # The send may have left threads or programs running, which would overlap its retry.
            child.end(_EXIT_TIMEOUT)
        else:
            is_reusable = _is_reusable(child, send.channel)
    finally:
        pool.give_back(child, is_reusable=is_reusable)


def _is_reusable(child: Child, options: ChannelOptions) -> bool:
    if options.max_memory and child.memory() > options.max_memory * _REPLACE_AT_MEMORY_SHARE:
        return False
    return child.call_count < (options.max_runs_per_process or math.inf)


class _Monitor:
    """Watches one send in a child. All moments are readings of `time.monotonic()`."""

    def __init__(self, send: Send, child: Child) -> None:
        self._send, self._child = send, child
        self._called_at = time.monotonic()
        self._has_started = False
        #: The verdict for a failure of this attempt, with a blank error.
        self._failure: Retry | Dead = Retry("")
        self._notices_sent: set[_Notice] = set()
        self._kill_at = math.inf
        #: True if the child has died, or its send has been told to end.
        self.was_cut_short = False

    def wait_for_verdict(self) -> Verdict:
        send = self._send
        while True:
            try:
                message = self._child.receive(_CHECK_INTERVAL)
            except ChildEnded as ending:
                return self._died(f"The child process {ending}.")
            if isinstance(message, _Finished):
                self.was_cut_short |= send.is_overdue
                return message.verdict
            if isinstance(message, _Started):
                self._note_start(message)
            elif verdict := self._check_running() if self._has_started else self._check_loading():
                return verdict

    def _note_start(self, started: _Started) -> None:
        self._has_started, self._send.started_at = True, started.at
        if started.own_rules:
            timeout, self._failure = started.own_rules
            self._send.options = ChannelOptions(timeout=timeout)

    def _check_loading(self) -> Verdict | None:
        if time.monotonic() < self._called_at + LOAD_TIMEOUT:
            return None
        return self._died("The child process hung.")

    def _check_running(self) -> Verdict | None:
        """Pass any news on to the child. Return a verdict if the child must be killed."""
        send, limit = self._send, self._send.channel.max_memory
        if send.has_lost_claim:
            return self._failed(ProcessDied("The send lost its claim, so its process was killed."))
        if limit and (used := self._child.memory(with_descendants=True)) > limit:
            return self._died(
                f"The child process used {in_mebibytes(used)}, which is over its max_memory of "
                f"{in_mebibytes(limit)}, and was killed."
            )
        if send.host and send.host.is_stopping:
            self._notify(_Notice.STOPPING)
        if send.is_interrupted:
            self._notify(_Notice.INTERRUPTED)
        if send.is_overdue:
            self._notify(_Notice.TIMED_OUT)
        if time.monotonic() < self._kill_at:
            return None
        killed = f"It was still running {KILL_AFTER:g} s later, so its process was killed."
        if send.is_overdue:
            return self._failed(TimeLimitExceeded(f"{send.options.timeout_error} {killed}"))
        return self._failed(ProcessDied(f"The send was cancelled. {killed}"))

    def _notify(self, notice: _Notice) -> None:
        if notice not in self._notices_sent:
            self._notices_sent.add(notice)
            self._child.notify(notice)
            if notice is not _Notice.STOPPING:
                self.was_cut_short = True
                self._kill_at = min(self._kill_at, time.monotonic() + KILL_AFTER)

    def _died(self, cause: str) -> Verdict:
        """Return the verdict on a send whose process has died, or is about to be killed."""
        first, self.was_cut_short = self._send.records[0], True
        if not self._has_started:
            self._child.kill()
            reason = f"{cause} It was loading the code, which had not started."
            outcomes.log_wait(first, reason)
            return Unsent.for_another_worker(first, reason)
        if self._send.channel.executor == "thread":
            # The send is a suspect, and its next run must be in a child process too.
            self._failure = Crashed("")
        return self._failed(ProcessDied(cause))

    def _failed(self, error: ActorError) -> Verdict:
        """Kill the child, unless it is dead, and return the verdict of a failed attempt."""
        self.was_cut_short = True
        self._child.kill()
        outcomes.log_failure(self._send.records[0], error, None)
        return replace(self._failure, error=error)


# In the child


def _send_as_child(name: str, records: Records, confirmed_at: float, parent: Parent) -> _Finished:
    """Run one send on the child's main thread, where a signal can interrupt it."""
    if parent.is_first_call:
        stop_pooling()
    if name not in channels:
        reason = f"A new process has no channel {name!r}."
        outcomes.log_wait(records[0], reason)
        return _Finished(Unsent.for_another_worker(records[0], reason))
    send = Send(channels[name], records, confirmed_at=confirmed_at, host=_ChildHost(parent))
    send_in_thread(send)
    return _Finished(portable(send.verdict))


class _ChildHost:
    """The `SendHost` of a send in a child process."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self.is_stopping = False

    @property
    def signalled_at(self) -> float:
        return self._parent.signalled_at

    def send_starts(self, send: Send) -> None:
        own_rules = None
        if send.options is not send.channel:
            own_rules = send.options.timeout, send.under_own_options(Retry(""))
        if send.deadline < math.inf:
            # The signal is not SIGALRM, which a task may use for time limits of its own.
            signal.signal(signal.SIGUSR2, partial(_raise_time_limit, send))
        self._parent.listen(partial(self._on_notice, send))
        self._parent.send(_Started(send.started_at, own_rules))

    def _on_notice(self, send: Send, notice: _Notice) -> None:
        if notice is _Notice.STOPPING:
            self.is_stopping = True
        elif notice is _Notice.INTERRUPTED:
            send.interrupt()
        elif main_thread := threading.main_thread().ident:
            signal.pthread_kill(main_thread, signal.SIGUSR2)


def _raise_time_limit(send: Send, number: int, frame: object) -> None:
    if send.is_in_function and send.is_overdue:
        raise TimeLimitExceeded(send.options.timeout_error)
