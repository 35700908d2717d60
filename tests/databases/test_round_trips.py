"""On PostgreSQL, BEGIN and COMMIT travel with other statements. A project must not notice."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import Actor, operation
from tests.testapp.actors import Cart
from tests.testapp.models import Note

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.databases("postgres")]


class Stocktaker(Actor):
    @operation
    def walk(self) -> list[str]:
        return [note.text for note in Note.objects.select_for_update().iterator()]


def test_a_call_on_an_idle_actor_is_two_round_trips():
    cart = Cart.ref("c")
    cart.add("tea")
    with CaptureQueriesContext(connection) as captured:
        cart.add("tea")
    # Django logs a BEGIN and a COMMIT of its own, for which the driver sends nothing.
    first, last = (query["sql"] for query in captured if query["sql"] not in ("BEGIN", "COMMIT"))
    assert first.startswith("BEGIN")
    assert last.endswith("COMMIT")


def test_a_turn_can_lock_rows_through_a_server_side_cursor():
    Note.objects.create(text="tea")
    assert Stocktaker.ref("s").walk() == ["tea"]


def test_a_call_joins_the_transaction_of_a_caller_that_turned_autocommit_off():
    cart = Cart.ref("c")
    transaction.set_autocommit(False)
    try:
        assert cart.add("tea") == 1
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert not cart.exists()


def test_an_execute_wrapper_may_send_a_statement_of_its_own_first():
    def with_context(execute, sql, params, many, context):
        result = execute(f"SET application_name = 'shop'; {sql}", params, many, context)
        while context["cursor"].nextset():
            pass
        return result

    cart = Cart.ref("c")
    cart.add("tea")
    with connection.execute_wrapper(with_context):
        assert cart.add("tea") == 2
