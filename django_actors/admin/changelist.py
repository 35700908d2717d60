"""Django's list page, over the rows that `finding` chose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from django_actors.db import database
from django_actors.operating import search
from django_actors.registry import channels
from django_actors.services.deliveries.claim import waiting_channels

if TYPE_CHECKING:
    from django_actors.admin.pages import RowAdmin


class Choice(SimpleListFilter):
    """Only offers the choices and reads the chosen one. `finding` does the filtering."""

    def has_output(self) -> bool:
        return True

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset

    def names(self) -> list[str]:
        return [name for name, _label in self.lookup_choices]


class StatusChoice(Choice):
    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return list(model_admin.opts.get_field("status").choices)


class TypeChoice(Choice):
    title = _("actor type")
    parameter_name = "actor_type"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name) for name in search.known_types(database(), model_admin.model)]


class ChannelChoice(Choice):
    title = _("channel")
    parameter_name = "channel"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        names = {*channels, *waiting_channels(database())}
        return [(name, name) for name in sorted(names)]


class BoundedChangeList(ChangeList):
    model_admin: RowAdmin

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.title = capfirst(str(self.opts.verbose_name_plural))

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        offered = {choice.parameter_name for choice in self.model_admin.list_filter}
        asked = self.get_filters_params()
        texts = [text for name in asked for text in request.GET.getlist(name) if text]
        if not asked.keys() <= offered or not all(map(search.is_storable, texts)):
            raise IncorrectLookupParameters
        filters = self.get_filters(request)
        self.filter_specs, self.has_filters, self.has_active_filters = *filters[:2], filters[4]
        self.clear_all_filters_qs = self.get_query_string(remove=asked)
        return self.root_queryset

    def get_results(self, request: HttpRequest) -> None:
        *others, group = (spec for spec in self.filter_specs if isinstance(spec, Choice))
        self.criteria = search.Criteria(
            # Django empties a search that it refuses, which would then list everything.
            text=self.query or request.GET.get("q", ""),
            status=others[0].value() if others else None,
            group=group.value(),
        )
        found = self.model_admin.find(self.criteria, group.names())
        self.is_cut_short = not found.complete or len(found.ids) > search.MAX_LISTED
        self.paginator = Paginator(found.ids[: search.MAX_LISTED], self.list_per_page)
        page = self.paginator.get_page(self.page_num)
        rows = self.root_queryset.only(*self.model_admin.list_columns).in_bulk(list(page))
        access = self.model_admin.access(request)
        self.result_list = access.visible(rows[id_] for id_ in page if id_ in rows)
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.result_count = self.paginator.count if self.multi_page else len(self.result_list)
        # Django offers "Show all" where these two differ.
        self.full_result_count = self.result_count if self.criteria == search.Criteria() else None
        self.show_full_result_count = self.can_show_all = self.show_all = False
        self.show_admin_actions = bool(self.result_list)
        self.advice = self.model_admin.advice(access, self.criteria, self.result_list)

    def get_ordering_field_columns(self) -> dict[int, Any]:
        return {}
