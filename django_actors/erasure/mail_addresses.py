"""Find an email address inside stored mail, and remove it from mail to other people.

`erasure/deliveries.py` uses this when it erases a recipient that is an email address. Most mail is
found through the indexed column `Delivery.mail_address`. That column holds `UNINDEXED` if a mail
has several addresses, if its address is too long, or if the row is older than the column. Such
mail has to be searched as text, and then parsed.

A *copy* is a mail to somebody else that has the address in `cc`, `bcc` or `reply_to`. A copy is not
deleted: it only loses the address. Every `address` parameter here is a normalised address.
"""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast, Lower

from django_actors.codec import dumps
from django_actors.db import Database
from django_actors.db.sweeps import lock_all_promptly
from django_actors.deliveries.mail_addresses import ADDRESS_KEYS
from django_actors.deliveries.store.maintenance import rewrite_delivery
from django_actors.erasure.messages import reports_on
from django_actors.mailbox.store.maintenance import rewrite_message
from django_actors.models import Delivery, Message
from django_actors.models.deliveries import UNINDEXED
from django_actors.records import ERASED_TEXT
from django_actors.registry import channels
from django_actors.registry.recipients import addresses_in, is_mail_channel, normalised


def unindexed_mail(rows: QuerySet[Delivery], address: str) -> QuerySet[Delivery]:
    """Return the `UNINDEXED` mail that may have the address. The caller must parse each row."""
    # Search for the longest run of letters and digits before the "@": "lovelace", for the address
    # "ada.lovelace@example.com". Stored text can hide that run with a backslash escape (doubled in
    # JSON) or with MIME encoding ("=?utf-8?..."), so text with either one is a candidate too.
    word = max(re.findall("[a-z0-9]*", address.rpartition("@")[0]), key=len)
    in_recipient = Q(to__contains=word) | Q(to__contains="\\") | Q(to__contains="=?")
    in_payload = Q(text__contains=word) | Q(text__contains="\\\\") | Q(text__contains="=?")
    mail_channels = ["email", *filter(is_mail_channel, channels)]
    mail = rows.filter(mail_address=UNINDEXED, channel__in=mail_channels)
    # `icontains` would not do: on MySQL it follows the column's case-sensitive collation.
    lowered = mail.alias(to=Lower("recipient"), text=Lower(Cast("payload", TextField())))
    # The payload is JSON text, in which a key looks like `"cc":`.
    has_address_key = reduce(or_, (Q(text__contains=f'"{key}":') for key in ADDRESS_KEYS))
    return lowered.filter(in_recipient | (has_address_key & in_payload))


def is_copied_to(row: Delivery, address: str) -> bool:
    """Return True if the mail has the address in `cc`, `bcc` or `reply_to`.

    Only the library's own email channel is known to keep addresses under those payload keys.
    """
    is_built_in = row.channel in channels and channels[row.channel].sends_mail
    return is_built_in and _payload_without(row.payload, address) != row.payload


def remove_copies(db: Database, ids: Sequence[int], address: str) -> int:
    """Remove the address from locked mails and from the reports on them.

    Return how many mails changed.
    """
    count = 0
    # The mails are read one at a time, because each may hold a megabyte of attachments.
    mails = (row for id_ in ids for row in Delivery.objects.on(db).filter(pk=id_))
    for row in mails:
        payload = _payload_without(row.payload, address)
        if payload == row.payload:
            continue
        count += 1
        outcome = {
            name: _without_mentions(getattr(row, name), address)
            for name in ("progress", "result", "failures")
        }
        columns = _as_json({"payload": payload, **outcome})
        columns["error"] = _without_mentions(row.error, address)
        rewrite_delivery(db, row.pk, columns)
        reports = reports_on(db, [row.delivery_id])
        lock_all_promptly(db, Message, list(reports.values_list("pk", flat=True)))
        for report in reports:
            rewrite_message(db, report.pk, _report_without(report, address))
    return count


def _report_without(report: Message, address: str) -> dict[str, str | None]:
    """Return the JSON columns of a report, without the address.

    A report is the message that tells a `reply_to` operation how the mail ended.
    """
    # The message's first argument is the `DeliveryReport`, which is changed in place.
    delivery = next(iter(report.arguments.values()))
    delivery["payload"] = _payload_without(delivery["payload"], address)
    delivery |= _without_mentions({key: delivery[key] for key in ("result", "error")}, address)
    outcome = {"result": report.result, "error": report.error, "rejection": report.rejection}
    return _as_json({"arguments": report.arguments, **_without_mentions(outcome, address)})


def _as_json(columns: Mapping[str, Any]) -> dict[str, str | None]:
    return {name: None if value is None else dumps(value) for name, value in columns.items()}


def _payload_without(payload: Any, address: str) -> Any:
    """Return a mail's payload without the address in `cc`, `bcc` and `reply_to`."""
    if not isinstance(payload, dict):
        return payload
    return payload | {
        key: _addresses_without(payload[key], address) for key in ADDRESS_KEYS if key in payload
    }


def _addresses_without(addresses: Any, address: str) -> Any:
    """Remove the address from a text of comma-separated addresses, or from a list of such texts."""
    if isinstance(addresses, list):
        # An item is dropped if the removal leaves it empty. An item that was empty before stays.
        changed = ((text, _addresses_without(text, address)) for text in addresses)
        return [after for before, after in changed if after or not before]
    found = addresses_in(addresses) if isinstance(addresses, str) else []
    others = [str(each) for each in found if normalised(each) != address]
    return addresses if len(others) == len(found) else ", ".join(others)


def _without_mentions(value: Any, address: str) -> Any:
    """Replace the address wherever a JSON value quotes it, as a mail server's error may."""
    if isinstance(value, Mapping):
        return {
            _without_mentions(k, address): _without_mentions(v, address) for k, v in value.items()
        }
    if isinstance(value, list):
        return [_without_mentions(item, address) for item in value]
    if isinstance(value, str):
        # The lookarounds keep the pattern from matching a part of a longer address.
        whole_address = rf"(?<![\w.+-]){re.escape(address)}(?![\w-]|\.\w)"
        return re.sub(whole_address, ERASED_TEXT, value, flags=re.IGNORECASE)
    return value
