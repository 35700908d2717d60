"""Write and read the library's entries in Django's admin log: who changed which row, and when.

An entry names its row, and copies none of the row's data. One log may serve several databases, each
of which may belong to a different tenant. The columns of an entry are used as follows:

    object_id        identifies the row among all databases; see `_object_id`
    change_message   a sentence, such as "Paused."; or, if the log may serve several databases, JSON
                     with the database's alias: {"database": "eu", "text": "Paused."}
    object_repr      the text that "Recent actions" shows, such as "email · Pause · eu"

Who may see an entry is decided by its content type, `object_id` and `change_message`, and never by
`object_repr`. `erasure.admin_log` removes a purged actor's id from `object_repr`, so the two
modules must agree on that text's format.
"""

import json
import re
from collections.abc import Sequence
from functools import wraps
from hashlib import sha256
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import display
from django_actors.admin.access import tenant_database, tenant_shares_tables
from django_actors.admin.actions import Action
from django_actors.admin.display import Table
from django_actors.conf import settings
from django_actors.erasure.admin_log import SEPARATOR, purged_name
from django_actors.models import Delivery, Instance, Message, PausedChannel
from django_actors.routing import write_alias
from django_actors.timing import clock

#: The most entries that a row's history shows.
MAX_ENTRIES = 100

#: The `max_length` of `LogEntry.object_repr`.
_MAX_REPR_LENGTH = 200
#: How a `change_message` in JSON starts. The alias follows, so that a query can match the alias.
_JSON_START = '{"database": '


def record(user: Any, action: Action, rows: Sequence[Model]) -> None:
    """Add an entry to the log for each row that an action has changed."""
    alias = _database_to_log()
    # "Recent actions" shows only `object_repr`, so that text also says what was done, and where.
    ending = "".join(f"{SEPARATOR}{part}" for part in (action.label, alias) if part)
    for row in rows:
        name = display.name_of(row)
        if isinstance(row, Instance) and action.verb == "purge":
            name = purged_name(row.actor_type)
        # The entry outlives the row, and `str()` of a message does not say which message it was.
        text = f"{action.done} {row.request_id}." if isinstance(row, Message) else f"{action.done}."
        # Entries are saved one by one, because a project may audit the log through its signals.
        LogEntry(
            user_id=user.pk,
            content_type_id=ContentType.objects.get_for_model(row).pk,
            object_id=_object_id(row, alias),
            object_repr=display.shortened(name, _MAX_REPR_LENGTH - len(ending)) + ending,
            action_flag=action.log_flag,
            change_message=json.dumps({"database": alias, "text": text}) if alias else text,
        ).save()


def _database_to_log() -> str | None:
    """Return the alias of the page's database, or None if the log serves no other database."""
    return write_alias() if settings.DATABASES or tenant_database() else None


def _object_id(row: Model, alias: str | None) -> str:
    """Return the `object_id` of a row's entries. `alias` is the result of `_database_to_log`."""
    if isinstance(row, Message | Delivery):
        # Several databases may each have a row with this primary key, and the link in "Recent
        # actions" names no database. The public id is a UUID, so it cannot open the wrong row.
        public_id = row.request_id if isinstance(row, Message) else row.delivery_id
        return str(public_id if alias else row.pk)
    # An actor or a paused channel keeps its history when its row is deleted and created again, so
    # its name identifies it. The name is hashed, because the log's collation may ignore case.
    prefix = "" if alias in (None, DEFAULT_DB_ALIAS) else f"{alias}:"
    return sha256(f"{prefix}{row}".encode()).hexdigest()


def _logged_for_database(alias: str) -> Q:
    """Return a condition for the entries whose `change_message` records this database."""
    # `startswith` would ignore case on SQLite.
    return Q(change_message__regex="^" + re.escape(f"{_JSON_START}{json.dumps(alias)},"))


def entries(row: Model, limit: int = MAX_ENTRIES) -> list[LogEntry]:
    """Return the entries about a row of the page's database, the latest first."""
    alias = _database_to_log()
    if alias not in (None, DEFAULT_DB_ALIAS):
        about_row = Q(object_id=_object_id(row, alias))
    elif settings.DATABASES or not tenant_database():
        # Entries from a time when the project had a single database belong to the default database.
        about_row = Q(object_id__in=[_object_id(row, None), _object_id(row, DEFAULT_DB_ALIAS)])
    else:
        # Without the setting `DATABASES`, release 0.2 logged every database that a router chose as
        # if it were the only one. So a tenant sees only entries that are provably about its own.
        about_row = Q(object_id=_object_id(row, DEFAULT_DB_ALIAS))
        if not isinstance(row, Message | Delivery):
            about_row &= _logged_for_database(DEFAULT_DB_ALIAS)
    log = LogEntry.objects.filter(
        about_row,
        content_type__app_label=row._meta.app_label,
        content_type__model=row._meta.model_name,
    )
    return list(log.select_related("user").order_by("-action_time", "-pk")[:limit])


def what_was_done(entry: LogEntry) -> str:
    """Return the sentence in an entry's `change_message`, whichever of the two forms it has."""
    if entry.change_message.startswith(_JSON_START):
        return str(json.loads(entry.change_message)["text"])
    return entry.get_change_message()


def table(title: str, found: Sequence[LogEntry]) -> Table:
    rows = [
        (display.moment_and_age(each.action_time), _who(each), what_was_done(each))
        for each in found
    ]
    return Table(title, [_("When"), _("Who"), _("What")], rows, len(found) == MAX_ENTRIES)


def who_and_when(entry: LogEntry) -> object:
    when = display.moment_and_age(entry.action_time)
    return format_html(_("By {who}, at {when}"), who=_who(entry), when=when)


def who_paused(pause: PausedChannel) -> object:
    """Return HTML that says who paused a channel and when. Commands and code log no entry."""
    for entry in entries(pause, limit=1):
        # An entry that is older than this pause is about an earlier pause.
        if clock.utc(entry.action_time) >= clock.utc(pause.paused_at):
            return who_and_when(entry)
    when = display.moment_and_age(pause.paused_at)
    return format_html(_("From outside the admin, at {when}"), when=when)


def _who(entry: LogEntry) -> object:
    return format_html("<bdi>{}</bdi>", entry.user.get_username())


def filter_recent_actions() -> None:
    """Patch Django's `AdminSite.get_log_entries`, to keep other tenants out of "Recent actions".

    Every admin site lists entries from the whole log, even a tenants' site that lacks the library's
    pages. So the patch goes on the base class, and not on the sites that `register` is given.
    """
    unfiltered = AdminSite.get_log_entries

    @wraps(unfiltered)
    def get_log_entries(site: AdminSite, request: HttpRequest) -> QuerySet[LogEntry]:
        return _without_other_tenants(unfiltered(site, request))

    AdminSite.get_log_entries = get_log_entries  # type: ignore[method-assign,assignment]


def _without_other_tenants(log: QuerySet[LogEntry]) -> QuerySet[LogEntry]:
    """Leave out the library's entries that the current request's tenant, if any, must not see."""
    of_this_library = Q(content_type__app_label="django_actors")
    if tenant_shares_tables():
        return log.exclude(of_this_library)
    if alias := tenant_database():
        return log.exclude(of_this_library & ~_logged_for_database(alias))
    return log
