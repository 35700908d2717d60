from typing import ClassVar

import pytest

from django_actors import Actor, operation, query
from django_actors.exceptions import MessageFailed
from django_actors.models import Instance, Message
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Cart

LIBRARY_NAMES = [
    *["ref", "snapshot", "exists", "destroy", "find_by", "remind", "cancel_reminder"],
    *["asnapshot", "aexists", "adestroy", "afind_by", "current_message", "migrate_state"],
    *["actor_id", "actor_type", "actor_later", "state_version", "max_attempts"],
    "max_mailbox_length",
]


def define(name, **members):
    return type(name, (Actor,), {"__module__": __name__, **members})


@pytest.mark.parametrize("name", LIBRARY_NAMES)
def test_a_field_or_operation_may_not_take_one_of_the_librarys_names(name):
    with pytest.raises(TypeError, match=name):
        define("DefinesField", __annotations__={name: str}, **{name: "x"})
    with pytest.raises(TypeError, match=name):
        define("DefinesOperation", **{name: operation(lambda self: None)})


@pytest.mark.django_db
def test_names_that_only_resemble_the_librarys_are_free():
    class Resembling(Actor):
        state: str = "new"
        actor: str = "Ada"

        @operation
        def enqueue(self, timeout: int, idempotency_key: str) -> str:
            return f"{self.state} {self.actor} {timeout} {idempotency_key}"

    handle = Resembling.ref(1).enqueue
    assert handle.using(timeout=2)(timeout=7, idempotency_key="k") == "new Ada 7 k"
    assert Message.objects.get().idempotency_key is None


def test_a_type_name_is_taken_once_and_a_refused_class_takes_none():
    with pytest.raises(TypeError, match="default"):
        define("DefinedOnce", __annotations__={"count": int})
    assert define("DefinedOnce").actor_type == "DefinedOnce"
    with pytest.raises(TypeError, match="DefinedOnce"):
        define("DefinedOnce")
    with pytest.raises(TypeError, match="DefinedOnce"):
        define("DefinedTwice", actor_type="DefinedOnce")


@pytest.mark.parametrize("name", ["", "x" * 101, "Café", "a\nb", 7])
def test_a_type_name_is_1_to_100_ascii_characters(name):
    with pytest.raises(TypeError, match="actor_type"):
        define("BadlyNamed", actor_type=name)


@pytest.mark.django_db
def test_actor_type_is_the_stored_name():
    name = "shop.cart/".ljust(100, "x")
    define("Renamed", actor_type=name, touch=operation(lambda self: None)).ref(1).touch()
    assert Instance.objects.get().actor_type == Message.objects.get().actor_type == name


@pytest.mark.parametrize("option", ["max_attempts", "max_mailbox_length", "state_version"])
@pytest.mark.parametrize("value", [0, "3", True])
def test_a_numeric_option_must_be_a_positive_integer(option, value):
    with pytest.raises(ValueError, match=option):
        define("BadOption", **{option: value})


async def coroutine(self): ...
def generator(self):
    yield


@pytest.mark.parametrize(
    "function", [coroutine, generator, lambda self, *a: 0, lambda self, **k: 0, lambda s, a, /: 0]
)
def test_an_operation_that_could_not_be_stored_or_run_as_a_turn_is_refused(function):
    with pytest.raises(TypeError, match=r"BadSignature\.go"):
        define("BadSignature", go=operation(function))


@pytest.mark.django_db
def test_a_subclass_inherits_fields_and_operations_and_is_another_actor():
    class DoublingCart(Cart):
        factor: ClassVar[int] = 2

        @operation
        def add(self, sku: str, quantity: int = 1) -> int:
            return super().add(sku, quantity * self.factor)

        @query
        def twice(self) -> int:
            return self.count() * 2

    assert DoublingCart.ref("c").add("tea") == 2
    assert DoublingCart.ref("c").twice() == 4
    assert not Cart.ref("c").exists()
    assert list(Instance.objects.get().state) == ["items", "total"]


@pytest.mark.django_db
def test_a_default_is_copied_for_each_actor():
    Cart.ref("a").add("tea")
    Cart.ref("b").snapshot().items["jam"] = 1
    assert Cart.ref("b").snapshot().items == Cart.items == {}


@pytest.mark.django_db
def test_setting_an_undeclared_attribute_is_an_error():
    actor = Scripted.ref("s")
    actor.run(step(lambda self: setattr(self, "entries", ["kept"])))
    with pytest.raises(MessageFailed, match="entrise"):
        actor.run(step(lambda self: setattr(self, "entrise", [])))
    assert actor.snapshot().entries == ["kept"]


def test_making_a_reference_needs_no_database():
    assert Cart.ref("c").add.using(idempotency_key="k") is not None
    with pytest.raises(AttributeError, match="ad'"):
        Cart.ref("c").ad("tea")
