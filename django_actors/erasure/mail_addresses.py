import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast, Lower

from django_actors.codec import dumps
from django_actors.db import Retrier
from django_actors.db.sweeps import lock_all
from django_actors.deliveries.mail_addresses import ADDRESS_KEYS
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.erasure.reports import reports_on
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Delivery, Message
from django_actors.models.delivery import UNINDEXED
from django_actors.records import ERASED_TEXT
from django_actors.registry import channels
from django_actors.registry.recipients import (
    addresses_in,
    is_mail_channel,
    normalised,
)


def unindexed_mail(rows: QuerySet[Delivery], address: str) -> QuerySet[Delivery]:
    """Return the `UNINDEXED` mail that may have the address. The caller must parse each row."""
    # Search for the longest run of letters and digits before the "@": "lovelace", for the address
    # "ada.lovelace@example.com". Stored text can hide that run with a backslash escape (doubled in
    # JSON) or with MIME encoding ("=?utf-8?..."), so text with either one is a candidate too.
    word = max(re.findall("[a-z0-9]*", address.rpartition("@")[0]), key=len)
    in_recipient = Q(to__contains=word) | Q(to__contains="\\") | Q(to__contains="=?")
    in_payload = Q(text__contains=word) | Q(text__contains="\\\\") | Q(text__contains="=?")
    names = ["email", *filter(is_mail_channel, channels)]
    mail = rows.filter(mail_address=UNINDEXED, channel__in=names)
    # Not `icontains`, which on MySQL follows the column's binary collation.
    lowered = mail.alias(to=Lower("recipient"), text=Lower(Cast("payload", TextField())))
    # The payload is JSON text, in which a key looks like `"cc":`.
    has_address_key = reduce(or_, (Q(text__contains=f'"{key}":') for key in ADDRESS_KEYS))
    return lowered.filter(in_recipient | (has_address_key & in_payload))


def is_copied_to(row: Delivery, address: str) -> bool:
    """Return True if the built-in mail has the normalised address in `cc`, `bcc` or `reply_to`."""
    is_built_in = row.channel in channels and channels[row.channel].sends_mail
    return is_built_in and _payload_without(row.payload, address) != row.payload


def remove_copies(retrier: Retrier, ids: Sequence[int], address: str) -> int:
    """Take the address out of locked mails and their reports. Return how many mails changed."""
    db, count = retrier.db, 0
    # One at a time, since each may hold a megabyte of attachments.
    for row in (row for id_ in ids for row in Delivery.objects.on(db).filter(pk=id_)):
        payload = _payload_without(row.payload, address)
        if payload == row.payload:
            continue
        count += 1
        outcome = _without_mentions({"result": row.result, "failures": row.failures}, address)
        columns = _as_json({"payload": payload, **outcome})
        columns["error"] = _without_mentions(row.error, address)
        DeliveryStore(db).remove_address(row.pk, columns)
        reports = reports_on(db, [row.delivery_id])
        lock_all(db.retrier(0), Message, list(reports.values_list("pk", flat=True)))
        for report in reports:
            MessageStore(db).remove_address(report.pk, _report_without(report, address))
    return count


def _report_without(report: Message, address: str) -> dict[str, str | None]:
    """Return the JSON columns of a report's message, with the address removed."""
    # The message's first argument is the `DeliveryReport`, which is changed in place.
    delivery = next(iter(report.arguments.values()))
    delivery["payload"] = _payload_without(delivery["payload"], address)
    delivery |= _without_mentions({key: delivery[key] for key in ("result", "error")}, address)
    outcome = {"result": report.result, "error": report.error, "rejection": report.rejection}
    return _as_json({"arguments": report.arguments, **_without_mentions(outcome, address)})


def _as_json(columns: Mapping[str, Any]) -> dict[str, str | None]:
    return {name: None if value is None else dumps(value) for name, value in columns.items()}


def _payload_without(payload: Any, address: str) -> Any:
    if not isinstance(payload, dict):
        return payload
    return payload | {
        key: _without(payload[key], address) for key in ADDRESS_KEYS if key in payload
    }


def _without(addresses: Any, address: str) -> Any:
    """Remove the address from a text of comma-separated addresses, or from a list of such texts."""
    if isinstance(addresses, list):
        return [left for text in addresses if (left := _without(text, address)) or not text]
    found = addresses_in(addresses) if isinstance(addresses, str) else []
    others = [str(each) for each in found if normalised(each) != address]
    return addresses if len(others) == len(found) else ", ".join(others)


def _without_mentions(value: Any, address: str) -> Any:
    """Replace the address wherever a JSON value quotes it, as a server's refusal does."""
    if isinstance(value, Mapping):
        return {
            _without_mentions(k, address): _without_mentions(v, address) for k, v in value.items()
        }
    if isinstance(value, list):
        return [_without_mentions(item, address) for item in value]
    if isinstance(value, str):
        whole = rf"(?<![\w.+-]){re.escape(address)}(?![\w-]|\.\w)"
        return re.sub(whole, ERASED_TEXT, value, flags=re.IGNORECASE)
    return value
