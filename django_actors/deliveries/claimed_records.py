"""Prepare a claim's records for sending: group them by send, and decode their payloads.

A claim reserves deliveries (rows of the outbox), and returns a `ClaimedDelivery` record for each. A
send is one call of a channel's function: for one delivery, or for a digest of several. Workers and
projects that claim by hand both use these functions.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from django_actors.deliveries.store.transitions import Records
from django_actors.deliveries.verdicts import Unsent
from django_actors.exceptions import SecretUnavailable
from django_actors.logs import logger
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import conversion_of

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
