"""The notes that a list shows above the results of a search.

A search that finds nothing does not prove that the work never existed. So the notes say when a
filter hides a match, when the message has been pruned (deleted after its retention time), and when
the text matches in another list. Each `on_*` function yields notes as HTML.

A *reading* is the search text with some of its surrounding punctuation removed, which lets an
operator paste an id from a sentence. See `operating.criteria.readings`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.template.loader import render_to_string
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import display, related
from django_actors.admin.access import Access, database_query
from django_actors.db import database
from django_actors.models import Delivery, Message
from django_actors.operating import search
from django_actors.operating.criteria import Criteria
from django_actors.operating.pruned import PrunedMessage, find_pruned


@dataclass(frozen=True, slots=True)
class SearchResults:
    """What a search was for, and what it found."""

    #: The search as typed, and then with ever less punctuation. The rows match the last reading.
    readings: Sequence[Criteria]
    #: The actor types or channels that were searched.
    all_names: Sequence[str]
    #: The rows on the list's current page.
    shown: Sequence[Any]
    #: Some of the rows that match the search text, but not the filters.
    hidden: Sequence[Any]

    @property
    def criteria(self) -> Criteria:
        """The reading that matched or, if nothing matched, the search as it was typed."""
        return self.readings[-1] if self.matches else self.readings[0]

    @property
    def matches(self) -> list[Any]:
        return [*self.shown, *self.hidden]


def on_punctuation(results: SearchResults) -> Iterator[object]:
    """Yield a note if the rows match only after punctuation was removed from the search."""
    if results.matches and len(results.readings) > 1:
        words = _("The punctuation was left out. These are the matches for {text}")
        yield format_html(words, text=display.exact(results.criteria.text))


def on_filters(access: Access, results: SearchResults) -> Iterator[object]:
    """Yield a note if a filter hides rows that match the search text."""
    if not results.hidden:
        return
    if results.shown:
        words = _("More matches are hidden by the filter.")
    else:
        words = _("What matches is hidden by the filter.")
    query = urlencode({"q": results.criteria.text, **database_query(access.alias)})
    yield _with_link(words, f"?{query}", _("Search without filters"))


def on_messages(access: Access, results: SearchResults) -> Iterator[object]:
    """Yield the notes for a search of the messages: pruned keys, and matching deliveries.

    Both are looked for even if messages match, because one text can be an idempotency key, an actor
    id and a delivery's key at once.
    """
    criteria, rows = results.readings[0], results.matches
    has_pruned, complete = False, True
    for reading in results.readings:
        pruned, is_whole = _pruned(access, reading, results.all_names)
        if not pruned and (reading.type_or_channel or "actor_id" in reading.exact):
            pruned, _everywhere = _pruned(access, reading.unfiltered, results.all_names)
        has_pruned, complete = has_pruned or bool(pruned), complete and is_whole
        yield from (_outcome_is_unknown(access, each) for each in pruned)
    deliveries = _matching_deliveries(access, results.readings)
    if deliveries:
        yield deliveries
    found_nothing = complete and not (rows or has_pruned or deliveries)
    if found_nothing:
        yield format_html(
            "{} {}",
            _no_match_text(criteria),
            _(
                "It may be a call that has not committed, or its actor may have been destroyed. "
                "A pruned message is known only by its key."
            ),
        )
    if not complete or (found_nothing and "actor_id" not in criteria.exact):
        context = {
            "criteria": criteria,
            "has_matches": bool(rows or has_pruned),
            "stopped_short": not complete,
            **database_query(access.alias),
        }
        yield render_to_string("admin/django_actors/ask_for_actor.html", context)


def _outcome_is_unknown(access: Access, pruned: PrunedMessage) -> object:
    actor = access.actor(pruned.address)
    return format_html(
        _("The key {key} was used. Its message was pruned, so the outcome is unknown: {where}"),
        key=display.exact(pruned.key),
        where=format_html("{} · {}", actor, pruned.operation) if pruned.operation else actor,
    )


def _matching_deliveries(access: Access, readings: Sequence[Criteria]) -> object:
    """Return a note that links to the matching deliveries, or None if there are none.

    The overview has a single search box, which leads to the list of messages.
    """
    if not access.may("view_delivery"):
        return None
    rows = Delivery.objects.only(*related.DELIVERY_COLUMNS)
    for reading in readings:
        ids = search.find_deliveries(database(), reading.unfiltered, ()).ids
        found = access.visible(rows.in_bulk(ids[: search.MAX_LISTED]).values())
        if len(found) == 1:
            link = access.link(found[0], display.name_of(found[0]))
            return format_html("{} {}", _("A delivery matches:"), link)
        if found:
            url = access.url("delivery_changelist", q=reading.text)
            return _with_link(_("Several deliveries match."), url, _("Search the deliveries"))
    return None


def _pruned(
    access: Access, criteria: Criteria, types: Sequence[str]
) -> tuple[list[PrunedMessage], bool]:
    """Return the pruned messages that had the key, and whether every actor was searched.

    A pruned message is shown only to a user who could have viewed the message.
    """
    found = find_pruned(database(), criteria, types)
    return [
        each
        for each in found.messages
        if access.may_view(Message(**each.address._asdict(), operation=each.operation))
    ], found.complete


def _no_match_text(criteria: Criteria) -> str:
    if "actor_id" in criteria.exact:
        return _("No message matches, and no actor with that id remembers such a key.")
    if criteria.type_or_channel:
        return _("No message matches, and no actor of that type remembers such a key.")
    return _("No message matches, and no actor remembers such a key.")


def on_deliveries(access: Access, results: SearchResults) -> Iterator[object]:
    """Yield a note if a search of the deliveries found nothing."""
    if not results.matches:
        words = _("No delivery matches. It may have been pruned, or not have been committed yet.")
        yield _with_link_to_messages(access, words, results.criteria)


def on_instances(access: Access, results: SearchResults) -> Iterator[object]:
    """Yield a note if a search of the instances found nothing."""
    if not results.matches:
        words = _("No stored actor has that id. It may not have run yet, or have been destroyed.")
        yield _with_link_to_messages(access, words, results.criteria)


def _with_link_to_messages(access: Access, words: str, criteria: Criteria) -> object:
    """Add a link to the same search among the messages, if the user may view messages."""
    url = access.may("view_message") and access.url("message_changelist", q=criteria.text)
    return _with_link(words, url, _("Search the messages")) if url else words


def _with_link(words: str, url: str, label: str) -> object:
    return format_html('{} <a href="{}">{}</a>', words, url, label)
