"""A real browser: Playwright driving the Chromium that is on PATH.

A conftest imports the `browser_page` fixture.
"""

import os
import shutil
from contextlib import contextmanager

import pytest
from django.db import connections

from tests.harness.matrix import REQUIRE_ALL

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
# The browser talks to the test's own server and to nothing else.
ARGUMENTS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
)


def find_browser():
    for name in PROGRAMS:
        if program := shutil.which(name):
            return program
    reason = f"no browser is on PATH (looked for {', '.join(PROGRAMS)})"
    if os.environ.get(REQUIRE_ALL):
        pytest.fail(f"{REQUIRE_ALL} is set, but {reason}", pytrace=False)
    pytest.skip(reason)


@contextmanager
def open_page(program, base_url):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=ARGUMENTS)
        try:
            yield browser.new_page(base_url=base_url, viewport={"width": 1280, "height": 800})
        finally:
            browser.close()


@pytest.fixture
def browser_page(live_server, transactional_db, monkeypatch):
    """A Playwright page whose relative URLs go to the live server. A script error fails the test.

    Playwright runs an event loop in this thread until the test ends.
    """
    program = find_browser()
    # Django would take that loop as a sign that the test's queries are made from async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
    errors = []
    with open_page(program, live_server.url) as page:
        page.on("pageerror", errors.append)
        yield page
        # Under a running loop Django opens connections of its own, which nothing else closes.
        connections.close_all()
    assert not errors
