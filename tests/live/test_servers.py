"""What streams and waits hold in a real uvicorn process, and that they give it back."""

import time

import pytest

from django_actors.models import Message
from tests.live.actors import Board

pytestmark = pytest.mark.slow

board = Board.ref("b")
NOTHING = {"subscriptions": 0, "other_threads": 0, "connections": 0}


def test_a_crowd_of_logged_in_streams_shares_five_connections_and_one_poll(serve):
    site = serve()
    streams = [site.get(f"/json/{n}") for n in range(300)]
    assert [stream.result() for stream in streams] == [""] * 300
    site.wait_for(subscriptions=300)

    began, before = time.monotonic(), site.gauge("statements")
    time.sleep(2)
    assert 0 < site.gauge("statements") - before <= 5 * (time.monotonic() - began)

    for n in 0, 150, 299:
        Board.ref(n).write(f"for {n}")
        assert streams[n].result() == f"for {n}"
    assert 0 < site.gauge("connections") <= 5
    assert site.gauge("most_connections") <= 5


@pytest.mark.databases("sqlite")
def test_clients_that_vanish_leave_nothing_and_their_places_are_free(serve):
    site = serve(actors={"MAX_STREAMS": 20})
    streams = [site.get("/json/b") for _ in range(20)]
    assert {(stream.result(), stream.retry) for stream in streams} == {("", 1000)}
    assert site.get("/json/b").rest() == 'retry: 2000\ndata: ""\n\n'

    unanswered = [site.get("/json/b") for _ in range(20)]
    for n, stream in enumerate(unanswered + streams[1:]):
        stream.reset() if n % 2 else stream.close()
    board.write("news")
    assert streams[0].result() == "news"
    streams[0].close()
    site.wait_for(**NOTHING)

    streams = [site.get("/json/b") for _ in range(20)]
    assert {(stream.result(), stream.retry) for stream in streams} == {("news", 1000)}
    assert "Traceback" not in site.child.output


@pytest.mark.databases("sqlite")
def test_a_client_that_stops_reading_holds_up_nobody_and_loses_its_place(serve):
    site = serve(actors={"MAX_STREAMS": 3, "POLL_INTERVAL": 0.02})
    reader, slow, stalled = (site.get(url) for url in ["/json/b", "/json/b", "/for/4s/b"])
    assert reader.result() == slow.result() == stalled.result() == ""

    # Far more than the sockets' buffers take.
    texts = [f"{n:02}" * 250_000 for n in range(30)]
    for text in texts:
        board.write(text)
        assert reader.result() == text
    caught_up = [texts.index(text) for text in iter(slow.result, texts[-1])]
    assert caught_up == sorted(set(caught_up))
    assert len(caught_up) < 29, "Results that it had no room for were kept."

    site.wait_for(subscriptions=2)
    newcomer = site.get("/json/other")
    assert (newcomer.result(), newcomer.retry) == ("", 1000)
    site.close()
    site.wait_for(**NOTHING)
    assert "Traceback" not in site.child.output


def test_waits_in_async_views_share_a_few_connections_and_end_when_their_clients_go(serve):
    site, waits = serve(), []
    # In groups, since each view's own enqueue has a connection for a moment.
    while len(waits) < 60:
        waits += [site.get(f"/wait/{len(waits) + n}") for n in range(20)]
        site.wait_for(subscriptions=len(waits))
    assert 0 < site.gauge("connections") <= 7

    Board.ref(7).destroy()
    assert waits[7].rest() == "destroyed"
    site.close()
    site.wait_for(**NOTHING)
    assert Message.objects.filter(status="scheduled").count() == 59
    assert "Traceback" not in site.child.output
