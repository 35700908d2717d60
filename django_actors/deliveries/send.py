"""Hand claimed deliveries to their channel, and take its verdict. `ack` goes on from here."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from django_actors.carried import Values, restoring, shared
from django_actors.codec import dumps, redaction
from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.db.execution_context import ExecutionContext
from django_actors.deliveries import failures, outcomes
from django_actors.deliveries.ack import Unsent, confirm
from django_actors.deliveries.claim import Claim, Claimer
from django_actors.deliveries.digests import DigestClaim, DigestExpiry
from django_actors.deliveries.opening import opened
from django_actors.deliveries.store.changes import Records
from django_actors.deliveries.store.queues import DeliveryQueue
from django_actors.exceptions import InvalidPayload, NonRetryableError, PayloadTooLarge
from django_actors.records import ClaimedDelivery, Dead, Digest, Retry, Success, Verdict
from django_actors.registry.channels import Channel
from django_actors.routing import Route, current_route, routed_to
from django_actors.telemetry import telemetry

#: A send may start this long after its worker asked for the rows' locks, in a claim or to confirm
#: one. `erase` holds those locks for as long, so no delay lets a send start after `erase` returns.
START_WITHIN = 1.0
#: How often a send confirms its claim, if each answer comes too late, before it is given back.
_CONFIRMATIONS = 3


def lanes_of(channels: Collection[Channel]) -> list[DeliveryQueue]:
    """A process that lacks a channel's digest function leaves its digests for one that has it."""
    singles = [DeliveryQueue(channel.name, False) for channel in channels]
    return singles + [
        DeliveryQueue(channel.name, True) for channel in channels if channel.send_digest
    ]


def expiring_lanes_of(channels: Collection[Channel]) -> list[DeliveryQueue]:
    """Such digests still expire."""
    lacking = [c for c in channels if not (c.send_digest or c.refuses_digests)]
    return [DeliveryQueue(channel.name, True, only_expired=True) for channel in lacking]


def claim_on(
    db: Database, lane: DeliveryQueue, node_id: str, limit: int, ttl: float, claimer: Claimer
) -> Claim:
    kind = DigestExpiry if lane.only_expired else DigestClaim if lane.digested else Claim
    return kind(db, node_id, limit, ttl, [lane.channel], claimer=claimer)


@dataclass(eq=False, slots=True)
class Send:
    """One call of a channel's function: a single delivery, or a whole digest."""

    channel: Channel
    records: Records
    #: On the monotonic clock. If it began later, it could break its channel's rate.
    start_by: float = math.inf
    #: On the monotonic clock: when the locks were last asked for, and the rows found unerased.
    confirmed_at: float = math.inf
    verdict: Verdict = field(init=False)
    error: BaseException | None = None
    #: With what the deliveries carry, for the log of a failure.
    _around: ExecutionContext | None = None
    _task: asyncio.Task[Any] | None = None

    @classmethod
    def for_each(
        cls, channel: Channel, claimed: Records, start_by: float, asked_at: float
    ) -> list[Send]:
        groups = groupby(claimed, lambda record: record.digest_id or record.id)
        return [cls(channel, list(records), start_by, asked_at) for _, records in groups]

    def run(self) -> None:
        ExecutionContext.clean().run(self._attempt)

    def _attempt(self) -> None:
        current_route.set(Route(self.records[0]._database))
        with self._judging(), restoring(self._carried()):
            self._around = ExecutionContext.present()
            if records := self._typed():
                send = async_to_sync(self._awaited) if self.channel.is_async else self._called
                self._answer(send(records))

    async def arun(self) -> None:
        """For an async channel, in a task of its own."""
        with routed_to(self.records[0]._database), self._judging(), restoring(self._carried()):
            self._around = ExecutionContext.present()
            if records := self._typed():
                self._answer(await self._awaited(records))

    def cancel(self) -> None:
        """From any thread. Only an async send can be cancelled."""
        if task := self._task:
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _called(self, records: Records) -> object:
        confirmations = 0
        while not self._is_confirmed():
            confirmations += 1
            if confirmations > _CONFIRMATIONS or not self._confirm():
                return Unsent(0)
        return self._hand_over(records)

    def _is_confirmed(self) -> bool:
        # After its claim's expiry or its time-out, a row may no longer be in flight for `erase`.
        allowed = min(START_WITHIN, settings.CLAIM_TTL, self.channel.timeout)
        return time.monotonic() < self.confirmed_at + allowed

    def _confirm(self) -> bool:
        """Ask the database whether the rows are still claimed, and unchanged by any erasure."""
        asked_at = time.monotonic()
        if is_held := confirm(database(self.records[0]._database), self.records):
            self.confirmed_at = asked_at
        return is_held

    async def _awaited(self, records: Records) -> object:
        confirmations = 0
        while not self._is_confirmed():
            confirmations += 1
            if confirmations > _CONFIRMATIONS or not await sync_to_async(self._confirm)():
                return Unsent(0)
        self._task = asyncio.current_task()
        try:
            async with asyncio.timeout(self.channel.timeout) as limit:
                return await self._hand_over(records)
        except TimeoutError as error:
            if limit.expired():
                raise TimeoutError(self.channel.too_late) from error
            raise
        finally:
            self._task = None

    def _typed(self) -> Records | None:
        """None if they must wait, which is then the verdict."""
        conversion, records = self.channel.conversion, self.records
        typed = opened(records, conversion.decode_payload) if conversion.codecs else records
        if isinstance(typed, Unsent):
            self.verdict = typed
            return None
        self._note_input(typed)
        return typed

    def _note_input(self, typed: Records) -> None:
        """Note the text that whoever enqueued the deliveries may have chosen."""
        secrets, codecs = redaction.current(), self.channel.conversion.codecs
        for stored, record in zip(self.records, typed, strict=True):
            if codecs and codecs.payload.has_secrets:
                secrets.add([record.recipient, record.payload])
            else:
                secrets.add_json(dumps([stored.recipient, stored.payload]))

    def _hand_over(self, records: Records) -> Any:
        channel, first = self.channel, records[0]
        if first.digest_id and channel.send_digest:
            return channel.send_digest(Digest(first.digest_id, first.recipient, tuple(records)))
        return channel.send(first)

    def _carried(self) -> Values:
        first, *others = self.records
        return shared([record.carried for record in self.records]) if others else first.carried

    def _answer(self, result: object) -> None:
        verdict = result if isinstance(result, Verdict) else Success(result)
        if isinstance(verdict, Success) and verdict.result is not None and redaction.current():
            # The ack would refuse the result too, but does not know which secrets to mask.
            try:
                self.channel.conversion.encode_result(verdict.result)
            except (InvalidPayload, PayloadTooLarge) as error:
                verdict = Dead(error)
        self.verdict = verdict

    @contextmanager
    def _judging(self) -> Iterator[None]:
        """Makes a verdict of the block's failure, and records the attempt."""
        first = self.records[0]
        traces = [record.trace for record in self.records]
        # A digest can go on with only one trace, so it has links to all.
        parent, links = (None, traces) if len(traces) > 1 else (first.trace, [])
        work, id_ = (self.channel.name,), first.digest_id or first.delivery_id
        with telemetry().processing(work, id_, first.attempts + 1, parent, links) as fail:
            secrets = redaction.OpenedSecrets()
            try:
                with secrets:
                    yield
            except BaseException as error:
                in_main_thread = threading.current_thread() is threading.main_thread()
                if isinstance(error, KeyboardInterrupt) and in_main_thread:
                    raise
                self.error = masked = secrets.masked_error(error)
                is_final = isinstance(error, NonRetryableError)
                self.verdict = Dead(masked) if is_final else Retry(masked)
            else:
                self.verdict = failures.masked(self.verdict, secrets)
            if isinstance(verdict := self.verdict, Retry | Dead):
                cause = verdict.error if isinstance(verdict.error, BaseException) else verdict
                fail(type(cause).__qualname__)
                around = self._around or ExecutionContext.present()
                around.run(outcomes.log_failure, first, verdict.error, self.error)

    def acks(self) -> list[tuple[ClaimedDelivery, Verdict]]:
        return [(record, self.verdict) for record in self.records]
