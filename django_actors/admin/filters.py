"""A list's filters. They only offer choices and read the chosen one: `search` does the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import display
from django_actors.db import database
from django_actors.deliveries.claim import waiting_channels
from django_actors.operating import search
from django_actors.operating.criteria import Period
from django_actors.registry import channels

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

#: What the overview counts, besides the statuses.
_STAGES = {
    "backlog": _("Backlog"),
    "not_due": _("Not yet due"),
    "retrying": _("Retrying"),
    "unfinished": _("Unfinished"),
    "claimed": _("In flight, with a live claim"),
    "put_off": _("Put off by a failure or a snooze"),
    "held": _("Held by an order key"),
    "done": _("Done"),
}
_ALWAYS_OFFERED = "backlog", "not_due", "retrying"


class Choice(SimpleListFilter):
    """The chosen value is always among its choices, so that no filter is on unseen."""

    def offered(self, model_admin: Any) -> dict[str, Any]:
        return {}

    def label(self, value: str) -> object:
        return display.exact(value, display.MAX_IN_TABLE)

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        choices = self.offered(model_admin)
        if (value := self.value()) and value not in choices:
            choices[value] = self.label(value)
        return list(choices.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset


class StatusChoice(Choice):
    title = _("status")
    parameter_name = "status"

    def offered(self, model_admin: Any) -> dict[str, Any]:
        stored = dict(model_admin.opts.get_field("status").choices)
        return stored | {stage: _STAGES[stage] for stage in _ALWAYS_OFFERED}

    def label(self, value: str) -> object:
        return _STAGES.get(value) or super().label(value)


class GroupChoice(Choice):
    def has_output(self) -> bool:
        return True

    def names(self) -> list[str]:
        return [name for name, _label in self.lookup_choices]


class TypeChoice(GroupChoice):
    title = _("actor type")
    parameter_name = "actor_type"

    def offered(self, model_admin: Any) -> dict[str, Any]:
        return {name: name for name in search.known_types(database(), model_admin.model)}


class ChannelChoice(GroupChoice):
    title = _("channel")
    parameter_name = "channel"

    def offered(self, model_admin: Any) -> dict[str, Any]:
        return {name: name for name in sorted({*channels, *waiting_channels(database())})}


class ExactChoice(Choice):
    """One value of a column. Links set it, and it shows only then."""


def exactly(column: str, title: StrOrPromise) -> type[ExactChoice]:
    return type("ExactChoice", (ExactChoice,), {"parameter_name": column, "title": title})


class FinishedChoice(Choice):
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
