"""On a server, BEGIN and COMMIT travel with other statements. A project must not notice."""

from contextlib import nullcontext

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import Actor, operation
from django_actors.db import database
from django_actors.exceptions import MessageFailed, MessagePruned
from django_actors.mailbox import start_markers
from django_actors.models import Instance, Message
from tests.actors.connections import elsewhere
from tests.actors.scripted import Scripted, step
from tests.databases.test_aborts import sql
from tests.harness.redirection import redirected
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")
on_postgres = pytest.mark.databases("postgres")
on_innodb = pytest.mark.databases("mariadb", "mysql")
not_with_psycopg2 = pytest.mark.skipif(
    connection.Database.__name__ == "psycopg2", reason="psycopg 2 reads one result at a time"
)


class Stocktaker(Actor):
    @operation
    def walk(self) -> list[str]:
        return [note.text for note in Note.objects.select_for_update().iterator()]


def round_trips(work):
    with CaptureQueriesContext(connection) as captured:
        work()
    # Django logs a BEGIN and a COMMIT of its own, for which the driver sends nothing.
    sent = [query["sql"] for query in captured if query["sql"] not in ("BEGIN", "COMMIT")]
    return [text for text in sent if not text.startswith("NOTIFY")]


@on_servers
@pytest.mark.parametrize("key", [None, "k"])
@not_with_psycopg2
def test_a_call_on_an_idle_actor_is_two_round_trips(key):
    cart = Cart.ref("c")
    cart.add.using(idempotency_key="earlier")("tea")
    first, last = round_trips(lambda: cart.add.using(idempotency_key=key)("tea"))
    assert first.startswith(("BEGIN", "SET autocommit = 0"))
    assert "; COMMIT" in last


@on_innodb
def test_django_adds_no_statements_of_its_own_to_a_call():
    def counts():
        return dict(
            sql("SHOW SESSION STATUS WHERE Variable_name IN ('Com_commit', 'Com_set_option')")
        )

    Cart.ref("c").add("tea")
    before = counts()
    Cart.ref("c").add("tea")
    added = {name: int(count) - int(before[name]) for name, count in counts().items()}
    assert added == {"Com_commit": 1, "Com_set_option": 2}
    assert sql("SELECT @@autocommit") == ((1,),)


@on_servers
def test_a_callbacks_own_transaction_commits():
    def callback():
        with transaction.atomic():
            Note.objects.create(text="callback")

    Scripted.ref("s").run(step(lambda actor: transaction.on_commit(callback)))
    assert elsewhere(Note.objects.count) == 1


@on_servers
def test_a_call_with_a_large_state_commits_as_any_other():
    assert Journal.ref("j").write.using(idempotency_key="k")("x" * 300_000) == 1
    assert elsewhere(Message.objects.count) == 1


@on_innodb
def test_a_connection_that_takes_one_statement_at_a_time_only_needs_more_round_trips():
    add = Cart.ref("c").add
    with redirected(OPTIONS={**connection.settings_dict["OPTIONS"], "multi_statements": False}):
        add.using(idempotency_key="e").enqueue("tea")
        assert not [text for text in round_trips(lambda: add("tea")) if ";" in text]
    assert add("tea") == 3


@on_servers
@pytest.mark.parametrize("key", [None, "k"])
@not_with_psycopg2
def test_an_enqueue_is_one(key):
    Cart.ref("c").add("tea")
    add = Cart.ref("c").add.using(idempotency_key=key)
    assert len(round_trips(lambda: add.enqueue("tea"))) == 1


@on_servers
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_used_key_stores_nothing_and_leaves_the_transaction_as_it_was(in_transaction):
    add = Cart.ref("c").add
    add.using(idempotency_key="pruned")("tea")
    Message.objects.all().delete()
    first = add.using(idempotency_key="pending").enqueue("tea")

    with transaction.atomic() if in_transaction else nullcontext():
        Note.objects.create(text="before")
        assert add.using(idempotency_key="pending").enqueue("tea").request_id == first.request_id
        with pytest.raises(MessagePruned):
            add.using(idempotency_key="pruned").enqueue("tea")
        Note.objects.create(text="after")

    assert elsewhere(lambda: (Note.objects.count(), Message.objects.count())) == (2, 1)


@on_servers
@not_with_psycopg2
def test_a_turns_savepoint_costs_none():
    fail = Journal.ref("j").fail
    fail("first", times=0)
    assert len(round_trips(lambda: fail("second", times=0))) == 3


@on_servers
@pytest.mark.parametrize("earlier", ["no actor", "no mail", "mail"])
def test_a_savepoint_that_was_made_ahead_undoes_only_its_turn(earlier):
    Journal.ref("other").fail("other", times=0)
    journal, kept = Journal.ref("j"), []
    if earlier != "no actor":
        journal.fail("called", times=0)
        kept.append("called")
    if earlier == "mail":
        journal.fail.enqueue("mail", times=0)
        kept.append("mail")
    with pytest.raises(MessageFailed):
        journal.fail.using(idempotency_key="k")("undone")
    assert journal.snapshot().entries == kept
    assert sorted(Note.objects.values_list("text", flat=True)) == sorted(["other", *kept])
    assert Instance.objects.get(actor_id="j").remembered_keys[0]["key"] == "k"


@on_postgres
def test_a_turn_that_ends_the_transaction_itself_fails():
    def commit(actor):
        actor.entries.append("unlocked")
        sql("COMMIT")

    scripted = Scripted.ref("s")
    scripted.write("first")
    for _ in range(2):
        with pytest.raises(MessageFailed):
            scripted.run(step(commit))
    assert scripted.snapshot().entries == ["first"]


@on_postgres
def test_marks_do_not_keep_a_callers_transaction_from_waiting_for_the_disk():
    cart = Cart.ref("c")
    with transaction.atomic():
        cart.add.enqueue("tea")
        assert start_markers.mark_actors(database(), [cart.actor_address], "worker").markers
        assert sql("SHOW synchronous_commit") == [("on",)]


@on_postgres
def test_a_turn_can_lock_rows_through_a_server_side_cursor():
    Note.objects.create(text="tea")
    assert Stocktaker.ref("s").walk() == ["tea"]


@on_servers
def test_a_call_joins_the_transaction_of_a_caller_that_turned_autocommit_off():
    cart = Cart.ref("c")
    transaction.set_autocommit(False)
    try:
        assert cart.add("tea") == 1
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert not cart.exists()


@on_postgres
@not_with_psycopg2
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


@on_innodb
@pytest.mark.parametrize(
    "setting", ["completion_type = 'CHAIN'", "sql_mode = ''", "sql_mode = 'ANSI,TRADITIONAL'"]
)
def test_a_sessions_settings_change_nothing_about_keys_or_later_writes(setting):
    add = Cart.ref("c").add.using(idempotency_key="%s'; --")
    with redirected():
        sql(f"SET {setting}")
        request_id = add.enqueue("100%'; --").request_id
        Note.objects.create(text="later")
        assert elsewhere(Note.objects.count) == 1
        assert add.enqueue("100%'; --").request_id == request_id
        Note.objects.create(text="last")
        assert elsewhere(Note.objects.count) == 2
