"""Who changed what, and when: Django's admin log. An entry names a row, and copies none of it."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model, Q
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import display, tenants
from django_actors.admin.actions import Action
from django_actors.admin.related import Table
from django_actors.conf import settings
from django_actors.erasure.admin_log import SEPARATOR, purged_name
from django_actors.models import Delivery, Instance, Message, PausedChannel
from django_actors.routing import write_alias
from django_actors.timing import clock

MAX_ENTRIES = 100

_LONGEST_NAME = 200


def record(user: Any, action: Action, rows: Sequence[Model]) -> None:
    alias = _database()
    # "Recent actions" shows only the name, so the name also says what was done, and where.
    ending = "".join(f"{SEPARATOR}{part}" for part in (action.label, alias) if part)

    def entry(row: Model) -> LogEntry:
        # The entry outlives the row, and a message's name does not say which one it was.
        request_id = f" {row.request_id}" if isinstance(row, Message) else ""
        name = str(row)
        if isinstance(row, Instance) and action.verb == "purge":
            name = purged_name(row.actor_type)
        return LogEntry(
            user_id=user.pk,
            content_type_id=ContentType.objects.get_for_model(row).pk,
            object_id=_object_id(row, alias),
            object_repr=display.shortened(name, _LONGEST_NAME - len(ending)) + ending,
            action_flag=action.log_flag,
            change_message=f"{action.done}{request_id}.",
        )

    # One by one, for the projects that audit the log through its signals.
    for row in rows:
        entry(row).save()


def _goes_by_name(row: Model) -> bool:
    """An actor or a channel is the same one when its row is deleted, and when it has a new one."""
    return isinstance(row, Instance | PausedChannel)


def made_on(alias: str) -> Q:
    """Match the entries about one of several databases."""
    return Q(object_repr__endswith=f"{SEPARATOR}{alias}")


def _database() -> str | None:
    """Return the page's database, or None if the log serves no other database."""
    return write_alias() if settings.DATABASES or tenants.own_database() else None


def _scope(alias: str | None) -> str:
    """One log serves all databases, and each has its own row 7 and its own cart "c1"."""
    return "" if alias in (None, DEFAULT_DB_ALIAS) else f"{alias}:"


def _object_id(row: Model, alias: str | None) -> str:
    if alias and isinstance(row, Message | Delivery):
        # Django's "Recent actions" links to this id, and names no database.
        return str(row.request_id if isinstance(row, Message) else row.delivery_id)
    if _goes_by_name(row):
        # A digest, since the log's collation may take two names for one.
        return sha256(f"{_scope(alias)}{row}".encode()).hexdigest()
    return str(row.pk)


def _earlier(row: Model) -> Q:
    """Entries from a time with one database."""
    if _goes_by_name(row):
        # Release 0.1 left only the name to go by, beside a row's number or nothing.
        return Q(object_repr=str(row)) & ~Q(object_id__regex="^[0-9a-f]{64}$")
    return Q(object_id=str(row.pk))


def entries(row: Model, limit: int = MAX_ENTRIES) -> list[LogEntry]:
    """The latest first."""
    alias = _database()
    id_, name, opts = _object_id(row, alias or DEFAULT_DB_ALIAS), str(row), row._meta
    about = Q(object_id=id_) if _scope(alias) else Q(object_id=id_) | _earlier(row)
    log = LogEntry.objects.filter(
        about, content_type__app_label=opts.app_label, content_type__model=opts.model_name
    )
    latest = log.select_related("user").order_by("-action_time", "-pk")[: MAX_ENTRIES + 1]
    ids = {id_} if _goes_by_name(row) else {id_, str(row.pk)}
    return [each for each in latest if each.object_id in ids or name == each.object_repr][:limit]


def table(title: str, found: Sequence[LogEntry]) -> Table:
    rows = [
        (display.moment_and_age(each.action_time), _who(each), each.get_change_message())
        for each in found
    ]
    return Table(title, [_("When"), _("Who"), _("What")], rows, len(found) == MAX_ENTRIES)


def who_and_when(entry: LogEntry) -> object:
    when = display.moment_and_age(entry.action_time)
    return format_html(_("By {who}, at {when}"), who=_who(entry), when=when)


def who_paused(pause: PausedChannel) -> object:
    # An entry from before this pause is about another one.
    for entry in entries(pause, 1):
        if clock.utc(entry.action_time) >= clock.utc(pause.paused_at):
            return who_and_when(entry)
    when = display.moment_and_age(pause.paused_at)
    return format_html(_("From outside the admin, at {when}"), when=when)


def _who(entry: LogEntry) -> object:
    return format_html("<bdi>{}</bdi>", entry.user.get_username())
