"""A large state, which is converted in pieces, behaves as if each turn converted all of it."""

import random
import time
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any
from unittest import mock

import pytest
from django.db import transaction
from pydantic import AfterValidator, BaseModel, Field, ValidationInfo

from django_actors import Actor, operation, query
from django_actors.codec import FieldsCodec, loads
from django_actors.codec.parts import fields_of, parts_of
from django_actors.exceptions import InvalidPayload, PayloadTooLarge, Rejected
from django_actors.mailbox.state import State
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.registry import actor_types
from django_actors.testing import drain

from . import shapes as s

pytestmark = pytest.mark.databases("sqlite")


@dataclass(slots=True)
class Slotted:
    numbers: list[int]
    pair: tuple[int, list[int]]


class Assorted(Actor):
    count: int = 0
    flags: list[int] = []
    lines: list[s.Line] = []
    slotted: list[Slotted] | None = None
    models: list[s.Order | s.Open] = []
    by_number: dict[int, s.Tree] = {}
    loose: Any = None
    short: Annotated[list[int], Field(max_length=6)] = []
    tags: set[str] = set()
    queues: list[deque[int]] = []


def assorted():
    return {
        "count": 1,
        "flags": [0, 1] * 4,
        "lines": [s.Line(f"l{n}") for n in range(8)],
        "slotted": [Slotted([1, n], (n, [1])) for n in range(5)],
        "models": [s.Order(orderId=1), s.Open(name="a", more=[1]), *[s.Order(orderId=0)] * 3],
        "by_number": {n: s.Tree(children=[s.Tree()]) for n in range(5)},
        "loose": {f"k{n}": [{"a": 1, "b": 0}, [1], [n]] for n in range(5)},
        "short": [1] * 5,
        "tags": {"a"},
        "queues": [deque([1]), deque([0])],
    }


def containers(value, depth=0):
    if depth < 6 and (parts := parts_of(value)) is not None:
        yield value
        for part in parts.values():
            yield from containers(part, depth + 1)


def lookalike(value, chance):
    """A value that `==` may not tell from this one, or one that cannot be stored."""
    if type(value) is int:
        return chance.choice([bool(value), float(value), value + 1, value + 1])
    if type(value) is list:
        return chance.choice([tuple(value), list(value), value[::-1], [], {}])
    if type(value) is Decimal:
        return value * Decimal("1.0")
    if type(value) is str:
        return value + chance.choice(["é", "é", "\0", "x" * 600])
    return chance.choice([value, None])


def change(values, chance):
    """Make one change, at any depth. The same `chance` makes the same change to an equal state."""
    found = list(containers(values))
    target = chance.choice(chance.choice([found, [values, *filter(parts_of, values.values())]]))
    steps, how = list(parts_of(target)), chance.randrange(6)
    step = chance.choice(steps) if steps else None
    if isinstance(target, set):
        target.add(chance.choice("abc"))
    elif step is None or isinstance(target, tuple):
        return
    elif fields_of(target) is not None:
        old = getattr(target, step)
        setattr(target, step, lookalike(old, chance) if how else old)
    elif how < 2 or target is values:
        target[step] = lookalike(target[step], chance)
    elif how == 2:
        del target[step]
    elif isinstance(target, dict):
        key = chance.choice([step, steps[-1], type(step)(chance.randrange(20))])
        target[key] = target.pop(step) if how == 3 else target[step]
    elif how == 3 and type(following := chance.choice(found)) is type(target):
        following.insert(0, target.pop())
    else:
        target.insert(chance.choice([step, len(target)]), target[step])


def spelled(value, seen):
    """All that a turn can find out about a value. No container may occur twice."""
    if (parts := parts_of(value)) is None or isinstance(value, set | Enum):
        return type(value), repr(sorted(value) if isinstance(value, set) else value)
    assert value == () or id(value) not in seen
    seen.add(id(value))
    given = sorted(value.model_fields_set) if isinstance(value, BaseModel) else None
    return type(value), given, [(repr(step), spelled(part, seen)) for step, part in parts.items()]


def play(seed):
    """Run random turns on one `State`, and return what each saw and how it ended."""
    chance, history, kept = random.Random(seed), [], []
    state = State(actor_types[Assorted.actor_type], InstanceRow(1))
    state.store(state.encode(assorted()))

    def turn():
        values = state.load()
        history.append(spelled(values, set()))
        if chance.random() < 0.3:
            # As an `on_commit` callback would, which later turns must not affect.
            kept.append(chance.choice(list(containers(values))[1:]))
        for _ in range(chance.randrange(3)):
            change(values, chance)
        try:
            if chance.random() < 0.85:
                state.store(state.encode(values))
        except (InvalidPayload, PayloadTooLarge) as error:
            history.append(repr(error))
        history.append(state.fields_set and loads(state.fields_set)[1])
        history.append(spelled(state.kind.state.decode(state.text)[0], set()))

    for _ in range(25):
        turn()
        if kept and chance.random() < 0.3 and isinstance(outlived := kept[-1], list | dict | set):
            outlived.clear()
    return history, [repr(item) for item in kept if not isinstance(item, set)]


@pytest.mark.parametrize("seed", range(16))
def test_random_turns_see_and_store_what_whole_round_trips_would(
    seed, monkeypatch, actors_settings
):
    actors_settings(MAX_STATE_BYTES=2000)
    monkeypatch.setattr("django_actors.codec.pieces._ELEMENTS_PER_PIECE", 1 + seed % 3)
    monkeypatch.setattr("django_actors.mailbox.state.LARGE_STATE", 10**9)
    whole = play(seed)
    monkeypatch.setattr("django_actors.mailbox.state.LARGE_STATE", 1)
    assert play(seed) == whole


conversions = []
announced = []


@dataclass
class Entry:
    number: int

    def __post_init__(self):
        conversions.append(self.number)


class Ledger(Actor):
    entries: list[Entry] = []

    @operation
    def add(self, count: int = 1) -> None:
        self.entries += [Entry(len(self.entries) + n) for n in range(count)]

    @operation
    def set_first(self, number: Any, refuse: bool = False) -> None:
        self.entries[0].number = number
        if refuse:
            raise Rejected("refused", "Not now.")

    @operation
    def announce_first(self) -> None:
        transaction.on_commit(lambda: announced.append(self.entries[0].number))

    @query
    def first(self, then: int | None = None) -> int:
        number = self.entries[0].number
        self.entries[0].number = number if then is None else then
        return number


@pytest.fixture
def ledger(transactional_db, monkeypatch):
    monkeypatch.setattr("django_actors.mailbox.batch_size.MAX_SECONDS", 60)
    Ledger.ref("l").add(1000)
    conversions.clear()
    announced.clear()
    return Ledger.ref("l")


def test_a_batch_converts_the_unchanged_elements_only_for_its_first_turn(ledger):
    for _ in range(20):
        ledger.add.enqueue()
    drain()
    # The first turn decodes them, and reads its own encoding back.
    assert len(conversions) == 2 * 1000 + 2 * 20
    assert [entry.number for entry in ledger.snapshot().entries] == list(range(1020))


def test_a_rejection_or_a_query_leaves_no_trace_and_a_callback_sees_its_own_turn(ledger):
    ledger.set_first.enqueue(1)
    ledger.set_first.enqueue(2, refuse=True)
    ledger.announce_first.enqueue()
    ledger.set_first.enqueue(3)
    seen = ledger.first.enqueue()
    changing = ledger.first.enqueue(then=4)
    drain()
    assert (announced, seen.outcome().result, ledger.first()) == ([1], 3, 3)
    assert changing.outcome().error.name == "QueryMutatedState"


def test_the_turn_that_spoils_an_element_fails_although_the_next_would_mend_it(ledger):
    sent = [ledger.set_first.enqueue(number) for number in (1, True, 1)]
    drain()
    assert [each.outcome().status for each in sent] == ["completed", "dead", "completed"]
    assert "entries[0].number is bool True" in sent[1].outcome().error.message


def within_limit(numbers, info: ValidationInfo):
    assert len(numbers) <= info.data.get("limit", len(numbers))
    return numbers


class Limited(Actor):
    limit: int = 3000
    numbers: Annotated[list[int], AfterValidator(within_limit)] = []

    @operation
    def fill(self, limit: int) -> None:
        self.numbers, self.limit = self.numbers or list(range(2000)), limit


def test_a_validator_that_reads_another_field_sees_each_change(transactional_db):
    sent = [Limited.ref("l").fill.enqueue(limit) for limit in (3000, 2500, 2000, 1999)]
    drain()
    assert [each.outcome().status for each in sent] == ["completed"] * 3 + ["dead"]


def test_a_batch_goes_on_after_a_first_conversion_that_outlasts_its_usual_time(ledger, monkeypatch):
    def convert_slowly(entry):
        conversions.append(entry.number)
        time.sleep(0.03 if entry.number == 0 else 0)

    monkeypatch.setattr("django_actors.mailbox.batch_size.MAX_SECONDS", 0.001)
    monkeypatch.setattr(Entry, "__post_init__", convert_slowly)
    for _ in range(10):
        ledger.add.enqueue()
    drain()
    # With a batch for each turn, it would be converted 20 times.
    assert conversions.count(0) <= 10


class PiecedProfile(Actor):
    visits: int = 0
    biography: str = ""

    @operation
    def visit(self) -> None:
        self.visits, self.biography = self.visits + 1, "x" * 50_000


def test_a_long_text_among_few_values_is_not_worth_converting_in_pieces(transactional_db):
    PiecedProfile.ref("p").visit()
    with mock.patch.object(FieldsCodec, "round_trip_one") as converts_one_field:
        PiecedProfile.ref("p").visit()
    assert (converts_one_field.call_count, PiecedProfile.ref("p").snapshot().visits) == (0, 2)
