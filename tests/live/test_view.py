"""`WatchView`, through Django's test clients. `test_servers` has real servers and a browser."""

import asyncio
import threading
from contextlib import aclosing

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError

from django_actors.http import WatchView
from tests.live.actors import Board
from tests.live.waiting import asynchronous, following

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls("tests.live.urls")]

board = Board.ref("b")
FORGERY = "a\r\n\r\ndata: forged\revent: x\n\nretry: 1 <b>"


@pytest.fixture(autouse=True)
def template(settings):
    loader = "django.template.loaders.locmem.Loader", {"board.html": "{{ actor_id }}={{ result }}"}
    engine = {"BACKEND": settings.TEMPLATES[0]["BACKEND"], "OPTIONS": {"loaders": [loader]}}
    settings.TEMPLATES = [engine]


async def stream(client, url):
    response = await client.get(url)
    assert response["Content-Type"].startswith("text/event-stream")
    return aclosing(response.streaming_content)


@pytest.mark.parametrize(
    "in_transaction",
    [pytest.param(True, marks=pytest.mark.django_db(transaction=False)), False],
)
@asynchronous
async def test_under_asgi_it_streams_each_result(async_client, in_transaction):
    async with await stream(async_client, "/json/b") as chunks:
        assert await following(chunks) == b'retry: 1000\ndata: ""\n\n'
        await board.write.acall("é")
        assert await following(chunks) == 'data: "é"\n\n'.encode()


def test_under_wsgi_it_sends_one_event_and_has_the_browser_poll(client):
    board.write("")
    response = client.get("/typed/b", {"arguments": '{"scale": "1.50"}'})
    assert response.content == b'retry: 2000\ndata: "1.50"\n\n'
    assert "no-store" in response["Cache-Control"]


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("json", [r'"a\r\n\r\ndata: forged\revent: x\n\nretry: 1 <b>"']),
        ("html", ["b=a", "", "data: forged", "event: x", "", "retry: 1 &lt;b&gt;"]),
    ],
)
def test_line_breaks_cannot_forge_an_event(client, kind, lines):
    board.write(FORGERY)
    expected = ["retry: 2000", *(f"data: {line}" for line in lines), ""]
    assert client.get(f"/{kind}/b").text.splitlines() == expected


@asynchronous
async def test_a_quiet_stream_is_kept_alive_until_its_age_is_up(async_client):
    async with await stream(async_client, "/brief/b") as chunks, asyncio.timeout(15):
        _first, *rest = [chunk async for chunk in chunks]
    assert set(rest) == {b":\n\n"}


@pytest.mark.parametrize(("text", "status"), [("refused", 403), ("broken", 500), ("closed", 409)])
@asynchronous
async def test_a_stream_ends_without_a_word_and_the_next_request_gets_a_status(
    async_client, actors_settings, text, status
):
    async_client.raise_request_exception = False
    async with await stream(async_client, "/json/b") as chunks, asyncio.timeout(15):
        await following(chunks)
        actors_settings(AUTHORIZE_QUERY=lambda request: text != "refused")
        await board.write.acall(text)
        assert [chunk async for chunk in chunks] == []
    again = await async_client.get("/json/b")
    assert (again.status_code, "secret" in again.text) == (status, False)


@asynchronous
async def test_past_the_limit_a_client_polls_and_one_that_stopped_reading_frees_its_place(
    async_client, actors_settings
):
    async def first_chunk(url):
        async with await stream(async_client, url) as chunks:
            return await following(chunks)

    actors_settings(MAX_STREAMS=1)
    async with await stream(async_client, "/brief/b") as stalled:
        await following(stalled)
        async with await stream(async_client, "/json/b") as chunks:
            assert [chunk async for chunk in chunks] == [b'retry: 2000\ndata: ""\n\n']
        await asyncio.sleep(0.6)
        assert (await first_chunk("/brief/b")).startswith(b"retry: 1000")


@asynchronous
async def test_it_needs_a_login_and_takes_arguments_from_an_override(async_client, admin_user):
    assert (await async_client.get("/mine/b")).status_code == 403
    await async_client.aforce_login(admin_user)
    async with await stream(async_client, '/mine/b?arguments={"prefix":"forged"}') as chunks:
        assert b'data: "admin: "' in await following(chunks)


@pytest.mark.parametrize(
    "query", ["arguments=[", "arguments=[]", 'arguments={"x":1}', "arguments={}&arguments={}"]
)
def test_bad_arguments_get_a_400(client, query):
    assert client.get(f"/json/b?{query}").json()["reason"] == "bad_input"


@pytest.mark.databases("postgres")
def test_while_the_database_is_away_a_browser_is_told_to_come_back(client, actors_settings):
    def away(request):
        raise OperationalError("the connection is lost")

    actors_settings(AUTHORIZE_QUERY=away)
    response = client.get("/json/b")
    assert (response.status_code, response.text) == (200, "retry: 2000\n\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"operation": Board.plain}, "live=True"),
        ({"operation": Board.write}, "live=True"),
        ({"operation": board.read}, "an operation of a class"),
        ({"operation": Board.read, "max_age": 0}, "max_age"),
        ({"operation": Board.read, "keep_alive": "soon"}, "keep_alive"),
    ],
)
def test_a_view_that_could_not_work_is_refused_where_it_is_declared(options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        WatchView.as_view(**options)


@asynchronous
async def test_the_router_is_asked_on_the_requests_own_thread(async_client, settings):
    class Router:
        def db_for_write(self, model, **hints):
            return "default" if threading.current_thread() is threading.main_thread() else "other"

    settings.DATABASE_ROUTERS = [Router()]
    async with await stream(async_client, "/json/b") as chunks:
        await following(chunks)
        await board.write.acall("ours")
        assert b"ours" in await following(chunks)
