"""Ways to write an actor class: abstract ones, hooks, decorators, and common slips."""

import importlib
import inspect
import sys
import typing
from decimal import Decimal
from functools import wraps
from typing import ClassVar

import pytest
from django.core import checks
from django.db import transaction

from django_actors import Actor, operation, outbox, query, registry
from django_actors.exceptions import MessageFailed, Rejected, Unauthorized
from django_actors.testing import drain
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _forget_what_a_test_defines():
    before = [(found, dict(found)) for found in (registry.actor_types, registry.channels)]
    yield
    for found, saved in before:
        found.clear()
        found.update(saved)


def warnings_on(cls):
    found = checks.run_checks(tags=["django_actors"])
    return [f"{each.id} {each.msg} {each.hint}" for each in found if each.obj is cls]


class Listed(Actor):
    actor_abstract = True

    title: str = ""

    @operation
    def rename(self, title: str, refuse: bool = False) -> None:
        self.title = title
        if refuse:
            raise Rejected("no", "No.")

    @query
    def read(self) -> str:
        return self.title


def test_an_abstract_class_is_no_actor_type_but_its_subclasses_are():
    class Book(Listed):
        pass

    class Series(Book):
        actor_abstract = True

    Book.ref("b").rename("Emma")
    assert (Book.ref("b").read(), Book.actor_abstract) == ("Emma", False)
    assert not {"Listed", "Series"} & set(registry.actor_types)
    for abstract in Listed, Series:
        with pytest.raises(TypeError, match=f"{abstract.__name__} is abstract"):
            abstract.ref("b")


def test_before_save_runs_in_each_operation_that_succeeds_and_may_change_state():
    class Book(Listed):
        def actor_before_save(self):
            self.title = self.title.strip()
            Note.objects.create(text=self.title)

    book = Book.ref("b")
    book.rename.enqueue(" a ")
    book.rename.enqueue("refused", refuse=True)
    book.rename("b")
    with pytest.raises(MessageFailed, match="IntegrityError"):
        book.rename("a")

    assert book.read() == "b"
    assert sorted(Note.objects.values_list("text", flat=True)) == ["a", "b"]


@pytest.mark.parametrize("decorate", [classmethod, lambda function: function])
def test_by_actor_asks_the_class_and_refuses_for_one_that_does_not_say(actors_settings, decorate):
    class Owned(Listed):
        @decorate
        def actor_authorize(cls, request):  # noqa: N805
            assert cls is Owned
            return request.context == request.actor_id or "truthy"

    class Silent(Listed):
        pass

    hooks = ("AUTHORIZE_MESSAGE", "AUTHORIZE_QUERY", "AUTHORIZE_DESTROY")
    actors_settings(**dict.fromkeys(hooks, "django_actors.authorization.by_actor"))
    for cls, context in (Owned, "eve"), (Silent, "ada"):
        refused = cls.ref("ada", authorization_context=context)
        for action in lambda r=refused: r.rename("x"), refused.read, refused.destroy:
            with pytest.raises(Unauthorized, match=rf"{cls.__name__}\.actor_authorize\(\)"):
                action()
    own = Owned.ref("ada", authorization_context="ada")
    assert (own.rename("x"), own.read(), own.destroy()) == (None, "x", True)


def with_signature_alone(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    wrapper.__signature__ = inspect.signature(function)
    return wrapper


def test_hints_survive_bare_generics_and_a_decorator_that_passes_on_only_the_signature():
    class Till(Actor):
        total: Decimal = Decimal(0)

        @operation
        def take(self, things: typing.Dict, more: typing.List | None = None) -> int:  # noqa: UP006
            return len(things)

        @operation
        @with_signature_alone
        def add(self, amount: "Decimal", again: bool = False) -> Decimal:
            self.total += amount
            if again:
                self.remind(self.add, after=0)(amount)
            return self.total

    till = Till.ref("t")
    assert (till.take({"a": 1}), till.add(Decimal("1.50"), again=True)) == (1, Decimal("1.50"))
    drain()
    assert till.snapshot().total == 3


def test_a_mutable_attribute_with_no_annotation_is_warned_of():
    class Basket(Actor):
        items = []
        kept: list[str] = []
        known: ClassVar[dict] = {}
        PRICES = {}
        unit = "kg"

    [warning] = warnings_on(Basket)
    assert "W003 Basket.items has no annotation" in warning
    assert "`items: list = ...`" in warning


def opaque(function):
    def wrapper(*args):
        return function(*args)

    return wrapper


def logged(function):
    return wraps(function)(opaque(function))


@pytest.mark.parametrize("decorator", [logged, opaque, transaction.atomic, staticmethod])
def test_a_decorator_above_operation_is_named_by_a_check_and_by_a_call(decorator):
    class Door(Actor):
        @decorator
        @operation
        def open(self) -> None: ...

        @operation
        @logged
        def close(self) -> None: ...

    [warning] = warnings_on(Door)
    assert "Door.open has a decorator above @operation" in warning
    with pytest.raises(AttributeError, match="Put @operation on top"):
        Door.ref("d").open()
    Door.ref("d").close()


def test_a_decorator_of_the_class_that_wraps_its_methods_passes_over_operations():
    def traced(cls):
        for name, value in vars(cls).items():
            if callable(value):
                setattr(cls, name, logged(value))
        return cls

    @traced
    class Door(Actor):
        @operation
        def open(self, wide: bool) -> bool:
            return wide

    assert Door.ref("d").open(wide=True)


def test_an_override_without_its_decorator_is_named_by_a_check_and_by_a_call():
    class Book(Listed):
        rename = None

        def read(self):
            return "overridden"

    [warning] = warnings_on(Book)
    assert "Book.read overrides Listed.read without @query" in warning
    with pytest.raises(AttributeError, match="Put @query on it too"):
        Book.ref("b").read()


def test_enqueue_on_self_says_how_to_send_to_oneself():
    class Book(Listed):
        @operation
        def wrongly(self) -> None:
            self.rename.enqueue("x")

        @operation
        def rightly(self) -> None:
            self.ref(self.actor_id).rename.enqueue("x")

    with pytest.raises(MessageFailed, match=r"self\.ref\(self\.actor_id\)\.rename\.enqueue"):
        Book.ref("b").wrongly()
    Book.ref("b").rightly()
    assert Book.ref("b").read() == "x"


MODULE = """
from django_actors import Actor, operation, outbox

class Reloaded(Actor):
    @operation
    def version(self) -> str:
        return {0!r}

@outbox.channel("reloaded")
def send(delivery):
    return {0!r}

outbox.channel("reloaded too")(str)
"""


def test_a_module_can_be_reloaded_but_not_define_a_name_twice(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("reloaded_actors"))
    (source := tmp_path / "reloaded_actors.py").write_text(MODULE.format("one"))
    module = importlib.import_module("reloaded_actors")
    source.write_text(MODULE.format("another"))
    importlib.reload(module)

    delivery = outbox.enqueue("reloaded")
    drain()
    delivery.refresh_from_db()
    assert (module.Reloaded.ref(1).version(), delivery.result) == ("another", "another")
    source.write_text(MODULE.format("twice") * 2)
    with pytest.raises(TypeError, match="is already"):
        importlib.reload(module)


@pytest.mark.django_db(transaction=True)
def test_a_worker_names_a_type_that_it_has_not_imported(spawn):
    class Unimported(Listed):
        pass

    Unimported.ref("u").rename.enqueue("x")
    child = spawn("actors_worker", "--burst")

    assert child.wait() == 0
    assert child.output.count("'Unimported' are left for another process") == 1
    assert "actors.py" in child.output
