"""Which actors have used a key whose message has been pruned.

With an actor's id, the key's hash gives the answer. No index leads from a key alone to its actor,
so without an id only the remembered keys of so many actors are searched.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from django.db.models import QuerySet, TextField, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import StrIndex

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox import remembered_keys
from django_actors.mailbox.idempotency import by_key
from django_actors.models import Instance
from django_actors.operating.criteria import Criteria

MAX_ACTORS = 5_000
MAX_NAMED = 20


class Pruned(NamedTuple):
    address: Address
    #: Empty if only the key's hash is left.
    operation: str
    key: str


class Remembered(NamedTuple):
    messages: list[Pruned]
    #: False if an actor that was not looked at may remember it.
    complete: bool


def pruned_at(db: Database, address: Address, key: str) -> Pruned | None:
    history = by_key(db, address, key)
    operation = history.entry["operation"] if history.entry else ""
    return Pruned(address, operation, key) if history.is_pruned else None


def find_pruned(db: Database, criteria: Criteria, types: Sequence[str]) -> Remembered:
    """Takes the search for a key. An actor id or a type among the criteria says where to look."""
    rows = Instance.objects.on(db)
    if actor_id := criteria.exact.get("actor_id"):
        wanted = [criteria.group] if criteria.group else types
        rows = rows.filter(actor_type__in=wanted, actor_id__in={actor_id, actor_id.strip()})
        addresses = [Address(*address) for address in rows.values_list(*Address._fields)]
        pruned = (pruned_at(db, *each) for each in product(addresses, criteria.spellings))
        return Remembered(sorted(set(filter(None, pruned))), complete=True)
    if criteria.group:
        rows = rows.filter(actor_type=criteria.group).order_by("actor_id")
    else:
        rows = rows.order_by("-id")
    found = [_among(db, rows, key) for key in criteria.spellings]
    messages = sorted({message for each in found for message in each.messages})
    return Remembered(messages, all(each.complete for each in found))


def _among(db: Database, actors: QuerySet[Instance], key: str) -> Remembered:
    # The database looks through the lists, which would be megabytes to fetch, as the text they are.
    stored = RawSQL("remembered_keys", (), output_field=TextField())
    mention = StrIndex(stored, Value(remembered_keys.mention(key)))
    rows = list(actors.values_list("actor_type", "actor_id", mention)[: MAX_ACTORS + 1])
    likely = [Address(type_, id_) for type_, id_, at in rows[:MAX_ACTORS] if at]
    found = (pruned_at(db, address, key) for address in likely[:MAX_NAMED])
    return Remembered([*filter(None, found)], len(rows) <= MAX_ACTORS and len(likely) <= MAX_NAMED)
