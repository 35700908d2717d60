"""Read the addresses of an email delivery, which is a row of the outbox that sends one mail.

`indexed_address` serves `enqueue`. `outbox.erase` removes a person's data, and must find all mail
that names an address, however the address was spelled. So the indexed column `mail_address` holds
the recipient's normalised address, if the mail has no other address to erase. The column holds the
marker `UNINDEXED` if the mail also has `cc`, `bcc` or `reply_to`, if the address is too long for
the column, or if a release before 0.3 stored the row. An erasure must search the recipient and the
payload of those rows.

`copied_to` serves `digests`, which merges several mails into one only if they have the same `cc`
and `bcc`.
"""

from typing import Any

from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.deliveries import UNINDEXED
from django_actors.registry import Channel
from django_actors.registry.recipients import (
    addresses_in,
    is_mail_channel,
    normalised_address,
)

#: The payload's keys that name more readers of the mail.
_COPIES = "cc", "bcc"
#: The payload's keys that an erased address is removed from.
ADDRESS_KEYS = *_COPIES, "reply_to"


def indexed_address(channel: Channel, recipient: str, payload: Any) -> str | None:
    """Return the `mail_address` of a new delivery, or None if it has no email address."""
    # `is_mail_channel` means that the recipient is an email address. It is true for any channel
    # named "email", even a project's own. `sends_mail` is narrower: the payload also has the form
    # of the built-in email channel's, so it is a dict that may have `ADDRESS_KEYS`.
    if not is_mail_channel(channel.name):
        return None
    if channel.sends_mail and any(payload.get(key) for key in ADDRESS_KEYS):
        return UNINDEXED
    address = normalised_address(recipient)
    return UNINDEXED if address and len(address) > MAX_ID_LENGTH else address


def copied_to(payload: Any) -> set[tuple[str, str]]:
    """Return the user name and domain of each address in the payload's `cc` and `bcc`."""
    # The row may date from when the project had a channel of its own under this name, so the
    # payload may have any form. An exception here would stop the worker from taking other rows too.
    given = [payload.get(key) for key in _COPIES] if isinstance(payload, dict) else []
    items: list[object] = []
    for copies in given:
        items += copies if isinstance(copies, list) else [copies]
    found = (each for item in items if isinstance(item, str) for each in addresses_in(item))
    return {(each.username, each.domain.lower()) for each in found}
