"""A project's execute wrappers work as Django documents, though statements share round trips."""

from contextlib import ExitStack, nullcontext, suppress
from uuid import uuid4

import pytest
from django.db import DatabaseError, IntegrityError, connection, transaction

from django_actors import bulk
from django_actors.db import database
from django_actors.exceptions import MessageFailed, MessagePruned
from django_actors.models import Message
from tests.actors.connections import elsewhere
from tests.databases.test_aborts import sql
from tests.databases.test_round_trips import not_with_psycopg2, round_trips
from tests.harness.redirection import redirected
from tests.testapp.actors import Cart
from tests.testapp.models import Note

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.databases("postgres", "mariadb", "mysql"),
]

CART = Cart.ref("c")


class Refused(Exception):
    pass


@pytest.fixture(autouse=True)
def _existing_cart(transactional_db):
    CART.add("tea")


def call(key="k"):
    return CART.add.using(idempotency_key=key)("tea")


def enqueue(key="e"):
    return CART.add.using(idempotency_key=key).enqueue("tea")


def observing(execute, *statement):
    return execute(*statement)


def commenting(execute, text, *rest):
    """As sqlcommenter and OpenTelemetry do."""
    return execute(f"{text} /*route='a%%2Fb'*/", *rest)


def commenting_to_the_end_of_the_line(execute, text, *rest):
    return execute(f"{text} -- a view", *rest)


def prefixing(execute, text, params, many, context):
    """As django-pghistory does."""
    result = execute(f"SELECT 'context'; {text}", params, many, context)
    context["cursor"].nextset()
    return result


def explaining(execute, text, params, many, context):
    if text.startswith("UPDATE"):
        execute(f"EXPLAIN {text}", params, many, context)
        assert context["cursor"].fetchall()
    return execute(text, params, many, context)


def querying_first(execute, text, params, many, context):
    if text != "SELECT 'own'":
        context["cursor"].execute("SELECT 'own'")
    return execute(text, params, many, context)


def querying_afterwards(execute, text, *rest):
    result = execute(text, *rest)
    if text != "SELECT 'own'":
        assert list(sql("SELECT 'own'")) == [("own",)]
    return result


@pytest.mark.parametrize(
    "wrapper",
    [
        commenting,
        commenting_to_the_end_of_the_line,
        pytest.param(prefixing, marks=not_with_psycopg2),
        explaining,
        querying_first,
        querying_afterwards,
    ],
)
def test_a_wrapper_may_change_statements_and_run_its_own(wrapper):
    with connection.execute_wrapper(wrapper):
        assert [call(), call()] == [2, 2]
        assert enqueue().request_id == enqueue().request_id
        assert call("later") == 4
    assert Message.objects.count() == 4


@not_with_psycopg2
def test_a_wrapper_sees_each_statement_alone_and_never_as_a_prepared_one():
    seen = []

    def note(execute, text, *rest):
        seen.append(text)
        return execute(text, *rest)

    with connection.execute_wrapper(note):
        for key in range(12):
            seen.clear()
            call(key)

    assert [text.split()[0] for text in seen if "django_actors_" in text][-3:] == [
        "SET" if "SET STATEMENT" in seen[0] else "SELECT",
        "UPDATE",
        "INSERT",
    ]
    assert not [text for text in seen if ";" in text]
    if connection.vendor == "postgresql":
        assert sql("SELECT SUM(generic_plans + custom_plans) FROM pg_prepared_statements")[0][0]


@pytest.mark.parametrize("wrapper", [observing, commenting])
@not_with_psycopg2
def test_a_wrapper_costs_a_call_no_round_trip_but_the_commits(wrapper):
    with connection.execute_wrapper(wrapper):
        sent = round_trips(call)
    assert len([text for text in sent if not text.startswith("COMMIT")]) == 2
    assert ("route=" in sent[1]) == (wrapper is commenting)


def test_a_long_round_trip_passes_through_many_wrappers():
    with ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(connection.execute_wrapper(observing))
        results = database().execute_together(*[("SELECT %s", [n]) for n in range(250)])
    assert [number for [(number,)] in results] == list(range(250))


@not_with_psycopg2
def test_bulk_does_not_split_a_calls_round_trips():
    with bulk():
        assert len([text for text in round_trips(call) if "django_actors_" in text]) == 2


@pytest.mark.parametrize("send", [call, enqueue])
def test_a_statement_that_a_wrapper_refuses_stores_nothing(send):
    def refuse_inserts(execute, text, *rest):
        if "INSERT" in text:
            raise Refused
        return execute(text, *rest)

    with connection.execute_wrapper(refuse_inserts), pytest.raises(Refused):
        send()
    assert (CART.count(), Message.objects.count()) == (1, 1)


def test_what_a_wrapper_does_after_a_statement_is_part_of_the_calls_transaction():
    def audit_and_refuse(execute, text, *rest):
        execute(text, *rest)
        if text.startswith("INSERT INTO django_actors_"):
            Note.objects.create(text="audit")
            raise Refused

    with connection.execute_wrapper(audit_and_refuse), pytest.raises(Refused):
        call()
    assert (Note.objects.count(), Message.objects.count()) == (0, 1)


@not_with_psycopg2
def test_a_wrapper_sees_the_error_of_a_later_statement_and_cannot_hide_it():
    errors = []

    def spoil_and_hide(execute, text, params, *rest):
        if text.startswith("INSERT INTO django_actors_"):
            params = [taken, *params[1:]]
        with suppress(IntegrityError):
            try:
                execute(text, params, *rest)
            except IntegrityError:
                errors.append(text)
                raise

    taken = Message.objects.get().request_id.hex
    with connection.execute_wrapper(spoil_and_hide), pytest.raises((IntegrityError, MessageFailed)):
        CART.add("tea")
    assert errors[0].startswith("INSERT")
    assert CART.count() == 1


@pytest.mark.parametrize("own_query", ["before", "in place of"])
def test_a_wrapper_that_ignores_its_own_errors_cannot_hide_an_earlier_statements(own_query):
    def spoil_and_explain(execute, text, params, many, context):
        if text.startswith("UPDATE django_actors_instance"):
            params = ["not a time", *params[1:]]
        elif text.startswith("INSERT INTO django_actors_"):
            with suppress(DatabaseError):
                if own_query == "before":
                    sql("SELECT 'own'")
                else:
                    execute(f"EXPLAIN {text}", params, many, context)
        return execute(text, params, many, context)

    with (
        connection.execute_wrapper(spoil_and_explain),
        pytest.raises((DatabaseError, MessageFailed)),
    ):
        call()
    assert Message.objects.filter(status="completed").count() == CART.count() == 1


def auditing_in_a_transaction(execute, text, *rest):
    if "django_actors_" in text:
        Note.objects.bulk_create([Note(text=uuid4().hex)])
    return execute(text, *rest)


def enclosing_in_a_transaction(execute, text, *rest):
    with transaction.atomic() if "django_actors_" in text else nullcontext():
        return execute(text, *rest)


@pytest.mark.parametrize("wrapper", [auditing_in_a_transaction, enclosing_in_a_transaction])
def test_a_wrappers_own_transaction_commits_no_part_of_an_enqueue(wrapper):
    def look_from_elsewhere(execute, *statement):
        seen.append(elsewhere(Message.objects.count))
        return execute(*statement)

    seen = []
    call("pruned")
    Message.objects.all().delete()
    with connection.execute_wrapper(wrapper):
        with connection.execute_wrapper(look_from_elsewhere), pytest.raises(MessagePruned):
            enqueue("pruned")
        assert not any(seen)
        assert enqueue().request_id == Message.objects.get().request_id


def test_a_wrapper_may_use_transactions_on_a_connection_with_a_workers_time_out(monkeypatch):
    def audit(execute, text, *rest):
        if "time" in text:
            with transaction.atomic():
                Note.objects.create(text=uuid4().hex)
        return execute(text, *rest)

    monkeypatch.setattr(database(), "idle_timeout", 60)
    with redirected(), connection.execute_wrapper(audit), database().transaction():
        Note.objects.create(text="own")
    assert Note.objects.filter(text="own").exists()
