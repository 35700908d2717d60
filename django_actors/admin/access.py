"""Decide what an admin request may see: its permissions, its database and its tenant.

Every permission is decided by the *administration hook*: the function in the setting
`AUTHORIZE_ADMINISTRATION`, or Django's model permissions by default.

A project may keep actors in several databases, and each page is about one database. Links and forms
name that database, so two browser tabs on different databases do not interfere. The session only
remembers the last database, for the links in the admin's menu.

A request from a tenant that has its own database is kept to that database. A request from a tenant
that shares the library's tables with other tenants is refused.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.db import connections, router
from django.db.models import Model
from django.http import Http404, HttpRequest
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html

from django_actors import carried
from django_actors.admin import display
from django_actors.authorization import may_administer
from django_actors.conf import settings
from django_actors.identifiers import Address
from django_actors.models import Delivery, Instance, Message, PausedChannel
from django_actors.routing import current_database, write_alias

M = TypeVar("M", bound=Model)

#: The parameter of a query string or a form that names a page's database.
DATABASE_PARAMETER = "database"
#: The key under which the database's alias is kept in the session, and on the request.
_DATABASE_KEY = "django_actors.database"
_VIEW_PERMISSIONS = "view_message", "view_delivery", "view_instance"


def _hook_arguments(row: Model | None) -> dict[str, Any]:
    """Return the keyword arguments that describe a row to the administration hook."""
    if isinstance(row, Message):
        return {**row.address._asdict(), "operation": row.operation}
    if isinstance(row, Instance):
        return row.address._asdict()
    if isinstance(row, Delivery | PausedChannel):
        return {"arguments": {"channel": row.channel}}
    return {}


class Access:
    """Answers what the user of one request may do, and builds links to what the user may view.

    The hook is asked about rows. To ask about an actor type or a channel, an unsaved row with that
    type or channel is used.
    """

    def __init__(self, request: HttpRequest, site: AdminSite, alias: str | None = None) -> None:
        self.request = request
        self.site = site
        self.alias = alias or request_database(request)
        self._is_refused = tenant_shares_tables()

    def may(self, action: str, row: Model | None = None) -> bool:
        """Return whether the user may take an action on the row or, with no row, in general."""
        if self._is_refused:
            return False
        return may_administer(action, self.request.user, self.alias, **_hook_arguments(row))

    def may_view(self, row: Model) -> bool:
        return self.may(f"view_{row._meta.model_name}", row)

    def may_view_type(self, actor_type: str, operation: str = "") -> bool:
        return self.may_view(Message(actor_type=actor_type, operation=operation))

    def may_view_channel(self, channel: str) -> bool:
        return self.may("view_delivery", PausedChannel(channel=channel))

    def visible(self, rows: Iterable[M]) -> list[M]:
        """Return the rows that the user may view."""
        return [row for row in rows if self.may_view(row)]

    def url(self, page: str, *args: object, **query: object) -> str:
        """Return the URL of one of the library's pages, on this request's database.

        `page` is a URL name without its prefix, such as "message_changelist". The result is empty
        if the project has unregistered that page.
        """
        try:
            path = reverse(f"admin:django_actors_{page}", args=args, current_app=self.site.name)
        except NoReverseMatch:
            return ""
        query = database_query(self.alias) | query
        return f"{path}?{urlencode(query, doseq=True)}" if query else path

    def url_of(self, row: Model) -> str:
        """Return the URL of a row's own page. A channel's page is the overview."""
        if isinstance(row, Instance):
            # The id goes in the query string, because a path cannot carry an id such as "..".
            return self.url("instance_actor", type=row.actor_type, id=row.actor_id)
        if isinstance(row, PausedChannel):
            return self.url("overview_changelist")
        return self.url(f"{row._meta.model_name}_change", row.pk)

    def link(self, row: Model, label: object) -> object:
        """Return the label as a link to the row, or the bare label if the user may not view it."""
        url = self.may_view(row) and self.url_of(row)
        return format_html('<a href="{}">{}</a>', url, label) if url else label

    def actor(self, address: Address, limit: int = display.MAX_PRINTED) -> object:
        """Return an actor's type and id, as a link if the user may view the actor."""
        label = format_html("{} {}", address.actor_type, display.exact(address.actor_id, limit))
        return self.link(Instance(**address._asdict()), label)


# The database of a page


def has_several_databases() -> bool:
    return len(settings.DATABASES) > 1


def database_query(alias: str) -> dict[str, str]:
    """Return the query parameters that keep a link or a form on this database."""
    return {DATABASE_PARAMETER: alias} if has_several_databases() else {}


def switchable_databases(request: HttpRequest) -> list[str]:
    """Return the databases that the user may switch between. A tenant has no switch."""
    return [] if tenant_database() else _viewable_databases(request)


def _viewable_databases(request: HttpRequest) -> list[str]:
    """Return the databases on which the user may view messages, deliveries or instances."""
    return [
        alias
        for alias in settings.DATABASES
        if any(may_administer(action, request.user, alias) for action in _VIEW_PERMISSIONS)
    ]


def request_database(request: HttpRequest) -> str:
    """Return the alias of the request's database, and cache the alias on the request."""
    if _DATABASE_KEY not in vars(request):
        vars(request)[_DATABASE_KEY] = tenant_database() or _last_used_database(request)
    return str(vars(request)[_DATABASE_KEY])


def _last_used_database(request: HttpRequest) -> str:
    """Return the database for a request that names none: the session's, if still allowed."""
    if not settings.DATABASES:
        return write_alias()
    allowed = _viewable_databases(request) or settings.DATABASES
    preferred = getattr(request, "session", {}).get(_DATABASE_KEY), write_alias()
    return next((str(alias) for alias in preferred if alias in allowed), allowed[0])


def choose_database(request: HttpRequest) -> str:
    """Return the database for one of the library's own pages, or refuse the request.

    A database that the request names is remembered in the session.
    """
    if tenant_shares_tables():
        raise PermissionDenied("These pages show every tenant's work. Open them outside a tenant.")
    asked = request.POST.get(DATABASE_PARAMETER, request.GET.get(DATABASE_PARAMETER))
    if own := tenant_database():
        # An unknown alias gets 403 too. A 404 would reveal which aliases exist, and an alias may be
        # another tenant's name.
        if asked not in (None, own):
            raise PermissionDenied("A tenant's admin shows only that tenant's database.")
        vars(request)[_DATABASE_KEY] = own
    elif has_several_databases() and asked is not None:
        if asked not in settings.DATABASES:
            raise Http404("There is no such database.")
        vars(request)[_DATABASE_KEY] = asked
        if request.session.get(_DATABASE_KEY) != asked:
            request.session[_DATABASE_KEY] = asked
    return request_database(request)


# The tenant of a request


def tenant_shares_tables() -> bool:
    """Return True inside a tenant whose rows are in the same tables as other tenants' rows.

    The library's pages are refused there. Counts, workers, channels and schedules span all
    tenants, so no filter on rows would be enough.
    """
    return bool(carried.capture().isolated_by)


def tenant_database() -> str | None:
    """Return the database that a middleware or a router has chosen for the current request."""
    return current_database() or _routed_for_this_request()


def _routed_for_this_request() -> str | None:
    """Return the database that the routers choose, if the choice depends on this request.

    A router that gives the same answer outside any request is not following a tenant.
    """
    alias = _ask_routers()
    # A router that changes its answer within one request is not following a tenant.
    if alias is None or alias != _ask_routers():
        return None
    # A middleware keeps its tenant in a thread-local, in a context variable or on a connection. A
    # new thread with an empty context has no tenant in any of the three.
    with ThreadPoolExecutor(max_workers=1) as thread:
        usual = thread.submit(Context().run, _ask_routers_outside_a_request).result()
    return None if alias == usual else alias


def _ask_routers_outside_a_request() -> str | None:
    try:
        return _ask_routers()
    except Exception:
        # A router may raise an error when there is no tenant.
        return None
    finally:
        connections.close_all()


def _ask_routers() -> str | None:
    """Return the routers' database for messages, or None if no router has an opinion.

    `router.db_for_write` would return the default database in that case.
    """
    routers = (each for each in router.routers if hasattr(each, "db_for_write"))
    return next(filter(None, (each.db_for_write(Message) for each in routers)), None)
