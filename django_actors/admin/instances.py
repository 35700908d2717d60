"""The admin's list of instances, and the page of one actor.

An instance is the row that holds an actor's state. An actor that has been sent messages but has not
run yet has no such row. So an actor's page is addressed by actor type and id, and not by primary
key.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import advice, display, history, related
from django_actors.admin.access import Access
from django_actors.admin.actions import DESTROY_INSTANCE, PURGE_INSTANCE, Action
from django_actors.admin.changelist import ActorTypeFilter
from django_actors.admin.confirmation import confirm
from django_actors.admin.display import Table
from django_actors.admin.pages import RowAdmin
from django_actors.admin.related import MAX_RELATED
from django_actors.codec import dumps
from django_actors.db import database
from django_actors.mailbox.store import monitoring, pending
from django_actors.models import Instance, Message
from django_actors.operating import search
from django_actors.operating.criteria import Criteria, is_storable
from django_actors.operating.schedules import timing_in_words
from django_actors.records import UNFINISHED, MessageStatus
from django_actors.registry import actor_types
from django_actors.timing import clock
from django_actors.timing.schedules import from_stored

#: The most remembered keys that an actor's page shows.
MAX_KEYS = 100


class InstanceAdmin(RowAdmin):
    actions = ("destroy", "purge")
    row_actions = (DESTROY_INSTANCE, PURGE_INSTANCE)
    large_columns = ("state", "remembered_keys")
    list_columns = ("actor_type", "actor_id", "state_version", "created_at", "updated_at")
    list_display = ("actor", "actor_type", "state_version", "created", "updated")
    list_filter = (ActorTypeFilter,)
    search_fields = ("actor_id",)
    search_help_text = _("A whole actor id.")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("actor/", self.actor_view, "actor"),
            *(
                self.route(f"{a.verb}/", partial(self.action_view, a), a.verb)
                for a in self.row_actions
            ),
            *super().get_urls(),
        ]

    def find(self, criteria: Criteria, all_names: Sequence[str]) -> search.Found:
        return search.find_instances(database(), criteria, all_names)

    def advice(self, access: Access, results: advice.SearchResults) -> Iterable[object]:
        return advice.on_instances(access, results)

    @admin.display(description=_("actor id"))
    def actor(self, row: Instance) -> object:
        return display.exact(row.actor_id, display.MAX_IN_TABLE)

    @admin.display(description=_("updated"))
    def updated(self, row: Instance) -> object:
        return display.moment(row.updated_at)

    def has_destroy_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(DESTROY_INSTANCE.name)

    @admin.action(
        description=_("Destroy selected %(verbose_name_plural)s"), permissions=["destroy"]
    )
    def destroy(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self.act_on_selected(request, DESTROY_INSTANCE)

    def has_purge_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(PURGE_INSTANCE.name)

    @admin.action(description=_("Purge selected %(verbose_name_plural)s"), permissions=["purge"])
    def purge(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self.act_on_selected(request, PURGE_INSTANCE)

    def actor_view(self, request: HttpRequest) -> HttpResponse:
        """Show the page of the actor that the query string names."""
        return self.show(request, self._instance_in_query(request))

    def action_view(self, action: Action, request: HttpRequest) -> HttpResponse:
        """Confirm and carry out an action on the actor that the query string names."""
        access, row = self.access(request), self._instance_in_query(request)
        if not self.has_view_permission(request, row):
            raise PermissionDenied
        if row is None:
            return self.redirect_as_missing(request)
        back, then = access.url_of(row), self.list_url(request)
        return confirm(self, access, action, [row], back=back, then=then)

    def _instance_in_query(self, request: HttpRequest) -> Instance | None:
        """Return the instance that the query string names, or None if the name is not valid.

        The instance is unsaved if the actor has no row, as when its first message is still pending.
        """
        address = {"actor_type": request.GET.get("type", ""), "actor_id": request.GET.get("id", "")}
        if not all(map(is_storable, address.values())):
            return None
        return self.get_queryset(request).filter(**address).first() or Instance(**address)

    def describe(self, access: Access, row: Instance) -> object:
        return access.actor(row.address)

    def detail(self, access: Access, row: Instance) -> dict[str, Any]:
        code = actor_types.get(row.actor_type)
        has_state = row.state is not None
        is_other_version = code and has_state and code.cls.state_version != row.state_version
        db = database()
        messages = Message.objects.of(db, row.address)
        query = row.address._asdict()
        changes = history.entries(row)
        return {
            "buttons": self.buttons(
                access, row, self.row_actions, type=row.actor_type, id=row.actor_id
            ),
            "has_no_code": code is None,
            "last_change": changes
            and {"what": history.what_was_done(changes[0]), "by": history.who_and_when(changes[0])},
            "state": display.json_block(row.state) if has_state else None,
            "facts": display.facts(
                (_("Actor type"), row.actor_type),
                (_("Actor id"), display.exact(row.actor_id)),
                (_("State version"), row.state_version if has_state else None),
                (
                    _("Version in code"),
                    code.cls.state_version if code and is_other_version else None,
                ),
                (_("Created"), display.moment_and_age(row.created_at)),
                (_("Updated"), display.moment_and_age(row.updated_at)),
                (_("Started by"), display.exact(row.started_by)),
                (_("Started"), display.moment_and_age(row.started_at)),
            ),
            "tables": [
                _message_table(access, gettext("Mailbox"), _mailbox(messages)),
                _reminder_table(access, messages),
                _message_table(
                    access,
                    gettext("Recent messages"),
                    related.first(
                        monitoring.latest_messages(
                            db, [row.actor_type], row.actor_id, in_mailbox=False
                        )
                    ),
                ),
                _remembered_key_table(access, row),
                history.table(gettext("History"), changes),
            ],
            "messages_url": access.may("view_message")
            and access.url("message_changelist", **query),
        }


def _mailbox(messages: QuerySet[Message]) -> list[Message]:
    """Return the first of an actor's pending messages, in the order in which they will run."""
    # The index lists messages that joined the mailbox late after all other messages, whatever their
    # place in the mailbox. So the start of both parts is read, and the two are merged.
    ordered = messages.order_by("position", "id")
    parts = ordered.filter(position=pending.BY_ID), ordered.filter(position__gt=pending.BY_ID)
    front = [row for part in parts for row in related.first(part)]
    return sorted(front, key=lambda row: pending.sort_key(row.pk, row.position))


def _message_table(access: Access, title: str, messages: Sequence[Message]) -> Table:
    headings = [gettext("Request id"), gettext("Status"), gettext("Operation")]
    headings += [gettext("Attempts"), gettext("Created")]
    rows = [
        (
            access.link(row, related.uuid(row.request_id)),
            related.status(row),
            row.operation,
            row.attempts,
            display.moment(row.created_at),
        )
        for row in access.visible(messages[:MAX_RELATED])
    ]
    return Table(title, headings, rows, is_cut_short=len(messages) > MAX_RELATED)


def _reminder_table(access: Access, messages: QuerySet[Message]) -> Table:
    """Return the table of an actor's reminders. Each is the message of its next occurrence."""
    # With `status__in=UNFINISHED`, the planner might read the index of all unfinished messages.
    # Excluding the other statuses keeps it on the index of this actor's reminders.
    ended = [status for status in MessageStatus if status not in UNFINISHED]
    live = messages.filter(reminder__isnull=False).exclude(status__in=ended).order_by("reminder")
    found = related.first(live, "schedule")
    headings = gettext("Name"), gettext("Operation"), gettext("Repeats"), gettext("Due")
    soonest = sorted(found[:MAX_RELATED], key=lambda row: clock.utc(row.due_at or row.created_at))
    rows = [
        (
            access.link(row, display.exact(row.reminder, display.MAX_IN_TABLE)),
            row.operation,
            _repeats(row.schedule),
            display.moment_and_age(row.due_at) or gettext("now"),
        )
        for row in access.visible(soonest)
    ]
    return Table(gettext("Reminders"), headings, rows, is_cut_short=len(found) > MAX_RELATED)


def _repeats(schedule: dict[str, Any] | None) -> str | None:
    return None if schedule is None else timing_in_words(from_stored(dumps(schedule)))


def _remembered_key_table(access: Access, instance: Instance) -> Table:
    """Return the table of the latest idempotency keys that an actor remembers.

    A key is shown only to a user who may view the message that had the key.
    """
    address = instance.address._asdict()
    rows = [
        (display.exact(entry["key"]), entry["operation"], _arguments(entry))
        for entry in reversed(instance.remembered_keys[-MAX_KEYS:])
        if access.may_view(Message(**address, operation=entry["operation"]))
    ]
    headings = gettext("Key"), gettext("Operation"), gettext("Arguments")
    is_cut_short = len(instance.remembered_keys) > MAX_KEYS
    return Table(gettext("Remembered keys"), headings, rows, is_cut_short)


def _arguments(entry: dict[str, Any]) -> object:
    """Return the start of the arguments that an actor remembers with a key."""
    if entry.get("arguments") is None:
        return gettext("not kept")
    return display.exact(display.json_text(entry["arguments"], 120), 120)
