"""The child's side of the process executor: run the sends that the worker process hands over.

A *send* is one call of a channel's function, or one attempt at a task. `process_executor.py` has
the worker process's side. The two exchange these messages:

    worker process                 child
    a call of `run_sends`  ---->
                           <----   `Started`, once the code is loaded. The time-out counts from now
    any `Notice`           ---->   (on another thread)
                           <----   `Finished`, with the verdict

A call may bring several quick sends, to save round trips. The child runs them one at a time, and
starts none after the call's time limit. The worker process gives the rest to other children.
"""

import enum
import math
import signal
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from django_actors.db.connection_pools import stop_pooling
from django_actors.deliveries import outcomes
from django_actors.deliveries.send import Send
from django_actors.deliveries.store.transitions import Records
from django_actors.deliveries.verdicts import Unsent, portable
from django_actors.exceptions import TimeLimitExceeded
from django_actors.records import Dead, Retry, Verdict
from django_actors.registry import channels
from django_actors.worker.child_main import Parent
from django_actors.worker.thread_executor import send_in_thread

#: What the child needs of a `Send`: its `records`, `confirmed_at` and `rate_allows_until`.
SendRequest = tuple[Records, float, float]


class Started(NamedTuple):
    #: A reading of `time.monotonic()`, which all processes of a host share.
    at: float
    #: For a task with options of its own, which only the child has imported: its `timeout`, and
    #: the verdict to store if the attempt fails.
    own_rules: tuple[float, Retry | Dead] | None


class Finished(NamedTuple):
    #: None if the child has not begun this send, because the call's time was up.
    verdict: Verdict | None
    #: True if this message ends the call.
    is_last: bool
    was_overdue: bool = False


class Notice(enum.Enum):
    STOPPING = enum.auto()
    INTERRUPTED = enum.auto()
    TIMED_OUT = enum.auto()


def run_sends(
    channel: str, requests: Sequence[SendRequest], no_start_after: float, parent: Parent
) -> Finished:
    """Run sends on the child's main thread, where a signal can interrupt them."""
    if parent.is_first_call:
        stop_pooling()
    host = _ChildHost(parent)
    verdict, was_overdue = _run_send(channel, requests[0], host)
    for request in requests[1:]:
        if was_overdue or time.monotonic() > no_start_after:
            break
        parent.send(Finished(verdict, is_last=False))
        # The worker process takes the remaining sends back if that message has not come by the time
        # limit. So the clock is read again, now that the message is sent.
        if time.monotonic() > no_start_after:
            return Finished(None, is_last=True)
        verdict, was_overdue = _run_send(channel, request, host)
    return Finished(verdict, is_last=True, was_overdue=was_overdue)


class _ChildHost:
    """The `SendHost` of the sends in a child process."""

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
        self._parent.send(Started(send.started_at, own_rules))

    def _on_notice(self, send: Send, notice: Notice) -> None:
        if notice is Notice.STOPPING:
            self.is_stopping = True
        elif notice is Notice.INTERRUPTED:
            send.interrupt()
        elif main_thread := threading.main_thread().ident:
            signal.pthread_kill(main_thread, signal.SIGUSR2)


def _run_send(channel: str, request: SendRequest, host: _ChildHost) -> tuple[Verdict, bool]:
    """Return one send's verdict, and whether the send has passed its time-out."""
    records, confirmed_at, rate_allows_until = request
    if channel not in channels:
        reason = f"A new process has no channel {channel!r}."
        outcomes.log_wait(records[0], reason)
        return Unsent.for_another_worker(records[0], reason), False
    send = Send(channels[channel], records, confirmed_at=confirmed_at, host=host)
    send.rate_allows_until = rate_allows_until
    send_in_thread(send)
    return portable(send.verdict), send.is_overdue


def _raise_time_limit(send: Send, number: int, frame: object) -> None:
    if send.is_in_function and send.is_overdue:
        raise TimeLimitExceeded(send.options.timeout_error)
