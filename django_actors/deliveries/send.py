"""Call a channel's function: the second of the three steps `claim`, send and `ack`.

A delivery is a row of the outbox, and its channel is the named function that sends it. A claim has
reserved the row for this worker for a limited time. A digest is several deliveries that are sent in
one call. Secrets are a payload's encrypted fields.

A `Send` restores the "carried" values, which are the context of the enqueue, such as the tenant or
the language. It decodes the payloads, and calls the function outside any transaction. It turns the
function's result or exception into a verdict (`Success`, `Retry`, ...), which the worker or
`testing.drain` then stores with `ack`. The verdict `Unsent(seconds)` means that the function was
not called: the rows are due again after those seconds, and no attempt is counted.

No send may start after `outbox.erase` has removed its recipient's data. The claim locked the rows,
so they had not been erased by then. An erasure that locks a row in flight afterwards waits for
`START_WITHIN` before it changes the row. So a send is safe to start for that long. A later send
must first "confirm" its claim, which means locking the rows again and finding them unchanged.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from django_actors.carried import Values, common_values, restoring
from django_actors.codec import dumps, redaction
from django_actors.conf import settings
from django_actors.db import database
from django_actors.db.connection_state import refuse_uncommitted_writes
from django_actors.db.execution_context import ExecutionContext
from django_actors.db.retry import failed_to_connect
from django_actors.deliveries import outcomes, running
from django_actors.deliveries.claimed_records import decode_payloads
from django_actors.deliveries.held_claims import confirm
from django_actors.deliveries.send_host import SendHost, is_about_to_stop
from django_actors.deliveries.store.transitions import Records
from django_actors.deliveries.verdicts import (
    AllowedRetry,
    EncodedSuccess,
    HitByStopSignal,
    Unsent,
    growing_wait,
)
from django_actors.event_loop import recording_thread_calls, run_on_event_loop
from django_actors.exceptions import NonRetryableError, TimeLimitExceeded
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery, Dead, Digest, Retry, Snooze, Success, Verdict
from django_actors.registry.channels import Channel, ChannelOptions, CodeMissing
from django_actors.routing import Route, current_route, routed_to
from django_actors.telemetry import telemetry

#: Seconds within which a send may start, counted from when its worker asked for the rows' locks.
START_WITHIN = 1.0
#: A confirmation that takes too long is already out of date, and is repeated. After this many, the
#: send is given up as `Unsent`.
_MAX_CONFIRMATIONS = 3
_SUCCESS = Success()


@dataclass(eq=False, slots=True)
class Send:
    """One call of a channel's function, for a single delivery or for a whole digest.

    All moments are readings of `time.monotonic()`.
    """

    channel: Channel
    records: Records
    #: After this moment a worker gives the claim back instead of starting.
    start_by: float = math.inf
    #: After this moment a start could exceed the channel's rate. It matters if the send has had to
    #: wait for a child process, or for its code to be imported.
    rate_allows_until: float = math.inf
    #: The moment just before the claim, or the latest confirmation, locked the rows.
    confirmed_at: float = math.inf
    #: The stored bytes of the records, which count towards what a worker claims in advance.
    size: int = 0
    #: None under `testing.drain`, where only an async send has a time-out.
    host: SendHost | None = None
    #: The channel's options, or a task's own.
    options: ChannelOptions = field(init=False)
    started_at: float = math.inf
    #: True once the send has been cancelled.
    is_interrupted: bool = False
    #: True in the worker process if a child process runs the send.
    is_in_child: bool = False
    #: True once the worker has seen that the send, which runs in a child process, was taken over.
    has_lost_claim: bool = False
    #: True while the thread that called `run` is in the channel's function, and not in a coroutine.
    #: A signal handler on that thread may then raise `TimeLimitExceeded`.
    is_in_function: bool = False
    #: Set by `run` or `arun`.
    verdict: Verdict = field(init=False)
    #: The exception that the send raised, if any, with secrets masked.
    error: BaseException | None = None
    #: The records as the function receives them, with decoded payloads.
    decoded: Records = ()
    #: The context with the carried values restored, in which a failure is logged.
    _context: ExecutionContext | None = None
    #: The asyncio task that awaits the project's coroutine, while that coroutine runs.
    _task: asyncio.Task[Any] | None = None
    _confirmations: int = 0
    #: True once the claim could not be confirmed in time, so that the send must not start.
    _is_given_up: bool = False

    def __post_init__(self) -> None:
        self.options = self.channel

    @property
    def deadline(self) -> float:
        """The moment of the time-out. It is infinity before the start, and with no `timeout`."""
        return self.started_at + self.options.timeout

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def should_end(self) -> bool:
        """The answer to `ClaimedDelivery.interrupted()`.

        A coroutine gets `CancelledError` at its time-out as well as at a cancel. So for a coroutine
        only a cancel counts here, by which it can tell the two apart.
        """
        return self.is_interrupted or (self.is_overdue and self._task is None)

    def run(self) -> None:
        """Send in this thread, and set `verdict`. It inherits none of the caller's context."""
        self.error = None
        ExecutionContext.empty().run(self._run)
        # Thousands of sends may wait for their ack, and the garbage collector visits all they hold.
        self._context = None

    def _run(self) -> None:
        # The library's calls inside the function go to the database that holds the delivery.
        current_route.set(Route(self.records[0]._database))
        with self._recording_attempt(), restoring(self._carried_values()):
            self._context = ExecutionContext.current()
            if self._load() and self._decode():
                while self._needs_confirmation():
                    self._confirm()
                is_too_late = self._is_given_up or time.monotonic() > self.rate_allows_until
                self._set_verdict(Unsent(0) if is_too_late else self._call_in_thread())

    async def arun(self) -> None:
        """Send on an async channel, and set `verdict`. It must have an asyncio task to itself."""
        alias, self.started_at = self.records[0]._database, time.monotonic()
        with routed_to(alias), self._recording_attempt(), restoring(self._carried_values()):
            self._context = ExecutionContext.current()
            if self._decode():
                while self._needs_confirmation():
                    await sync_to_async(self._confirm)()
                call = partial(self._await_in_time, self._call_function)
                self._set_verdict(Unsent(0) if self._is_given_up else await call())

    def run_coroutine(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """From the thread in `run`, await a function that is cancelled like an async channel's."""
        in_time = partial(self._await_in_time, function)
        self.is_in_function = False
        return run_on_event_loop(in_time) if self.host else async_to_sync(in_time)()

    def interrupt(self) -> None:
        """Ask the send to end, from any thread. A coroutine is also cancelled."""
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        if (task := self._task) and not was_interrupted:
            task.get_loop().call_soon_threadsafe(lambda: self._task and task.cancel())

    def acks(self) -> list[tuple[ClaimedDelivery, Verdict]]:
        """Return each record with the send's verdict, as `ack_many` takes them."""
        return [(record, self.verdict) for record in self.records]

    # Before the function

    def _carried_values(self) -> Values:
        """Return what the delivery carries, or what all the deliveries of a digest agree on."""
        first, *others = self.records
        return (
            common_values([record.carried for record in self.records]) if others else first.carried
        )

    def _load(self) -> bool:
        """Load the send's code and options. If it must wait, set `verdict` and return False."""
        first, load = self.records[0], self.channel.load
        try:
            self.options = load(first) if load else self.channel
        except CodeMissing as missing:
            self.error, self.verdict = missing.__cause__, Unsent.for_another_worker(first, missing)
            return False
        return True

    def _decode(self) -> bool:
        """Set `decoded`. If the send must wait for a key, set `verdict` and return False."""
        conversion, records = self.channel.conversion, self.records
        # A channel has codecs only if its payload or result is typed.
        codecs = conversion.codecs
        decoded = decode_payloads(records, conversion.decode_payload) if codecs else records
        if isinstance(decoded, Unsent):
            self.verdict = decoded
            return False
        # Record the recipient and payload for the masking of errors. Fields of a secret type are
        # masked. Any other text in them may have come from a user, and is left unmasked wherever
        # the error has it, even if it equals a secret. Otherwise that user could tell from the mask
        # that they had guessed the secret. `add_json` is a quicker `add`, for a payload with no
        # secrets.
        secrets = redaction.current()
        for stored, record in zip(records, decoded, strict=True):
            if codecs and codecs.payload.has_secrets:
                secrets.add([record.recipient, record.payload])
            else:
                secrets.add_json(dumps([stored.recipient, stored.payload]))
        self.decoded = decoded
        return True

    def _needs_confirmation(self) -> bool:
        """Return True if `_confirm` must run next, or False if the send may start or is given up.

        A confirmation can itself be slow, so the caller asks again after each one.
        """
        # Once the claim has expired, the row may no longer be in flight, and an erasure would not
        # wait for it.
        allowed = min(START_WITHIN, settings.CLAIM_TTL)
        return not self._is_given_up and time.monotonic() >= self.confirmed_at + allowed

    def _confirm(self) -> None:
        """Ask the database whether the rows are still claimed and unchanged.

        Give up if they are not, or if too many earlier answers have come too late.
        """
        self._confirmations += 1
        asked_at = time.monotonic()
        may_ask = self._confirmations <= _MAX_CONFIRMATIONS
        if may_ask and confirm(database(self.records[0]._database), self.records):
            self.confirmed_at = asked_at
        else:
            self._is_given_up = True

    # The function

    def _call_in_thread(self) -> object:
        self.started_at = time.monotonic()
        if self.host:
            self.host.send_starts(self)
        try:
            self.is_in_function = True
            is_async = self.channel.is_async
            answer = self.run_coroutine(self._call_function) if is_async else self._call_function()
        finally:
            self.is_in_function = False
        refuse_uncommitted_writes()
        return answer

    async def _await_in_time(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Await the project's coroutine, which a time-out or an interrupt cancels."""
        self._task, remaining = asyncio.current_task(), self.deadline - time.monotonic()
        limit = asyncio.timeout(None if remaining == math.inf else remaining)
        with recording_thread_calls() as thread_calls:
            try:
                if self.is_interrupted:
                    raise asyncio.CancelledError
                async with limit:
                    return await function()
            except TimeoutError as error:
                if limit.expired():
                    raise TimeLimitExceeded(self.options.timeout_error) from error
                raise
            finally:
                self._task = None
                if self.should_end:
                    # The send has not ended while another thread still runs its code.
                    calls = map(asyncio.wrap_future, thread_calls.copy())
                    await asyncio.gather(*calls, return_exceptions=True)

    def _call_function(self) -> Any:
        channel, first = self.channel, self.decoded[0]
        running.current_send.set(self)
        if first.digest_id and channel.send_digest:
            return channel.send_digest(Digest(first.digest_id, first.recipient, (*self.decoded,)))
        return channel.send(first)

    # After the function

    def _set_verdict(self, returned: object) -> None:
        """Take what the function returned as the verdict, or else as the result of a `Success`.

        A result is encoded here, and not in the ack, which all channels share. That runs the
        project's serializers, which may be slow or raise.
        """
        if returned is None:
            self.verdict = _SUCCESS
            return
        verdict = returned if isinstance(returned, Verdict) else Success(returned)
        is_encoded = isinstance(verdict, EncodedSuccess)
        if isinstance(verdict, Success) and verdict.result is not None and not is_encoded:
            try:
                verdict = EncodedSuccess.of(verdict.result, self.channel.conversion)
            except Exception as error:
                # The send has done its work, and a retry would repeat that.
                self.error = redaction.current().masked_error(error)
                verdict = Dead(self.error)
        self.verdict = verdict

    def verdict_on(self, error: BaseException) -> Verdict:
        """Return the verdict on a send that has raised this exception."""
        if isinstance(error, NonRetryableError):
            return Dead(error)
        if self.host and not self.is_overdue:
            if self.host.signalled_at >= self.started_at and is_about_to_stop(self.host):
                return HitByStopSignal(0)
            if failed_to_connect(error, self.records[0]._database):
                return Snooze(growing_wait(self.records[0]))
        return Retry(error)

    def under_own_options(self, retry: Retry) -> Retry | Dead:
        """Apply a task's own `max_attempts` and `backoff`. The ack knows only its channel's."""
        if self.options is self.channel or isinstance(retry, AllowedRetry):
            return retry
        attempts = self.records[0].attempts + 1
        if attempts >= self.options.max_attempts:
            return Dead(retry.error)
        if retry.after is not None:
            return AllowedRetry(retry.error, retry.after)
        wait = self.options.wait_before_retry(attempts, self.channel.name)
        return AllowedRetry(retry.error, wait)

    @contextmanager
    def _recording_attempt(self) -> Iterator[None]:
        """Trace the block, turn its exception into a verdict, mask secrets, and log a failure."""
        first = self.records[0]
        traces = [record.trace for record in self.records]
        # A span has only one parent, so a digest's span links to each delivery's trace instead.
        parent, links = (None, traces) if len(traces) > 1 else (first.trace, [])
        work, id_ = (self.channel.name,), first.digest_id or first.delivery_id
        with telemetry().processing(work, id_, first.attempts + 1, parent, links) as mark_failed:
            secrets = redaction.OpenedSecrets()
            running.register(self)
            try:
                with secrets:
                    yield
            except BaseException as error:
                # Under `drain`, Ctrl-C ends the test. Elsewhere the function itself has raised it.
                in_main_thread = threading.current_thread() is threading.main_thread()
                if isinstance(error, KeyboardInterrupt) and in_main_thread and not self.host:
                    raise
                self.verdict = self.verdict_on(error)
                self.error = secrets.masked_error(error)
                if isinstance(self.verdict, Retry | Dead):
                    self.verdict = replace(self.verdict, error=self.error)
            else:
                self.verdict = outcomes.mask_secrets(self.verdict, secrets)
            finally:
                running.unregister(self)
            if isinstance(self.verdict, Success):
                return
            if isinstance(self.verdict, Retry):
                self.verdict = self.under_own_options(self.verdict)
            if isinstance(verdict := self.verdict, Retry | Dead):
                cause = verdict.error if isinstance(verdict.error, BaseException) else verdict
                mark_failed(type(cause).__qualname__)
                context = self._context or ExecutionContext.current()
                context.run(outcomes.log_failure, first, verdict.error, self.error)
            elif self.error and not isinstance(verdict, Unsent):
                text = "%s failed through no fault of its own, and spends no attempt."
                logger.warning(text, outcomes.name_of(first), exc_info=self.error)
