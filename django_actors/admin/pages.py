"""What the pages share: nothing is editable, and the administration hook decides who looks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from django_actors.admin import databases, display, history
from django_actors.admin.access import Access
from django_actors.admin.actions import Action
from django_actors.admin.advice import Results
from django_actors.admin.changelist import BoundedChangeList
from django_actors.admin.filters import Choice
from django_actors.operating.criteria import Criteria
from django_actors.operating.search import MAX_LISTED, Found
from django_actors.routing import RoutingScope, routed_to

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


def _on_its_database(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def placed_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with routed_to(databases.choose(request), RoutingScope.LIBRARY):
            return view(request, *args, **kwargs)

    return placed_view


class Page(_ModelAdmin):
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
        wrapped = self.admin_site.admin_view(_on_its_database(view))
        # Under ATOMIC_REQUESTS every actor of a selection would stay locked until the last was
        # done, and SQLite, having read the session, could not wait for its write lock.
        for alias in connections:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return path(pattern, wrapped, name=f"django_actors_{self.opts.model_name}_{name}")

    def render(self, request: HttpRequest, name: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "subtitle": None}
        shared |= self.switch(request)
        return TemplateResponse(request, f"admin/django_actors/{name}.html", shared | context)

    def switch(self, request: HttpRequest) -> dict[str, Any]:
        """The page's database, and links to the same list on each."""
        if not databases.has_several():
            return {}
        access, page = self.access(request), f"{self.opts.model_name}_changelist"
        aliases = databases.switchable(request)
        links = [(alias, access.url(page, database=alias)) for alias in aliases]
        return {"database": access.alias, "databases": links}

    def describe(self, access: Access, row: Any) -> object:
        """A row, on a confirmation page."""
        return str(row)


class RowAdmin(Page):
    """A list, and a page for each of its rows."""

    #: All that a list loads: none of the JSON columns, which can hold megabytes.
    list_columns: ClassVar[Sequence[str]]
    list_filter: ClassVar[Sequence[type[Choice]]]  # type: ignore[assignment]
    list_per_page = 50
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    actions: Any = None
    change_list_template = "admin/django_actors/list.html"

    def find(self, criteria: Criteria, groups: Sequence[str]) -> Found:
        raise NotImplementedError

    def detail(self, access: Access, row: Any) -> dict[str, Any]:
        raise NotImplementedError

    def advice(self, access: Access, results: Results) -> Iterable[object]:
        """The lines above the results of a search."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route("", self.changelist_view, "changelist"),
            self.route("<path:object_id>/history/", self.history_view, "history"),
            self.route("<path:object_id>/change/", self.change_view, "change"),
        ]
        names = {url.name for url in own}
        return [*own, *(url for url in super().get_urls() if url.name not in names)]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, self.switch(request) | (extra_context or {}))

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
        """Takes `status__exact=dead`, as Django's own filters spell it, for `status=dead`."""
        query = request.GET.copy()
        for name in (choice.parameter_name for choice in self.list_filter):
            if f"{name}__exact" in query:
                query.setlist(str(name), query.pop(f"{name}__exact"))
        if databases.has_several():
            query[databases.PARAMETER] = databases.alias_of(request)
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
        """Django's own looks for entries under the id in the path, which may be a public one."""
        row = self.get_object(request, object_id)
        if not self.has_view_permission(request, row):
            raise PermissionDenied
        if row is None:
            return self.gone(request)
        context = {
            "title": _("History of %(what)s") % {"what": row},
            "crumb": _("History"),
            "description": self.describe(self.access(request), row),
            "tables": [history.table(str(_("Changes")), history.entries(row))],
        }
        return self.render(request, "history", context)

    def show(self, request: HttpRequest, row: Model | None) -> HttpResponse:
        if request.method == "POST" or not self.has_view_permission(request, row):
            raise PermissionDenied
        if row is None:
            return self.gone(request)
        access = self.access(request)
        context = {"title": str(row), "row": row, **self.detail(access, row)}
        return self.render(request, str(self.opts.model_name), context)

    def gone(self, request: HttpRequest) -> HttpResponse:
        words = _("There is no such %(name)s. It may have been pruned or destroyed.")
        messages.warning(request, words % {"name": self.opts.verbose_name})
        return HttpResponseRedirect(self.list_url(request))

    def list_url(self, request: HttpRequest) -> str:
        return self.access(request).url(f"{self.opts.model_name}_changelist")

    def buttons(
        self, access: Access, row: Model, actions: Sequence[Action], **query: object
    ) -> list[tuple[Action, str]]:
        return [
            (action, access.url(f"{self.opts.model_name}_{action.verb}", **query))
            for action in actions
            if action.applies(row) and access.may(action.name, row)
        ]
