"""Why one pending delivery has not been sent."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import display, history, related
from django_actors.admin.access import Access
from django_actors.db import database
from django_actors.models import Delivery, PausedChannel
from django_actors.operating import status
from django_actors.registry import channels
from django_actors.timing import clock


def reasons(access: Access, row: Delivery) -> Iterator[object]:
    if pause := PausedChannel.objects.filter(channel=row.channel).first():
        yield format_html("{} {}", _("Its channel is paused."), history.who_paused(pause))
    if row.digested and row.channel in channels and not channels[row.channel].send_digest:
        yield _(
            "It is part of a digest, and this process has no digest function for its channel. "
            "Only a worker that has one can send it."
        )
    if head := _ahead_of(row):
        link = access.link(head, related.uuid(head.delivery_id))
        words = _("It waits for the first delivery with its order key:")
        yield format_html("{} {} {}", words, link, related.status(head))
    if clock.utc(row.next_attempt_at) > clock.now():
        yield format_html("{} {}", _why_not_due(row), display.moment_and_age(row.next_attempt_at))
    elif not head:
        yield from status.limits_reached(database(), row.channel, Counter([row.fairness_key or ""]))


def _ahead_of(row: Delivery) -> Delivery | None:
    if row.convoy is None:
        return None
    head = status.heads(database(), [row.convoy | 1]).get(row.convoy | 1)
    return None if head == row else head


def _why_not_due(row: Delivery) -> str:
    if row.next_attempt_at == row.expires_at:
        return _("It is not due before it expires, at")
    # A snooze leaves no trace but an attempt that has no failure.
    failed = {datetime.fromisoformat(failure["started_at"]) for failure in row.failures or ()}
    if row.attempted_at and clock.utc(row.attempted_at) not in failed:
        return _("Its channel snoozed it until")
    return _("Its last attempt failed. The next is due at") if row.attempts else _("It is due at")
