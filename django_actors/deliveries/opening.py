"""Typed payloads of claimed deliveries. One whose secret cannot be opened here waits."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

from django_actors.db import Database
from django_actors.deliveries.ack import Unsent, ack_many
from django_actors.deliveries.store.changes import Records
from django_actors.exceptions import SecretUnavailable
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import conversion_of

#: Short, since another process may have the key. A worker that lacks it paces itself.
WAIT = 1


def opened(records: Records, decode: Callable[[Any, Any], Any]) -> Records | Unsent:
    """Those of one send, or the verdict that leaves them all for later."""
    first = records[0]
    try:
        conversion_of(first.channel).require_key_for_result()
        return [replace(r, payload=decode(r.payload, r._fields_set)) for r in records]
    except SecretUnavailable as error:
        logger.warning(
            "Delivery %s on channel %s waits. %s", first.delivery_id, first.channel, error
        )
        return Unsent(WAIT)


def for_claimer(db: Database, claimed: Records, now: datetime | None) -> list[ClaimedDelivery]:
    """For a project that claims by hand. Those that must wait are given back, and left out."""
    given: list[ClaimedDelivery] = []
    for _, group in groupby(claimed, lambda record: record.digest_id or record.id):
        records = list(group)
        conversion = conversion_of(records[0].channel)
        typed = opened(records, conversion.readable_payload) if conversion.codecs else records
        if isinstance(typed, Unsent):
            ack_many(db, [(record, typed) for record in records], now)
        else:
            given += typed
    return given
