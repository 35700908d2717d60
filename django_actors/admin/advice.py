"""What a search says besides its rows: what a filter hides, what was pruned, where else to look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.template.loader import render_to_string
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import databases, related
from django_actors.admin.access import Access
from django_actors.db import database
from django_actors.models import Delivery, Message
from django_actors.operating.criteria import Criteria
from django_actors.operating.pruned import Pruned, find_pruned


@dataclass(frozen=True, slots=True)
class Results:
    criteria: Criteria
    #: The actor types or channels that were searched.
    groups: Sequence[str]
    shown: Sequence[Any]
    #: Some of those that only a filter keeps off the list.
    hidden: Sequence[Any]

    @property
    def matches(self) -> list[Any]:
        return [*self.shown, *self.hidden]


def on_filters(access: Access, results: Results) -> Iterator[object]:
    if not results.hidden:
        return
    if results.shown:
        words = _("More matches are hidden by the filter.")
    else:
        words = _("What matches is hidden by the filter.")
    query = urlencode({"q": results.criteria.text, **databases.named(access.alias)})
    yield _with_link(words, f"?{query}", _("Search without filters"))


def on_messages(access: Access, results: Results) -> Iterator[object]:
    criteria, rows = results.criteria, results.matches
    is_an_id = any(
        criteria.uuid == row.request_id or row.actor_id in criteria.spellings for row in rows
    )
    if is_an_id and "actor_id" not in criteria.exact:
        return
    deliveries = Delivery.objects.only(*related.DELIVERY_COLUMNS)
    delivery = criteria.uuid and deliveries.filter(delivery_id=criteria.uuid).first()
    if delivery and not rows and access.may_view(delivery):
        link = access.link(delivery, str(delivery))
        yield format_html("{} {}", _("That is the id of a delivery:"), link)
        return
    pruned, complete = _pruned(access, criteria, results.groups)
    if not pruned and (criteria.group or "actor_id" in criteria.exact):
        pruned, _everywhere = _pruned(access, criteria.unfiltered, results.groups)
    for address, operation in pruned:
        yield format_html(
            _("A message with that key ran and was pruned: {actor} · {operation}"),
            actor=access.actor(address),
            operation=operation,
        )
    if not complete:
        context = {
            "criteria": criteria,
            "has_matches": bool(rows or pruned),
            **databases.named(access.alias),
        }
        yield render_to_string("admin/django_actors/ask_for_actor.html", context)
    elif not (rows or pruned):
        yield format_html(
            "{} {}",
            _nobody_remembers(criteria),
            _(
                "It may be a call that has not committed, or its actor may have been destroyed. "
                "A pruned message is known only by its key, until later keys push that out."
            ),
        )


def _pruned(access: Access, criteria: Criteria, types: Sequence[str]) -> tuple[list[Pruned], bool]:
    """A key is what is left of a message, so it is shown to those who may view that."""
    found = find_pruned(database(), criteria, types)
    return [
        each
        for each in found.messages
        if access.may_view(Message(**each.address._asdict(), operation=each.operation))
    ], found.complete


def _nobody_remembers(criteria: Criteria) -> str:
    if "actor_id" in criteria.exact:
        return _("No message matches, and no actor with that id remembers such a key.")
    if criteria.group:
        return _("No message matches, and no actor of that type remembers such a key.")
    return _("No message matches, and no actor remembers such a key.")


def on_deliveries(access: Access, results: Results) -> Iterator[object]:
    if not results.matches:
        words = _("No delivery matches. It may have been pruned, or not have been committed yet.")
        yield _or_messages(access, words, results.criteria)


def on_instances(access: Access, results: Results) -> Iterator[object]:
    if not results.matches:
        words = _("No stored actor has that id. It may not have run yet, or have been destroyed.")
        yield _or_messages(access, words, results.criteria)


def _or_messages(access: Access, words: str, criteria: Criteria) -> object:
    url = access.may("view_message") and access.url("message_changelist", q=criteria.text)
    return _with_link(words, url, _("Search the messages")) if url else words


def _with_link(words: str, url: str, label: str) -> object:
    return format_html('{} <a href="{}">{}</a>', words, url, label)
