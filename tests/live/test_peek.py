import threading

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import SYSTEM
from django_actors.exceptions import InvalidPayload, MessageFailed, Rejected, Unauthorized
from django_actors.models import Instance, Message
from tests.live.actors import Board
from tests.testapp.actors import Cart

pytestmark = pytest.mark.django_db

board = Board.ref("b")


def test_a_peek_passes_pending_messages_and_stores_nothing():
    assert (board.read.peek("> "), Instance.objects.count()) == ("> ", 0)
    board.write("committed")
    board.write.enqueue("waiting")
    assert board.plain.peek() == async_to_sync(board.read.apeek)() == "committed"
    assert Message.objects.count() == 2


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_peek_does_not_wait_for_a_turn_nor_see_its_state(race):
    board.write("committed")
    written, peeked = threading.Event(), threading.Event()

    def write():
        with transaction.atomic():
            board.write("uncommitted")
            written.set()
            assert peeked.wait(10)

    def peek():
        assert written.wait(10)
        try:
            return board.read.peek()
        finally:
            peeked.set()

    assert race(write, peek) == [None, "committed"]


def test_a_turn_may_peek_at_another_actor():
    board.write("original")
    Board.ref("other").copy("b")
    assert Board.ref("other").read() == "original"


def test_the_query_hook_is_asked_as_for_a_call(actors_settings):
    asked = []
    actors_settings(AUTHORIZE_QUERY=lambda request: asked.append(request) or request.context == 7)
    with pytest.raises(Unauthorized):
        board.read.peek()
    assert Board.ref("b", authorization_context=SYSTEM).read.peek() == ""
    assert Board.ref("b", authorization_context=7).read.peek("x") == "x"
    assert [(r.action, r.operation, r.arguments) for r in asked[1:]] == [
        ("send", "read", {"prefix": "x"})
    ]


@pytest.mark.parametrize(("text", "error"), [("broken", MessageFailed), ("closed", Rejected)])
def test_it_raises_as_a_call_would(text, error):
    board.write(text)
    with pytest.raises(error):
        board.read.peek()


def test_what_cannot_be_peeked_at_or_watched_is_refused_by_name():
    with pytest.raises(TypeError, match="Only a @query"):
        board.write.peek("x")
    with pytest.raises(TypeError, match=r"@query\(live=True\)"):
        board.plain.watch()
    with pytest.raises(TypeError, match="idempotency_key"):
        board.read.using(idempotency_key="k").peek()
    with pytest.raises(InvalidPayload, match="argument prefix"):
        board.read.watch(prefix=1)


@pytest.mark.django_db(transaction=True)
def test_only_a_type_with_a_live_query_pays_for_it():
    def statements(call):
        call("x")
        with CaptureQueriesContext(connection) as queries:
            call("x")
        return " ".join(query["sql"] for query in queries)

    plain = statements(Cart.ref("c").add)
    assert "revision" in statements(board.write)
    assert "revision" not in plain
    assert "NOTIFY" not in plain
