"""Hand claimed deliveries to their channel's function, and make a verdict of what it does."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from django_actors.exceptions import NonRetryableError
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, Dead, Digest, Retry, Success, Verdict
from django_actors.registry import Channel
from django_actors.services.ack import error_text

logger = logging.getLogger("django_actors")


@dataclass(eq=False, slots=True)
class Send:
    """One call of a channel's function: a single delivery, or a whole digest."""

    channel: Channel
    records: Sequence[ClaimedDelivery]
    verdict: Verdict = field(init=False)
    error: BaseException | None = None

    def run(self) -> None:
        first = self.records[0]
        try:
            if first.digest_id and self.channel.send_digest:
                digest = Digest(first.digest_id, first.recipient, tuple(self.records))
                result = self.channel.send_digest(digest)
            else:
                result = self.channel.send(first)
        except BaseException as error:
            in_main_thread = threading.current_thread() is threading.main_thread()
            if isinstance(error, KeyboardInterrupt) and in_main_thread:
                raise
            self.error = error
            result = Dead(error) if isinstance(error, NonRetryableError) else Retry(error)
        self.verdict = result if isinstance(result, Verdict) else Success(result)
        if isinstance(result, Retry | Dead):
            logger.warning(
                "Delivery %s on channel %s failed on attempt %d: %r",
                first.delivery_id,
                first.channel,
                first.attempts + 1,
                error_text(result.error),
                exc_info=self.error,
                extra={
                    "delivery_id": str(first.delivery_id),
                    "channel": first.channel,
                    "attempt": first.attempts + 1,
                },
            )

    def acks(self) -> list[tuple[ClaimedDelivery, Verdict]]:
        return [(record, self.verdict) for record in self.records]


def claim_singles(channel: Channel, node_id: str, limit: int, ttl: float) -> list[Send]:
    claimed = Delivery.objects.claim(node_id=node_id, limit=limit, ttl=ttl, channels=[channel.name])
    return [Send(channel, [record]) for record in claimed]


def claim_digests(channel: Channel, node_id: str, limit: int, ttl: float) -> list[Send]:
    """A process that lacks the channel's digest function leaves its digests for one that has it."""
    if channel.send_digest is None:
        return []
    claim = Delivery.objects.claim_digest
    claimed = claim(node_id=node_id, limit=limit, ttl=ttl, channels=[channel.name])
    return [Send(channel, list(rows)) for _, rows in groupby(claimed, attrgetter("digest_id"))]
