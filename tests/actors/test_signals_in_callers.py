"""A web server ends a slow request with a signal, which may find it running another's message."""

import signal
import sys
import threading
from contextlib import contextmanager, nullcontext

import pytest
from django.db import connection, transaction

from django_actors.models import Message
from tests.actors.scripted import Scripted, step
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)


class Server:
    def abort(self, number, frame):
        sys.exit(1)


def abort_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    sys.exit(1)


def time_out(number, frame):
    raise TimeoutError


@contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def send_signal():
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    ("handler", "error"),
    [(Server().abort, SystemExit), (abort_once, SystemExit), (time_out, TimeoutError)],
)
def test_the_caller_ends_and_the_message_loses_nothing(handler, error):
    actor, signals = Scripted.ref("s"), [send_signal]

    def turn(self):
        Note.objects.create(text="once")
        while signals:
            signals.pop()()

    earlier = actor.run.using(max_attempts=1).enqueue(step(turn))
    with handling(handler), pytest.raises(error):
        actor.write("own")
    assert (earlier.outcome().status, earlier.outcome().attempts) == ("pending", 0)
    assert (Message.objects.count(), Note.objects.count()) == (1, 0)
    earlier.wait()
    assert (earlier.outcome().attempts, Note.objects.count()) == (1, 1)


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize("scope", [nullcontext, transaction.atomic], ids=["bare", "in-atomic"])
@pytest.mark.parametrize(
    ("handler", "error"), [(Server().abort, SystemExit), (time_out, TimeoutError)]
)
def test_the_same_holds_in_the_middle_of_a_statement(handler, error, scope):
    actor, main = Scripted.ref("s"), threading.main_thread().ident
    sleep = "pg_sleep" if connection.vendor == "postgresql" else "SLEEP"

    def turn(self):
        with scope(), connection.cursor() as cursor:
            threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGUSR1]).start()
            cursor.execute(f"SELECT {sleep}(0.7)")

    actor.run.using(max_attempts=1).enqueue(step(turn))
    with handling(handler), pytest.raises(error):
        actor.write("own")
    assert list(Message.objects.values_list("status", "attempts", "conflicts")) == [
        ("pending", 0, 0)
    ]


def test_a_signal_that_the_caller_has_caught_is_not_taken_for_a_new_one():
    actor = Scripted.ref("s")
    earlier = actor.run.using(max_attempts=1).enqueue(step(lambda self: 1 / 0))
    with handling(time_out):
        try:
            send_signal()
        except TimeoutError:
            assert actor.write("own") == ["own"]
    assert earlier.outcome().status == "dead"


def test_the_caller_also_ends_in_anothers_callback():
    actor = Scripted.ref("s")
    earlier = actor.run.enqueue(step(lambda self: transaction.on_commit(send_signal)))
    with handling(Server().abort), pytest.raises(SystemExit):
        actor.write("own")
    assert earlier.outcome().status == "completed"


def with_its_own_alarm(self):
    with handling(time_out):
        send_signal()


@pytest.mark.parametrize("turn", [lambda self: sys.exit(1), with_its_own_alarm])
def test_a_message_that_raises_by_itself_ends_dead_and_ends_no_caller(turn):
    actor = Scripted.ref("s")
    earlier = actor.run.using(max_attempts=1).enqueue(step(turn))
    assert actor.write("own") == ["own"]
    assert earlier.outcome().status == "dead"
