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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from django_actors.carried import Values, common_values, restoring
from django_actors.codec import dumps, redaction
from django_actors.conf import settings
from django_actors.db import database
from django_actors.db.execution_context import ExecutionContext
from django_actors.deliveries import outcomes
from django_actors.deliveries.ack import Unsent, confirm
from django_actors.deliveries.store.transitions import Records
from django_actors.exceptions import (
    InvalidPayload,
    NonRetryableError,
    PayloadTooLarge,
    SecretUnavailable,
)
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery, Dead, Digest, Retry, Success, Verdict
from django_actors.registry.channels import Channel, conversion_of
from django_actors.routing import Route, current_route, routed_to
from django_actors.telemetry import telemetry

#: Seconds within which a send may start, counted from when its worker asked for the rows' locks.
START_WITHIN = 1.0
#: A confirmation that takes too long is already out of date, and is repeated. After this many, the
#: send is given up as `Unsent`.
_MAX_CONFIRMATIONS = 3
#: Seconds for which a delivery is put off if this process lacks the key to decrypt its secrets.
#: The wait is short, since another process may have the key.
_MISSING_KEY_WAIT = 1


def group_by_send(claimed: Records) -> list[list[ClaimedDelivery]]:
    """Split a claim's records into sends: one for each single delivery, and one for each digest."""
    groups = groupby(claimed, lambda record: record.digest_id or record.id)
    return [list(records) for _, records in groups]


def decode_payloads(records: Records, decode: Callable[[Any, Any], Any]) -> Records | Unsent:
    """Return one send's records with their payloads in the channel's type.

    If this process lacks an encryption key that the payloads or the result need, return the verdict
    that leaves the whole send for later.
    """
    first = records[0]
    try:
        conversion_of(first.channel).require_key_for_result()
        return [replace(r, payload=decode(r.payload, r._fields_set)) for r in records]
    except SecretUnavailable as error:
        logger.warning(
            "Delivery %s on channel %s waits. %s", first.delivery_id, first.channel, error
        )
        return Unsent(_MISSING_KEY_WAIT)


@dataclass(eq=False, slots=True)
class Send:
    """One call of a channel's function, for a single delivery or for a whole digest."""

    channel: Channel
    records: Records
    #: The `time.monotonic()` after which a worker gives the claim back instead of starting.
    start_by: float = math.inf
    #: The `time.monotonic()` just before the claim, or the latest confirmation, locked the rows.
    confirmed_at: float = math.inf
    #: Set by `run` or `arun`.
    verdict: Verdict = field(init=False)
    #: The exception that the send raised, if any, with secrets masked.
    error: BaseException | None = None
    #: The context with the carried values restored, in which a failure is logged.
    _context: ExecutionContext | None = None
    #: The task that awaits an async channel's function, while that function runs.
    _task: asyncio.Task[Any] | None = None
    _confirmations: int = 0
    #: True once the claim could not be confirmed in time, so that the send must not start.
    _is_given_up: bool = False

    def run(self) -> None:
        """Send in this thread, and set `verdict`. It inherits none of the caller's context."""
        ExecutionContext.empty().run(self._run)

    def _run(self) -> None:
        # The library's calls inside the function go to the database that holds the delivery.
        current_route.set(Route(self.records[0]._database))
        with self._recording_attempt(), restoring(self._carried_values()):
            self._context = ExecutionContext.current()
            if records := self._decoded_records():
                call = async_to_sync(self._call_async) if self.channel.is_async else self._call_sync
                self._set_verdict(call(records))

    async def arun(self) -> None:
        """Send on an async channel, and set `verdict`. It must have an asyncio task to itself."""
        alias = self.records[0]._database
        with routed_to(alias), self._recording_attempt(), restoring(self._carried_values()):
            self._context = ExecutionContext.current()
            if records := self._decoded_records():
                self._set_verdict(await self._call_async(records))

    def cancel(self) -> None:
        """Cancel a running async send, from any thread. A sync send cannot be cancelled."""
        if task := self._task:
            # The task's event loop may have been closed meanwhile.
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def acks(self) -> list[tuple[ClaimedDelivery, Verdict]]:
        """Return each record with the send's verdict, as `ack_many` takes them."""
        return [(record, self.verdict) for record in self.records]

    def _carried_values(self) -> Values:
        """Return what the delivery carries, or what all the deliveries of a digest agree on."""
        first, *others = self.records
        return (
            common_values([record.carried for record in self.records]) if others else first.carried
        )

    def _decoded_records(self) -> Records | None:
        """Return the records for the function. If they must wait, set `verdict` and return None."""
        conversion, records = self.channel.conversion, self.records
        # A channel has codecs only if its payload or result is typed.
        codecs = conversion.codecs
        decoded = decode_payloads(records, conversion.decode_payload) if codecs else records
        if isinstance(decoded, Unsent):
            self.verdict = decoded
            return None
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
        return decoded

    def _call_sync(self, records: Records) -> object:
        while self._needs_confirmation():
            self._confirm()
        return Unsent(0) if self._is_given_up else self._call_function(records)

    async def _call_async(self, records: Records) -> object:
        while self._needs_confirmation():
            await sync_to_async(self._confirm)()
        if self._is_given_up:
            return Unsent(0)
        self._task = asyncio.current_task()
        try:
            async with asyncio.timeout(self.channel.timeout) as limit:
                return await self._call_function(records)
        except TimeoutError as error:
            if limit.expired():
                raise TimeoutError(self.channel.timeout_error) from error
            raise
        finally:
            self._task = None

    def _needs_confirmation(self) -> bool:
        """Return True if `_confirm` must run next, or False if the send may start or is given up.

        A confirmation can itself be slow, so the caller asks again after each one.
        """
        # Once the claim has expired or the send has timed out, the row may no longer be in flight,
        # and an erasure would not wait for it.
        allowed = min(START_WITHIN, settings.CLAIM_TTL, self.channel.timeout)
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

    def _call_function(self, records: Records) -> Any:
        channel, first = self.channel, records[0]
        if first.digest_id and channel.send_digest:
            return channel.send_digest(Digest(first.digest_id, first.recipient, tuple(records)))
        return channel.send(first)

    def _set_verdict(self, returned: object) -> None:
        """Take what the function returned as the verdict, or else as the result of a `Success`."""
        verdict = returned if isinstance(returned, Verdict) else Success(returned)
        if isinstance(verdict, Success) and verdict.result is not None and redaction.current():
            # This send has decrypted secrets. The ack also refuses a result that cannot be stored,
            # but could not mask those secrets in its error, so the result is checked here first.
            try:
                self.channel.conversion.encode_result(verdict.result)
            except (InvalidPayload, PayloadTooLarge) as error:
                verdict = Dead(error)
        self.verdict = verdict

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
            try:
                with secrets:
                    yield
            except BaseException as error:
                # Ctrl-C reaches only the main thread. Elsewhere the function itself has raised it.
                in_main_thread = threading.current_thread() is threading.main_thread()
                if isinstance(error, KeyboardInterrupt) and in_main_thread:
                    raise
                self.error = masked = secrets.masked_error(error)
                is_final = isinstance(error, NonRetryableError)
                self.verdict = Dead(masked) if is_final else Retry(masked)
            else:
                self.verdict = outcomes.mask_secrets(self.verdict, secrets)
            if isinstance(verdict := self.verdict, Retry | Dead):
                cause = verdict.error if isinstance(verdict.error, BaseException) else verdict
                mark_failed(type(cause).__qualname__)
                context = self._context or ExecutionContext.current()
                context.run(outcomes.log_failure, first, verdict.error, self.error)
