"""Chromium follows an actor through real servers, behind `GZipMiddleware`."""

import json

import pytest
from playwright.sync_api import expect

from tests.harness.web import GUNICORN, UVICORN
from tests.live.actors import Board

pytestmark = [
    pytest.mark.databases("sqlite"),
    pytest.mark.slow,
    pytest.mark.parametrize("server", [UVICORN, GUNICORN], ids=["uvicorn", "gunicorn"]),
]

board = Board.ref("b")
# It is long, and repeats itself, since the middleware leaves alone what it cannot shrink.
FORGERY = "a\r\n\r\ndata: forged\revent: x\n\nid: 1\nretry: 1\n\n<b>\u2028é" * 20

LISTEN = """url => {
    const source = new EventSource(url), heard = {source, data: [], forged: [], opened: 0};
    source.onopen = () => heard.opened++;
    source.onmessage = (event) => {
        if (event.data !== heard.data.at(-1)) heard.data.push(event.data);
        if (event.lastEventId) heard.forged.push(event.lastEventId);
    };
    source.addEventListener("x", (event) => heard.forged.push(event.data));
    return heard;
}"""


class EventSource:
    def __init__(self, page, url):
        self.page, self.heard = page, page.evaluate_handle(LISTEN, url)
        self.wait_until("heard.data.length")

    def wait_until(self, condition):
        self.page.wait_for_function(f"heard => {condition}", arg=self.heard, polling=20)

    def __getitem__(self, name):
        return self.heard.get_property(name).json_value()


@pytest.fixture
def visit(serve, server, admin_client, browser_page):
    def visit(path, **options):
        site = serve(server, **options)
        login = {"name": "sessionid", "value": admin_client.session.session_key, "url": site.url}
        browser_page.context.add_cookies([login])
        browser_page.goto(site.url + path)
        return browser_page

    return visit


def as_html(text):
    lines = text.replace("\r\n", "\n").replace("\r", "\n")
    return f"<pre>admin: {lines.replace('<b>', '&lt;b&gt;')}</pre>"


def test_an_event_source_gets_each_result_and_line_breaks_forge_nothing(visit, server):
    page, texts = visit("/"), ["", FORGERY, "last"]
    as_json, rendered = sources = [EventSource(page, url) for url in ("/json/b", "/html/b")]
    for count, text in enumerate(texts[1:], 2):
        board.write(text)
        for source in sources:
            source.wait_until(f"heard.data.length >= {count}")
    assert [json.loads(data) for data in as_json["data"]] == texts
    assert rendered["data"] == [as_html(text) for text in texts]
    assert as_json["forged"] == rendered["forged"] == []
    assert (rendered["opened"] == 1) == (server == UVICORN)


def test_an_event_source_comes_back_after_max_age_until_its_user_logs_out(visit, admin_client):
    source = EventSource(visit("/"), "/for/1s/b")
    source.wait_until("heard.opened > 1")
    board.write("still logged in")
    source.wait_until("heard.data.length > 1")
    admin_client.logout()
    source.wait_until("heard.source.readyState === EventSource.CLOSED")
    assert source["data"] == ['""', '"still logged in"']


def test_htmx_swaps_in_each_result_and_text_stays_text(visit):
    shown = visit("/htmx", apps=["django_htmx"]).locator("div")
    for text in "first", FORGERY, "last":
        board.write(text)
        expect(shown).to_have_js_property("innerHTML", as_html(text), timeout=15_000)
