"""The base classes of the library's admin pages.

They differ from a usual `ModelAdmin` in three ways. No row can be added, edited or deleted through
a form. Permissions are decided by the project's administration hook, through `Access`. And each
view runs on the database that the request has chosen.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from django_actors.admin import display, history
from django_actors.admin.access import (
    DATABASE_PARAMETER,
    Access,
    choose_database,
    has_several_databases,
    request_database,
    switchable_databases,
)
from django_actors.admin.actions import Action
from django_actors.admin.advice import SearchResults
from django_actors.admin.changelist import BoundedChangeList, ListFilter
from django_actors.admin.confirmation import MAX_SELECTED, confirm
from django_actors.operating.criteria import Criteria
from django_actors.operating.search import MAX_LISTED, Found
from django_actors.routing import RoutingScope, routed_to

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

#: A primary key in a form or a URL. More digits could overflow a 64-bit column.
_ROW_ID = re.compile("[0-9]{1,18}")


def _on_chosen_database(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Wrap a view so that the library's queries in it go to the request's database."""

    @wraps(view)
    def routed_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with routed_to(choose_database(request), RoutingScope.LIBRARY):
            return view(request, *args, **kwargs)

    return routed_view


class ReadOnlyAdmin(_ModelAdmin):
    """The base of every page, including the overview, which has no rows of its own."""

    def access(self, request: HttpRequest) -> Access:
        return Access(request, self.admin_site)

    def has_view_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return self.access(request).may(f"view_{self.opts.model_name}", obj)

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def route(self, pattern: str, view: Callable[..., HttpResponse], name: str) -> URLPattern:
        """Return a view's URL pattern, with the admin's login check and the database choice."""
        wrapped = self.admin_site.admin_view(_on_chosen_database(view))
        # Under ATOMIC_REQUESTS, every actor in a selection would stay locked until the request
        # ended. And on SQLite, a transaction that has read the session cannot wait to write.
        for alias in connections:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return path(pattern, wrapped, name=f"django_actors_{self.opts.model_name}_{name}")

    def render(self, request: HttpRequest, name: str, context: dict[str, Any]) -> HttpResponse:
        """Return a response from the template `admin/django_actors/<name>.html`."""
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "subtitle": None}
        shared |= self.database_switch(request)
        return TemplateResponse(request, f"admin/django_actors/{name}.html", shared | context)

    def database_switch(self, request: HttpRequest) -> dict[str, Any]:
        """Return the context for the links that open this model's list on each database."""
        if not has_several_databases():
            return {}
        access, page = self.access(request), f"{self.opts.model_name}_changelist"
        aliases = switchable_databases(request)
        links = [(alias, access.url(page, database=alias)) for alias in aliases]
        return {"database": access.alias, "databases": links}

    def describe(self, access: Access, row: Any) -> object:
        """Return the text or HTML that identifies a row on a confirmation or history page."""
        return str(row)


class RowAdmin(ReadOnlyAdmin):
    """A model's list, a page for each of its rows, and actions on the selected rows."""

    #: The JSON columns, which can hold megabytes. An action does not load them.
    large_columns: ClassVar[Sequence[str]]
    #: The only columns that a list loads.
    list_columns: ClassVar[Sequence[str]]
    list_filter: ClassVar[Sequence[type[ListFilter]]]  # type: ignore[assignment]
    list_per_page = 50
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    actions: Any = None
    change_list_template = "admin/django_actors/list.html"

    def find(self, criteria: Criteria, all_names: Sequence[str]) -> Found:
        """Return the ids of the rows to list. `all_names` are all actor types, or all channels."""
        raise NotImplementedError

    def detail(self, access: Access, row: Any) -> dict[str, Any]:
        """Return the template's context for a row's page."""
        raise NotImplementedError

    def advice(self, access: Access, results: SearchResults) -> Iterable[object]:
        """Return the notes to show above the results of a search."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        """Replace Django's list, history and change views with views that `route` has wrapped."""
        own = [
            self.route("", self.changelist_view, "changelist"),
            self.route("<path:object_id>/history/", self.history_view, "history"),
            self.route("<path:object_id>/change/", self.change_view, "change"),
        ]
        names = {url.name for url in own}
        return [*own, *(url for url in super().get_urls() if url.name not in names)]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(
            request, self.database_switch(request) | (extra_context or {})
        )

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """Serve the autocomplete of a project's foreign key, with only rows that the user may view.

        The rows come from the router's database, whichever database the user last switched to.
        """
        matches, _has_duplicates = super().get_search_results(request, queryset, search_term)
        newest = matches.only(*self.list_columns).order_by("-pk")
        visible = Access(request, self.admin_site, newest.db).visible(newest[:MAX_LISTED])
        return queryset.filter(pk__in=[row.pk for row in visible]).order_by("-pk"), False

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[BoundedChangeList]:
        return BoundedChangeList

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        """Normalise the query string, from which Django builds all of the list's links.

        `status__exact=dead`, as Django's own filters write it, becomes `status=dead`. If there are
        several databases, the page's database is added.
        """
        query = request.GET.copy()
        for name in (choice.parameter_name for choice in self.list_filter):
            if f"{name}__exact" in query:
                query.setlist(str(name), query.pop(f"{name}__exact"))
        if has_several_databases():
            query[DATABASE_PARAMETER] = request_database(request)
        request.GET = query  # type: ignore[assignment]
        return super().get_changelist_instance(request)

    @admin.display(description=_("created"))
    def created(self, row: Any) -> object:
        return display.moment(row.created_at)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return self.show(request, self.get_object(request, object_id))

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        """Show a row's entries in the admin log.

        Django's own view looks them up by the id in the URL, which may be either a primary key or a
        UUID.
        """
        row = self.get_object(request, object_id)
        if not self.has_view_permission(request, row):
            raise PermissionDenied
        if row is None:
            return self.redirect_as_missing(request)
        context = {
            "title": _("History of %(what)s") % {"what": display.name_of(row)},
            "crumb": _("History"),
            "description": self.describe(self.access(request), row),
            "tables": [history.table(str(_("Changes")), history.entries(row))],
        }
        return self.render(request, "history", context)

    def show(self, request: HttpRequest, row: Model | None) -> HttpResponse:
        """Show a row's page. `row` is None if no such row is stored."""
        if request.method == "POST" or not self.has_view_permission(request, row):
            raise PermissionDenied
        if row is None:
            return self.redirect_as_missing(request)
        access = self.access(request)
        context = {"title": display.name_of(row), "row": row, **self.detail(access, row)}
        return self.render(request, str(self.opts.model_name), context)

    def redirect_as_missing(self, request: HttpRequest) -> HttpResponse:
        """Redirect to the list, with a warning that the row does not exist."""
        words = _("There is no such %(name)s. It may have been pruned or destroyed.")
        messages.warning(request, words % {"name": self.opts.verbose_name})
        return HttpResponseRedirect(self.list_url(request))

    def list_url(self, request: HttpRequest) -> str:
        return self.access(request).url(f"{self.opts.model_name}_changelist")

    def buttons(
        self, access: Access, row: Model, actions: Sequence[Action], **query: object
    ) -> list[tuple[Action, str]]:
        """Return each action that the user may take on a row, with its confirmation page's URL."""
        return [
            (action, access.url(f"{self.opts.model_name}_{action.verb}", **query))
            for action in actions
            if action.applies(row) and access.may(action.name, row)
        ]

    # Actions on the rows that are selected in a list

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leave out site-wide actions such as "delete selected", which bypass our locking."""
        offered = super().get_actions(request)
        return {name: action for name, action in offered.items() if name in self.actions}

    def response_action(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not self.check_selection(request, request.POST.getlist(ACTION_CHECKBOX_NAME)):
            return HttpResponseRedirect(request.get_full_path())
        return super().response_action(request, *args, **kwargs)

    def act_on_selected(self, request: HttpRequest, action: Action) -> HttpResponse:
        """Confirm and carry out an action on the rows that are ticked in the list.

        Django's "select all" (`select_across`) is ignored, because the list's queryset is the whole
        table.
        """
        rows = self.selected(request, request.POST.getlist(ACTION_CHECKBOX_NAME))
        if not rows:
            return self.redirect_as_missing(request)
        fields = [("action", action.verb), *((ACTION_CHECKBOX_NAME, str(row.pk)) for row in rows)]
        back = request.get_full_path()
        return confirm(self, self.access(request), action, rows, back=back, fields=fields)

    def check_selection(self, request: HttpRequest, ids: Sequence[str]) -> bool:
        """Return whether the ids are a valid selection. If not, show the user an error."""
        if 0 < len(ids) <= MAX_SELECTED and all(map(_ROW_ID.fullmatch, ids)):
            return True
        words = _("Select from 1 to %(limit)d rows. Nothing was changed.")
        messages.error(request, words % {"limit": MAX_SELECTED})
        return False

    def selected(self, request: HttpRequest, ids: Sequence[str]) -> list[Model]:
        """Load the selected rows, or refuse the request if the user may not view one of them.

        The rows are in the order in which they were sent, so that retried messages join their
        mailboxes in that order.
        """
        found = self.get_queryset(request).filter(pk__in=ids).defer(*self.large_columns)
        rows: list[Model] = list(found.order_by("pk"))
        if self.access(request).visible(rows) != rows:
            raise PermissionDenied
        return rows
