"""The admin's list of deliveries, and the page of one delivery.

A delivery is one item in the outbox: something that a channel sends outside any transaction. The
page of a pending delivery also explains why the delivery has not been sent.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import actions, advice, display, history, related
from django_actors.admin.access import Access
from django_actors.admin.actions import ERASE_DELIVERY
from django_actors.admin.changelist import (
    ChannelFilter,
    DeliveryStatusFilter,
    FinishedFilter,
    column_filter,
)
from django_actors.admin.work import WorkAdmin
from django_actors.db import database
from django_actors.deliveries.store import order_groups
from django_actors.models import Delivery, PausedChannel
from django_actors.operating import search, status
from django_actors.operating.criteria import Criteria
from django_actors.records import DeliveryStatus
from django_actors.registry import channels
from django_actors.timing import clock

_SUMMARIES = {
    DeliveryStatus.PENDING.value: _("It is waiting for its next attempt."),
    DeliveryStatus.IN_FLIGHT.value: _("It has been claimed, and is being sent."),
    DeliveryStatus.SUCCESS.value: _("The receiver has it."),
    DeliveryStatus.DEAD.value: _("It was given up. The receiver may or may not have acted on it."),
    DeliveryStatus.SUPPRESSED.value: _("It was not sent, on purpose."),
}


class DeliveryAdmin(WorkAdmin):
    retry_action = actions.RETRY_DELIVERY
    cancel_action = actions.CANCEL_DELIVERY
    row_actions = (retry_action, cancel_action, actions.INTERRUPT_DELIVERY, ERASE_DELIVERY)
    actions = (*WorkAdmin.actions, "erase")
    public_id = "delivery_id"
    large_columns = ("payload", "progress", "result", "error", "failures")
    list_columns = (*related.DELIVERY_COLUMNS, "claimed_at", "claim_expires_at", "timed_out_at")
    list_display = ("delivery", "state", "attempts", "created", "finished")
    list_filter = (
        DeliveryStatusFilter,
        column_filter("recipient", _("recipient")),
        column_filter("order_key", _("order key")),
        FinishedFilter,
        ChannelFilter,
    )
    search_fields = ("delivery_id", "sent_by", "recipient", "idempotency_key", "digest_key")
    search_help_text = _(
        "A whole delivery id, recipient, idempotency key, order key, digest key or digest id, "
        "or the request id that sent it."
    )

    def find(self, criteria: Criteria, all_names: Sequence[str]) -> search.Found:
        return search.find_deliveries(database(), criteria, all_names)

    def advice(self, access: Access, results: advice.SearchResults) -> Iterable[object]:
        return advice.on_deliveries(access, results)

    def has_erase_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(ERASE_DELIVERY.name)

    @admin.action(
        description=_("Erase the recipients of selected deliveries"), permissions=["erase"]
    )
    def erase(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self.act_on_selected(request, ERASE_DELIVERY)

    @admin.display(description=_("delivery"))
    def delivery(self, row: Delivery) -> object:
        return related.name_above_id(_destination(row), row.delivery_id)

    @admin.display(description=_("status"))
    def state(self, row: Delivery) -> object:
        if _is_overrunning(row):
            return display.badge("overrunning", gettext("Overrunning"))
        return related.status(row)

    def describe(self, access: Access, row: Delivery) -> object:
        link = access.link(row, related.uuid(row.delivery_id))
        return format_html("{} {} {}", related.status(row), link, _destination(row))

    def detail(self, access: Access, row: Delivery) -> dict[str, Any]:
        is_pending = row.status == DeliveryStatus.PENDING
        is_suppressed = row.status == DeliveryStatus.SUPPRESSED
        is_overrunning = _is_overrunning(row)
        # Why no worker could run the delivery is a reason for waiting, and not a failure.
        error = row.error if status.cannot_run_cause(row) is None else None
        function = status.task_function(row.channel, row.recipient)
        tables = [related.messages_sent_by(access, gettext("Reports"), row.delivery_id)]
        if row.digest_id:
            digest = Delivery.objects.filter(digest_id=row.digest_id)
            tables.append(related.delivery_table(access, gettext("Its digest"), digest))
        return {
            **self.header(access, row),
            "status": self.state(row),
            "summary": _summary(row),
            "advice": _advice_on_overrunning(row) if is_overrunning else None,
            "reasons": list(_waiting_reasons(access, row)) if is_pending else [],
            "has_no_code": row.channel not in channels,
            "outcome": display.facts(
                (_("Reason") if is_suppressed else _("Last error"), display.text_block(error)),
                (_("Result"), None if row.result is None else display.json_block(row.result)),
            ),
            "timings": display.facts(
                (_("Attempts"), row.attempts),
                (_("Claims"), row.claim_count),
                (_("Claims lost in a row"), row.lost_claims or None),
                (_("Claimed by"), display.exact(row.claimed_by)),
                (_("Claimed"), display.moment_and_age(row.claimed_at)),
                (_("Claim expires"), display.moment_and_age(row.claim_expires_at)),
                (
                    _("Timed out"),
                    display.moment_and_age(row.timed_out_at) if is_overrunning else None,
                ),
                (_("Interrupted"), display.moment_and_age(row.interrupted_at)),
                (_("Last attempted by"), display.exact(row.attempted_by)),
                (_("Last attempted"), display.moment_and_age(row.attempted_at)),
                (_("Created"), display.moment_and_age(row.created_at)),
                (
                    _("Next attempt"),
                    display.moment_and_age(row.next_attempt_at) if is_pending else None,
                ),
                (_("Expires"), display.moment_and_age(row.expires_at)),
                (_("Finished"), display.moment_and_age(row.finished_at)),
            ),
            "payload": display.json_block(row.payload),
            "progress": None if row.progress is None else display.json_block(row.progress),
            "facts": display.facts(
                (_("Delivery id"), related.uuid(row.delivery_id)),
                (_("Channel"), row.channel),
                (_("Function") if function else _("Recipient"), display.exact(row.recipient)),
                (_("Idempotency key"), display.exact(row.idempotency_key)),
                (_("Priority"), row.priority),
                (_("Order key"), display.exact(row.order_key)),
                (_("Fairness key"), display.exact(row.fairness_key)),
                (_("Digest key"), display.exact(row.digest_key)),
                (_("Digest id"), related.uuid(row.digest_id)),
                (_("Sent by"), related.sender(access, row.sent_by)),
                *related.carried(row),
                *related.reply_to(access, row),
            ),
            "failures": [_failure(stored) for stored in reversed(row.failures or [])],
            "tables": tables,
        }


def _destination(row: Delivery) -> object:
    return format_html("{} {}", row.channel, related.recipient(row) or "")


def _is_overrunning(row: Delivery) -> bool:
    """Return whether a send's code still runs after its time-out, under a claim that is live."""
    return bool(
        row.status == DeliveryStatus.IN_FLIGHT
        and row.timed_out_at
        and clock.utc(row.timed_out_at) >= clock.utc(row.claimed_at)
        and clock.utc(row.claim_expires_at) > clock.now()
    )


def _advice_on_overrunning(row: Delivery) -> str:
    """Return what will end an overrunning send, and what an operator can do about a repeat."""
    channel = channels.get(row.channel)
    if channel and channel.executor == "process":
        return gettext(
            "Its child process is killed 5 seconds after the time-out. If that does not happen, "
            "look at the worker's host. If the work needs more time, raise its timeout."
        )
    if channel and channel.is_async:
        return gettext(
            "It was cancelled, and has not stopped. Look for a blocking call, or for code that "
            "suppresses CancelledError. If it needs more time, raise its timeout."
        )
    return gettext(
        "A thread cannot be stopped, so if it goes on, its worker process is replaced. Give the "
        "calls that it makes a time-out, or give its channel executor='process'. If it needs more "
        "time, raise its timeout."
    )


def _summary(row: Delivery) -> object:
    if row.status == DeliveryStatus.IN_FLIGHT and row.interrupted_at:
        return _("Its send has been asked to stop, and will not be tried again.")
    if _is_overrunning(row):
        return _(
            "It has passed its time-out, and is still running. Until it stops, it keeps its claim, "
            "its order key and its slot."
        )
    return _SUMMARIES.get(row.status)


def _failure(stored: dict[str, Any]) -> dict[str, object]:
    """Return the template's context for one entry of `Delivery.failures`."""
    error, traceback = display.shortened(stored["error"], 1_000), stored["traceback"] or ""
    # An exception that was never raised, such as `ProcessDied`, has no frames to show.
    only_repeats_error = traceback.count("\n") == 1 and traceback.endswith(f"{error}\n")
    return {
        "at": display.moment_and_age(datetime.fromisoformat(stored["at"])),
        "by": display.exact(stored["by"]),
        "error": error,
        "traceback": None if only_repeats_error else display.text_block(traceback),
    }


def _waiting_reasons(access: Access, row: Delivery) -> Iterator[object]:
    """Yield a sentence, as HTML, for each reason why a pending delivery has not been sent."""
    if pause := PausedChannel.objects.filter(channel=row.channel).first():
        yield format_html("{} {}", gettext("Its channel is paused."), history.who_paused(pause))
    if (cause := status.cannot_run_cause(row)) is not None:
        words = gettext("It waits for a worker that can run it, and spends no attempt meanwhile:")
        yield format_html("{} {}", words, display.shortened(cause, display.MAX_PRINTED))
    if row.digested and row.channel in channels and not channels[row.channel].send_digest:
        yield gettext(
            "It is part of a digest, and this process has no digest function for its channel. "
            "Only a worker that has one can send it."
        )
    if head := _blocking_head(row):
        link = access.link(head, related.uuid(head.delivery_id))
        words = gettext("It waits for the first delivery with its order key:")
        function = status.task_function(head.channel, head.recipient) or ""
        yield format_html("{} {} {} {}", words, link, related.status(head), function)
    if clock.utc(row.next_attempt_at) > clock.now():
        yield format_html("{} {}", _why_not_due(row), display.moment_and_age(row.next_attempt_at))
    elif not head:
        yield from status.limits_reached(database(), row.channel, Counter([row.fairness_key]))


def _blocking_head(row: Delivery) -> Delivery | None:
    """Return the delivery with the same order key that must finish before this one, if any.

    The unfinished deliveries of one channel and order key are an order group. Only its head, the
    first delivery, may be sent.
    """
    if row.convoy is None:
        return None
    # The column `convoy` identifies an unfinished delivery's order group.
    group = order_groups.number_in(row.convoy)
    head = status.order_group_heads(database(), [group]).get(group)
    return None if head == row else head


def _why_not_due(row: Delivery) -> str:
    """Return the start of a sentence that ends with the time of the delivery's next attempt."""
    if row.next_attempt_at == row.expires_at:
        return gettext("It is not due before it expires, at")
    if status.cannot_run_cause(row) is not None:
        return gettext("A worker will try again at")
    # A snooze is not recorded as such. It shows as a last attempt for which no failure is stored.
    failed = {datetime.fromisoformat(failure["started_at"]) for failure in row.failures or ()}
    if row.attempted_at and clock.utc(row.attempted_at) not in failed:
        return gettext("Its channel snoozed it until")
    return (
        gettext("Its last attempt failed. The next is due at")
        if row.attempts
        else gettext("It is due at")
    )
