"""Once the server has undone a transaction, nobody is told that its work was stored."""

import ast
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated

import pytest
from django.db import Error, IntegrityError, OperationalError, connection, transaction
from pydantic import AfterValidator, SecretStr

import django_actors
from django_actors import Actor, bulk, operation, outbox
from django_actors.exceptions import InvalidPayload, MessageFailed
from django_actors.models import Delivery, Message
from django_actors.registry import actor_types
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.usefixtures("transactional_db")
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")
on_innodb = pytest.mark.databases("mariadb", "mysql")


def sql(text):
    with connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def aborting(is_chosen, error=(1213, "Deadlock found")):
    """Undo the transaction under one statement: as Galera does, or by ending the session."""
    struck = []

    def strike(execute, text, *rest):
        if not struck and connection.in_atomic_block and is_chosen(text):
            struck.append(text)
            if connection.vendor == "mysql":
                with connection.wrap_database_errors:
                    connection.connection.rollback()
                    raise connection.Database.OperationalError(*error)
            with connection.wrap_database_errors:
                connection.connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return execute(text, *rest)

    with connection.execute_wrapper(strike):
        yield struck


def first_call(name):
    Journal.ref(name).write("a")


def resend(name):
    for _ in range(2):
        Journal.ref(name).write.using(idempotency_key="k")("a")


def cancel_twice(name):
    sent = Journal.ref(name).write.enqueue("a")
    sent.cancel()
    sent.cancel()


def destroy_nothing(name):
    Journal.ref(f"no {name}").destroy()
    first_call(name)


def hold_and_call(name):
    with django_actors.atomic(Journal.ref(name)):
        first_call(name)


def enqueue_in_bulk(name):
    with bulk():
        Journal.ref(name).write.enqueue("a")
        outbox.enqueue("echo", idempotency_key=name)


@on_servers
@pytest.mark.parametrize(
    "work", [first_call, resend, cancel_twice, destroy_nothing, hold_and_call, enqueue_in_bulk]
)
def test_whichever_statement_hears_of_it_the_callers_block_raises(work):
    for nth in count():
        name, seen, raised = f"n{nth}", count(), False
        try:
            with transaction.atomic():
                Note.objects.create(text=name)
                with aborting(lambda _, nth=nth, seen=seen: next(seen) == nth) as struck:
                    work(name)
        except Error:
            raised = True
        connection.close()

        assert raised == bool(struck), struck
        assert Note.objects.filter(text=name).exists() != raised
        assert Message.objects.filter(actor_id=name).exists() != raised
        if not struck:
            return


@on_servers
def test_whichever_statement_hears_of_it_a_first_call_commits_once():
    for nth in count():
        journal, seen = Journal.ref(f"n{nth}"), count()
        with aborting(lambda _, nth=nth, seen=seen: next(seen) == nth) as struck:
            assert journal.write("a") == 1

        assert journal.snapshot().entries == ["a"], struck
        if not struck:
            return


@on_innodb
@pytest.mark.parametrize("clean_up", ["RELEASE_LOCK", "= @django_actors_wait", "INSERT"])
def test_named_locks_and_time_outs_are_still_given_back(clean_up):
    usual, names = sql("SELECT @@innodb_lock_wait_timeout"), []

    def note_names(execute, text, params, *rest):
        names.extend(params[-1:] if "GET_LOCK" in text else ())
        return execute(text, params, *rest)

    with (
        connection.execute_wrapper(note_names),
        pytest.raises(OperationalError, match="1213"),
        transaction.atomic(),
        aborting(lambda text: clean_up in text),
    ):
        first_call("j")

    assert sql("SELECT @@innodb_lock_wait_timeout") == usual
    assert [sql(f"SELECT IS_FREE_LOCK('{name}')") for name in names] == [((1,),)]


@on_innodb
@pytest.mark.parametrize("then", ["returns", "writes", "raises"])
def test_a_turn_that_catches_it_runs_again_and_spends_no_attempt(then):
    def turn(actor):
        actor.entries.append("a")
        Note.objects.create(text="before")
        try:
            sql("SELECT 'doomed'")
        except OperationalError:
            if then == "raises":
                raise ValueError from None
        if then == "writes":
            Note.objects.create(text="after")

    with aborting(lambda text: "doomed" in text):
        Scripted.ref("s").run.using(max_attempts=1)(step(turn))

    assert Scripted.ref("s").snapshot().entries == ["a"]
    assert Note.objects.count() == 1 + (then == "writes")


@pytest.mark.databases("sqlite")
def test_a_turn_that_catches_sqlites_rollback_writes_nothing_outside_it():
    taken = Note.objects.create(text="taken")

    def turn(actor):
        with suppress(IntegrityError):
            sql(f"INSERT OR ROLLBACK INTO {Note._meta.db_table} (text) VALUES ('taken')")
        Note.objects.create(text="after")

    with pytest.raises(MessageFailed, match="IntegrityError"):
        Scripted.ref("s").run.using(max_attempts=1)(step(turn))
    assert list(Note.objects.all()) == [taken]


def test_an_error_that_spares_the_transaction_may_be_caught():
    Note.objects.create(text="taken")

    def turn(actor):
        with suppress(IntegrityError), transaction.atomic():
            Note.objects.create(text="taken")
        Note.objects.create(text="after")

    Scripted.ref("s").run(step(turn))
    assert Note.objects.count() == 2


@on_servers
def test_a_block_of_the_librarys_does_not_end_well_after_its_own_code_caught_it():
    def block():
        with bulk():
            outbox.enqueue("echo", idempotency_key="k")
            with suppress(Error):
                sql("SELECT 'doomed'" if connection.vendor == "mysql" else "SELECT 1 / 0")

    with aborting(lambda text: "doomed" in text), pytest.raises(Error):
        block()
    assert not Delivery.objects.exists()


@on_innodb
def test_nor_after_innodb_ran_out_of_room_for_locks():
    def block():
        with django_actors.atomic(Journal.ref("j")):
            first_call("j")
            with suppress(Error):
                sql("SELECT 'doomed'")

    full = 1206, "The total number of locks exceeds the lock table size"
    with aborting(lambda text: "doomed" in text, full), pytest.raises(Error, match="1206"):
        block()


def _run_as_sql(text):
    sql(text)
    return text


@pytest.fixture
def validated():
    """Registered only for the test, since its secret would have the system checks warn."""
    checked = Annotated[str, AfterValidator(_run_as_sql)]

    class SqlValidated(Actor):
        @operation
        def take(self, text: checked) -> None:
            pass

        @operation
        def keep(self, text: checked, token: SecretStr | None = None) -> None:
            pass

    yield SqlValidated.ref("v")
    del actor_types["SqlValidated"]


@on_servers
@pytest.mark.parametrize("name", ["take", "keep"])
def test_a_send_does_not_hide_that_its_validator_lost_the_transaction(validated, name):
    send = getattr(validated, name).enqueue

    with (
        pytest.raises(OperationalError),
        transaction.atomic(),
        aborting(lambda text: "doomed" in text),
    ):
        send("SELECT 'doomed'")
    connection.close()
    assert not Message.objects.exists()


@on_servers
def test_a_validators_other_errors_are_the_values_fault(validated):
    with pytest.raises(InvalidPayload, match="ProgrammingError"):
        validated.take.enqueue("no SQL")


def hook_with_sql(request):
    return bool(sql("SELECT 'doomed'"))


@on_servers
def test_a_lookup_does_not_hide_that_its_hook_lost_the_transaction(actors_settings):
    sent = Journal.ref("j").write.enqueue("a")
    actors_settings(AUTHORIZE_MESSAGE=f"{__name__}.hook_with_sql")

    with pytest.raises(Error), transaction.atomic(), aborting(lambda text: "doomed" in text):
        django_actors.find_by(request_id=sent.request_id)
    connection.close()
    assert django_actors.find_by(request_id=sent.request_id)


@pytest.mark.databases("sqlite")
def test_no_database_error_is_suppressed_but_where_no_transaction_can_go_on():
    """For a clean-up inside a transaction, use `AbortTracker.clean_up`."""
    package, found = Path(django_actors.__file__).parent, Counter()
    broad = {"Error", "DatabaseError", "OperationalError", "Exception", "BaseException"}
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "suppress":
                names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
                found[path.relative_to(package).as_posix()] += bool(names & broad)

    assert +found == {
        # Closing a connection.
        "db/aborts.py": 1,
        "db/database.py": 1,
        # Rolling back and closing a connection after a send.
        "db/connection_state.py": 2,
        # A notification, outside any transaction.
        "db/postgresql/__init__.py": 1,
        # Opening caches, and receivers after a commit.
        "db/execution_context.py": 2,
        # Closing an SMTP connection.
        "channels/email/transport.py": 1,
        # Copying an exception.
        "codec/redaction.py": 2,
        # Restoring a session's time-out, outside any transaction.
        "db/migration_locks.py": 1,
        # Reading settings.
        "registry/channels.py": 1,
        # Extending claims, in a transaction of its own.
        "worker/in_flight.py": 1,
        # Reading a metric.
        "worker/process.py": 1,
    }
