"""Find the actors that have used an idempotency key whose message has been pruned.

The admin's search and `actors_find` use this to tell "the message ran, and its outcome is no longer
stored" from "there was no such message".

Pruning deletes a finished message, but two traces of its key remain. A hash of the actor and the
key is stored, and the actor's row has a list of its latest keys (`remembered_keys`). With an actor
id, the hash can be looked up. No index leads from a key alone to its actor, so without an actor id
the lists of a limited number of actors are searched.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox import remembered_keys
from django_actors.mailbox.idempotency import read_key_history
from django_actors.mailbox.store import monitoring
from django_actors.models import Instance
from django_actors.operating.criteria import Criteria

#: The most actors whose remembered keys one search reads.
MAX_ACTORS = 5_000
#: The most actors that one search reports for a key.
MAX_NAMED = 20


class PrunedMessage(NamedTuple):
    """What is still known about a message that has been pruned."""

    address: Address
    #: Empty if the actor no longer remembers the key, so that only the key's hash is left.
    operation: str
    key: str


class PrunedSearchResult(NamedTuple):
    """The pruned messages that a search for a key has found."""

    messages: list[PrunedMessage]
    #: False if the search stopped at a limit, so that another actor may have used the key.
    complete: bool


def pruned_at(db: Database, address: Address, key: str) -> PrunedMessage | None:
    """Return the pruned message that one actor had under a key, or None if there was none."""
    history = read_key_history(db, address, key)
    operation = history.entry["operation"] if history.entry else ""
    return PrunedMessage(address, operation, key) if history.is_pruned else None


def find_pruned(db: Database, criteria: Criteria, types: Sequence[str]) -> PrunedSearchResult:
    """Return the pruned messages whose idempotency key is the criteria's search text.

    An actor id or an actor type in the criteria narrows the search. `types` are the actor types to
    try for an actor id that comes without a type.
    """
    rows = Instance.objects.on(db)
    if actor_id := criteria.exact.get("actor_id"):
        wanted = [criteria.type_or_channel] if criteria.type_or_channel else types
        rows = rows.filter(actor_type__in=wanted, actor_id__in={actor_id, actor_id.strip()})
        addresses = [Address(*address) for address in rows.values_list(*Address._fields)]
        pruned = (pruned_at(db, *each) for each in product(addresses, criteria.spellings))
        return PrunedSearchResult(sorted(set(filter(None, pruned))), complete=True)
    if criteria.type_or_channel:
        rows = rows.filter(actor_type=criteria.type_or_channel).order_by("actor_id")
    else:
        rows = rows.order_by("-id")
    found = [_search_remembered_keys(db, rows, key) for key in criteria.spellings]
    messages = sorted({message for each in found for message in each.messages})
    return PrunedSearchResult(messages, all(each.complete for each in found))


def _search_remembered_keys(
    db: Database, actors: QuerySet[Instance], key: str
) -> PrunedSearchResult:
    """Search the remembered keys of the first `MAX_ACTORS` actors for a pruned message's key."""
    # The lists could be megabytes to fetch, so the database searches their JSON text. A match may
    # be inside a message's arguments, so `pruned_at` then checks each matching actor.
    mention = monitoring.position_in_remembered_keys(remembered_keys.search_text(key))
    rows = list(actors.values_list("actor_type", "actor_id", mention)[: MAX_ACTORS + 1])
    likely = [Address(type_, id_) for type_, id_, position in rows[:MAX_ACTORS] if position]
    found = (pruned_at(db, address, key) for address in likely[:MAX_NAMED])
    return PrunedSearchResult(
        [*filter(None, found)], len(rows) <= MAX_ACTORS and len(likely) <= MAX_NAMED
    )
