"""The admin's list of messages, and the page that shows what happened to one message.

A message is one request to an actor. Its row also stores the outcome: a result, a rejection or an
error.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from django.contrib import admin
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import actions, advice, display, related
from django_actors.admin.access import Access
from django_actors.admin.changelist import (
    ActorTypeFilter,
    FinishedFilter,
    StatusFilter,
    column_filter,
)
from django_actors.admin.work import WorkAdmin
from django_actors.db import database
from django_actors.models import Delivery, Message
from django_actors.operating import search
from django_actors.operating.criteria import Criteria
from django_actors.records import MAX_ERROR_LENGTH, MessageStatus, Origin
from django_actors.registry import find_operation


class MessageAdmin(WorkAdmin):
    retry_action = actions.RETRY_MESSAGE
    cancel_action = actions.CANCEL_MESSAGE
    row_actions = (retry_action, cancel_action)
    public_id = "request_id"
    large_columns = ("arguments", "result", "error", "rejection")
    list_columns = related.MESSAGE_COLUMNS
    list_display = ("message", "state", "attempts", "created", "finished")
    list_filter = (
        StatusFilter,
        column_filter("actor_id", _("actor id")),
        column_filter("operation", _("operation")),
        FinishedFilter,
        ActorTypeFilter,
    )
    search_fields = ("request_id", "idempotency_key", "actor_id")
    search_help_text = _("A whole request id, idempotency key or actor id.")

    def find(self, criteria: Criteria, all_names: Sequence[str]) -> search.Found:
        return search.find_messages(database(), criteria, all_names)

    def advice(self, access: Access, results: advice.SearchResults) -> Iterable[object]:
        return advice.on_messages(access, results)

    @admin.display(description=_("message"))
    def message(self, row: Message) -> object:
        actor_id = display.exact(row.actor_id, display.MAX_IN_TABLE)
        name = format_html("{} {} · {}", row.actor_type, actor_id, row.operation)
        return related.name_above_id(name, row.request_id)

    def describe(self, access: Access, row: Message) -> object:
        link = access.link(row, related.uuid(row.request_id))
        return format_html("{} {} {}", related.status(row), link, row)

    def detail(self, access: Access, row: Message) -> dict[str, Any]:
        error, rejection = row.error or {}, row.rejection or {}
        is_completed = row.status == MessageStatus.COMPLETED
        is_report = row.origin == Origin.REPORT
        deliveries = Delivery.objects.filter(sent_by=row.request_id)
        return {
            **self.header(access, row),
            "summary": _summary(row),
            "has_no_code": find_operation(row.actor_type, row.operation) is None,
            "headline": _headline(row),
            "outcome": display.facts(
                (_("Result"), display.json_block(row.result) if is_completed else None),
                (_("Details"), _optional_json(rejection.get("details"))),
                (_("Traceback"), display.text_block(error.get("traceback"))),
            ),
            "timings": display.facts(
                (_("Attempts"), row.attempts),
                (_("Lock conflicts"), row.conflicts or None),
                (_("Worker crashes"), row.crashes or None),
                (_("Created"), display.moment_and_age(row.created_at)),
                (_("Due"), display.moment_and_age(row.due_at)),
                (_("Finished"), display.moment_and_age(row.finished_at)),
                (_("Time to finish"), display.between(row.created_at, row.finished_at)),
            ),
            "arguments": display.json_block(row.arguments),
            "facts": display.facts(
                (_("Request id"), related.uuid(row.request_id)),
                (_("Actor"), access.actor(row.address)),
                (_("Operation"), row.operation),
                (_("Idempotency key"), display.exact(row.idempotency_key)),
                (_("Kind"), _KINDS[row.is_query, row.is_call]),
                (_("Origin"), row.get_origin_display()),
                (
                    _("Reports on") if is_report else _("Sent by"),
                    related.sender(access, row.sent_by),
                ),
                (_("Reminder"), display.exact(row.reminder)),
                (_("Priority"), row.priority or None),
                (_("Maximum attempts"), row.max_attempts),
                *related.carried(row),
                *related.reply_to(access, row),
            ),
            "tables": [
                related.messages_sent_by(access, gettext("Messages it sent"), row.request_id),
                related.delivery_table(access, gettext("Deliveries it sent"), deliveries),
            ],
        }


#: By `is_query` and `is_call`.
_KINDS = {
    (False, False): _("Enqueued message"),
    (False, True): _("Called message"),
    (True, False): _("Enqueued query"),
    (True, True): _("Called query"),
}

_SUMMARIES = {
    MessageStatus.SCHEDULED.value: _("It joins its actor's mailbox when it is due."),
    MessageStatus.PENDING.value: _("It is running, or waiting in its actor's mailbox."),
    MessageStatus.COMPLETED.value: _("Its turn committed."),
    MessageStatus.REJECTED.value: _("The actor refused it, and its turn was rolled back."),
    MessageStatus.DEAD.value: _("It failed and was rolled back. It runs again only if retried."),
    MessageStatus.CANCELLED.value: _("It was cancelled, and will not run."),
}


def _summary(row: Message) -> object:
    if row.status == MessageStatus.PENDING and row.error:
        return _("Its last attempt failed. Later messages of its actor wait for the next one.")
    if row.status == MessageStatus.CANCELLED and row.error:
        return _("It was cancelled, and will not run again. This is how its last attempt failed.")
    return _SUMMARIES.get(row.status)


def _headline(row: Message) -> tuple[str, str] | None:
    """Return the name and the text of a message's rejection or error, if it has either."""
    if row.rejection:
        name, text = row.rejection["code"], row.rejection["message"]
    elif row.error:
        name, text = row.error["name"], row.error["message"]
    else:
        return None
    return display.shortened(name, 200), display.shortened(text, MAX_ERROR_LENGTH)


def _optional_json(value: Any) -> object:
    return None if value is None else display.json_block(value)
