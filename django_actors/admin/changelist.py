"""The list page of messages, deliveries or instances, and the filters in its sidebar.

Django's `ChangeList` filters, counts and sorts a queryset, which is too slow on a table of millions
of rows. Here the filters only hold the chosen values. Those values and the search text become a
`Criteria`, for which `operating.search` finds a limited number of ids.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import advice, display
from django_actors.admin.access import DATABASE_PARAMETER, Access, has_several_databases
from django_actors.db import database
from django_actors.deliveries.claim import waiting_channels
from django_actors.operating import criteria, search
from django_actors.operating.criteria import Criteria, Period, is_storable
from django_actors.registry import channels

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    from django_actors.admin.pages import RowAdmin


class BoundedChangeList(ChangeList):
    """Django's list page, showing the rows that `operating.search` finds."""

    model_admin: RowAdmin

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.title = capfirst(str(self.opts.verbose_name_plural))

    def get_filters_params(self, params: Any = None) -> dict[str, Any]:
        """Return the query's filter parameters. The one that names the database is not a filter."""
        asked = super().get_filters_params(params)
        if has_several_databases():
            asked.pop(DATABASE_PARAMETER, None)
        return asked

    def url_for_result(self, result: Model) -> str:
        """Return the URL of a row's page, on the same database as the list."""
        url, alias = super().url_for_result(result), self.params.get(DATABASE_PARAMETER)
        return f"{url}?{urlencode({DATABASE_PARAMETER: alias})}" if alias else url

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        """Check the query string and set up the filters. `get_results` chooses the rows.

        Django would accept any field lookup in the query string, including those that no index
        serves.
        """
        offered = {choice.parameter_name for choice in self.model_admin.list_filter}
        asked = self.get_filters_params()
        texts = [text for name in asked for text in request.GET.getlist(name) if text]
        if not asked.keys() <= offered or not all(map(is_storable, texts)):
            raise IncorrectLookupParameters
        specs, has_filters, _params, _may_have_duplicates, has_active = self.get_filters(request)
        self.filter_specs, self.has_filters = specs, has_filters
        self.has_active_filters = has_active
        self.clear_all_filters_qs = self.get_query_string(remove=asked)
        return self.root_queryset

    def get_results(self, request: HttpRequest) -> None:
        """Run the search, and set the attributes that Django's list template reads."""
        [type_or_channel] = (
            spec for spec in self.filter_specs if isinstance(spec, TypeOrChannelFilter)
        )
        access = self.model_admin.access(request)
        tried = self._readings(
            access, self._criteria(request, type_or_channel.value()), type_or_channel.names()
        )
        self.criteria = tried[-1]
        found = self.model_admin.find(self.criteria, type_or_channel.names())
        self.is_cut_short = not found.complete or len(found.ids) > search.MAX_LISTED
        ids = found.ids[: search.MAX_LISTED]
        if self.criteria.text or self.criteria.exact:
            # Check every row, and not only this page's. Otherwise the number of results would
            # reveal an actor or a key that the user may not view.
            ids = [row.pk for row in self._visible(access, ids)]
        self.paginator = Paginator(ids, self.list_per_page)
        page = self.paginator.get_page(self.page_num)
        self.result_list = self._visible(access, list(page))
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.result_count = self.paginator.count if self.multi_page else len(self.result_list)
        # Django shows a link that clears the search if this differs from `result_count`.
        self.full_result_count = self.result_count if self.criteria == Criteria() else None
        self.show_full_result_count = self.can_show_all = self.show_all = False
        self.show_admin_actions = bool(self.result_list)
        self.advice = []
        if self.criteria.text:
            hidden = self._hidden_by_filters(access, found, type_or_channel.names())
            results = advice.SearchResults(tried, type_or_channel.names(), self.result_list, hidden)
            self.advice = [
                *advice.on_punctuation(results),
                *advice.on_filters(access, results),
                *self.model_admin.advice(access, results),
            ]

    def _criteria(self, request: HttpRequest, type_or_channel: str | None) -> Criteria:
        status, finished, exact = None, None, {}
        for spec in self.filter_specs:
            if isinstance(spec, StatusFilter):
                status = spec.value()
            elif isinstance(spec, FinishedFilter):
                finished = spec.period()
            elif isinstance(spec, ColumnFilter):
                exact[str(spec.parameter_name)] = str(spec.value())
        # Django empties `query` if the search is invalid, and an empty search would list every row.
        text = self.query or request.GET.get("q", "")
        return Criteria(text, status or None, type_or_channel or None, exact, finished)

    def _readings(
        self, access: Access, typed: Criteria, all_names: Sequence[str]
    ) -> list[Criteria]:
        """Return the search with less and less punctuation, up to the first reading with rows."""
        readings = [replace(typed, text=text) for text in criteria.readings(typed.text)]
        for count, reading in enumerate(readings[:-1], start=1):
            if self._visible(access, self.model_admin.find(reading.unfiltered, all_names).ids):
                return readings[:count]
        return readings

    def _visible(self, access: Access, ids: Sequence[int]) -> list[Model]:
        """Load the rows with these ids in the same order, keeping those that the user may view."""
        rows = self.root_queryset.only(*self.model_admin.list_columns).in_bulk(ids)
        return access.visible(rows[id_] for id_ in ids if id_ in rows)

    def _hidden_by_filters(
        self, access: Access, found: search.Found, all_names: Sequence[str]
    ) -> list[Model]:
        """Return up to a page of the rows that match the search text but not the filters."""
        if self.criteria == self.criteria.unfiltered or (found.ids and not found.complete):
            return []
        listed, ids = set(found.ids), self.model_admin.find(self.criteria.unfiltered, all_names).ids
        return self._visible(
            access, [id_ for id_ in ids if id_ not in listed][: self.list_per_page]
        )

    def get_ordering_field_columns(self) -> dict[int, Any]:
        """Mark no column as sorted, because the order depends on the index that was read."""
        return {}


#: The status filters that are not stored statuses. `status_filter`, in the `monitoring` module of
#: each engine's store, defines their rows.
_STATUS_FILTER_LABELS = {
    "backlog": _("Backlog"),
    "not_due": _("Not yet due"),
    "retrying": _("Retrying"),
    "unfinished": _("Unfinished"),
    "claimed": _("In flight, with a live claim"),
    "overrunning": _("Overrunning"),
    "cannot_run": _("No worker could run it"),
    "put_off": _("Put off by a failure or a snooze"),
    "held": _("Held by an order key"),
    "done": _("Done"),
}


class ListFilter(SimpleListFilter):
    """A sidebar filter that holds a chosen value, and leaves the queryset unchanged.

    The chosen value is always added to the choices, so that the user can see every active filter.
    """

    def offered(self, model_admin: Any) -> dict[str, Any]:
        """Return the labels of the choices that are always shown, by value."""
        return {}

    def label(self, value: str) -> object:
        """Return the label of a chosen value that `offered` does not include."""
        return display.exact(value, display.MAX_IN_TABLE)

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        choices = self.offered(model_admin)
        if (value := self.value()) and value not in choices:
            choices[value] = self.label(value)
        return list(choices.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset


class StatusFilter(ListFilter):
    """Filters by a stored status, or by a status filter such as "backlog"."""

    title = _("status")
    parameter_name = "status"
    #: The status filters that the sidebar offers. The rest are reached by the overview's links.
    always_offered: tuple[str, ...] = ("backlog", "not_due", "retrying")

    def offered(self, model_admin: Any) -> dict[str, Any]:
        stored = dict(model_admin.opts.get_field("status").choices)
        return stored | {name: _STATUS_FILTER_LABELS[name] for name in self.always_offered}

    def label(self, value: str) -> object:
        return _STATUS_FILTER_LABELS.get(value) or super().label(value)


class DeliveryStatusFilter(StatusFilter):
    always_offered = (*StatusFilter.always_offered, "overrunning")


class TypeOrChannelFilter(ListFilter):
    """The filter by actor type or by channel. Every list has exactly one such filter."""

    def has_output(self) -> bool:
        """Keep the filter even if it has no choices, because `get_results` needs it."""
        return True

    def names(self) -> list[str]:
        """Return all the actor types or channels that the filter offers."""
        return [name for name, _label in self.lookup_choices]


class ActorTypeFilter(TypeOrChannelFilter):
    title = _("actor type")
    parameter_name = "actor_type"

    def offered(self, model_admin: Any) -> dict[str, Any]:
        return {name: name for name in search.known_types(database(), model_admin.model)}


class ChannelFilter(TypeOrChannelFilter):
    title = _("channel")
    parameter_name = "channel"

    def offered(self, model_admin: Any) -> dict[str, Any]:
        return {name: name for name in sorted({*channels, *waiting_channels(database())})}


class ColumnFilter(ListFilter):
    """Filters by one value of a column. It offers no choices, and shows once a link has set it."""


def column_filter(column: str, title: StrOrPromise) -> type[ColumnFilter]:
    """Return a `ColumnFilter` class for a column. Django needs a class for each filter."""
    return type("ColumnFilter", (ColumnFilter,), {"parameter_name": column, "title": title})


class FinishedFilter(ListFilter):
    """Filters by the period in which the work finished. The overview's charts link to it."""

    title = _("time of finishing")
    parameter_name = "finished"

    def period(self) -> Period:
        try:
            return Period.parse(self.value() or "")
        except ValueError:
            raise IncorrectLookupParameters from None

    def label(self, value: str) -> object:
        start, end = map(display.moment, self.period())
        return format_html(gettext("{start} to {end}"), start=start, end=end)
