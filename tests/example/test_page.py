"""The shop's page when things go wrong. The tests share one site, and each has a show of its own.

The browser reaches the site through a proxy, and a test can move its clock.
"""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.example.site import PATIENCE, Site, commands, pay, says, seat
from tests.harness.browser import find_browser, open_page
from tests.harness.concurrency import eventually
from tests.harness.proxy import Proxy

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(180)]

GOOD, DECLINED = "One that pays", "One that is declined"
#: The hold time of each show, in seconds.
SHOWS = {"declined": 5, "raced": 3} | dict.fromkeys(
    ["paid", "moved", "reloaded", "away", "hung", "keys", "502", "left", "blip"], 600
)
#: The worker is another process, so it gets its slow provider from an app in its own settings.
WORKER_FILES = {
    "slow/settings.py": "from config.settings import *; INSTALLED_APPS += ['slow']",
    "slow/actors.py": """
import time
from pathlib import Path
from payments import provider

def charge(charge=provider.charge, **details):
    while (Path(__file__).parents[1] / "gate").exists():
        time.sleep(0.02)
    return charge(**details)

provider.charge = charge
""",
}
SERVE = """
import os
from datetime import timedelta
from django.core.management import call_command
from demo.management.commands import serve

os.environ.update(PYTHONPATH={folder!r}, DJANGO_SETTINGS_MODULE="slow.settings")
serve.SHOWS = {{name: (name, timedelta(seconds=hold)) for name, hold in {shows}.items()}}
call_command("serve", port=0)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shop")


@pytest.fixture(scope="module")
def site(folder):
    find_browser()
    (folder / "slow").mkdir()
    for name, source in WORKER_FILES.items():
        (folder / name).write_text(source)
    with commands(folder / "shop.sqlite3") as start:
        yield Site(start("shell", "-c", SERVE.format(folder=str(folder), shows=SHOWS)))


@pytest.fixture(scope="module")
def rival(site):
    """The second buyer's page. It does not go through the proxy."""
    with open_page(find_browser(), site.url) as page:
        site.log_in(page, "buyer2", "/")
        shows(page.get_by_role("heading", name="On sale"))
        yield page


@pytest.fixture(scope="module")
def login(site, rival):
    with rival.context.browser.new_page(base_url=site.url) as page:
        site.log_in(page, "buyer1", "/")
        shows(page.get_by_role("heading", name="On sale"))
        return page.context.storage_state()


@pytest.fixture
def network(site):
    with Proxy("127.0.0.1", site.port) as proxy:
        yield proxy


@pytest.fixture
def page(login, rival, network):
    errors, url = [], f"http://127.0.0.1:{network.port}"
    with rival.context.browser.new_page(base_url=url, storage_state=login) as page:
        page.on("pageerror", errors.append)
        page.clock.install()
        yield page
    assert not errors


@pytest.fixture
def slow_provider(folder):
    @contextmanager
    def holding_charges():
        (folder / "gate").touch()
        try:
            yield
        finally:
            (folder / "gate").unlink()

    return holding_charges


def hold(page, show, name):
    page.goto(f"/shows/{show}/")
    seat(page, name, "free").click()
    says(page, f"Seat {name} is held for you")


def post(page, path, key, **body):
    [token] = [c["value"] for c in page.context.cookies() if c["name"] == "csrftoken"]
    headers = {"X-CSRFToken": token, "Idempotency-Key": key}
    return page.request.post(path, data=body, headers=headers).status


def shows(locator):
    expect(locator).to_be_visible(**PATIENCE)


def soon_shows(page, locator):
    """Spares the test the page's own waits."""
    eventually(lambda: page.clock.fast_forward(2000) or locator.is_visible())


def test_a_buyer_who_loses_the_network_just_after_paying_sees_the_order(page, site, network):
    hold(page, "paid", "A1")

    def reply_and_nothing_more(route):
        network.freeze()
        headers = route.request.headers | {"origin": site.url}
        reply = route.fetch(url=f"{site.url}/shows/paid/checkout", headers=headers)
        route.fulfill(response=reply)

    page.route("**/checkout", reply_and_nothing_more)
    pay(page, GOOD)
    placed = re.compile(r"^Order \d+ for seat A1 is placed\.$")
    says(page, placed)
    page.clock.fast_forward("11:00")
    shows(page.get_by_role("alert"))
    says(page, placed)
    expect(page.get_by_role("button", name="Pay")).to_be_hidden()

    network.thaw()
    says(page, "Seat A1 is yours")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_second_pick_replaces_the_first_and_the_button_names_it(page):
    hold(page, "moved", "A2")
    seat(page, "D3", "free").click()
    says(page, "Seat D3 is held for you")
    page.reload()
    shows(seat(page, "A2", "free"))
    page.get_by_role("button", name="Pay 25.00 EUR for seat D3").click()
    shows(seat(page, "D3", "sold"))
    shows(page.get_by_text("seat D3: paid"))


def test_a_reload_during_the_charge_or_after_it_shows_how_far_it_is(page, slow_provider):
    hold(page, "reloaded", "A1")
    with slow_provider():
        pay(page, GOOD)
        says(page, "Charging your card")
        page.reload()
        says(page, "Charging your card")
        seat(page, "A2", "free").click()
        refusal = page.get_by_text("Your payment for seat A1 is not settled yet.", exact=True)
        shows(refusal)
    says(page, "Seat A1 is yours")
    expect(refusal).to_be_hidden()
    page.reload()
    says(page, "Seat A1 is yours")


def test_a_payment_goes_through_however_long_the_network_was_away(page, network):
    hold(page, "away", "A1")
    with network.refusing():
        pay(page, GOOD)
        soon_shows(page, page.get_by_text("No reply").nth(12))
        shows(page.get_by_role("alert"))
        shows(page.get_by_text("Waiting for the shop's reply"))
    says(page, "Seat A1 is yours")
    expect(page.get_by_text("Waiting for the shop's reply")).to_be_hidden(**PATIENCE)
    expect(page.get_by_role("list", name="Your orders").get_by_role("listitem")).to_have_count(1)


def test_a_decline_that_comes_after_the_deadline_is_told_as_a_decline(page, slow_provider):
    hold(page, "declined", "A1")
    with slow_provider():
        pay(page, DECLINED)
        says(page, "Charging your card")
        page.wait_for_timeout(SHOWS["declined"] * 1000)
        says(page, "Charging your card")
    says(page, "Your last card was declined. Your hold on A1 is over.")
    shows(seat(page, "A1", "free"))


def test_a_connection_that_hangs_is_announced_and_replaced(page, rival):
    hung = []

    def hang(route):
        hung.append(route)

    page.route("**/seats", hang)
    page.goto("/shows/hung/")
    assert post(rival, "/shows/hung/hold", "k", seat="B1") == 200
    soon_shows(page, page.get_by_role("alert"))
    # Later requests pass, and those that hang are never answered.
    page.route("**/seats", lambda route: route.continue_())
    soon_shows(page, seat(page, "B1", "taken"))
    expect(page.get_by_role("alert")).to_be_hidden()
    for route in hung:
        route.abort()


def test_a_stream_that_ends_and_is_soon_back_raises_no_alarm(page, rival, network):
    hold(page, "blip", "A1")
    network.cut()
    assert post(rival, "/shows/blip/hold", "k", seat="B1") == 200
    shows(seat(page, "B1", "taken"))
    page.clock.fast_forward(5000)
    assert page.get_by_role("alert").is_hidden()


def test_the_page_comes_back_after_a_status_at_which_the_browser_gives_up(page):
    page.route("**/seats", lambda route: route.fulfill(status=502))
    page.goto("/shows/502/")
    soon_shows(page, page.get_by_role("alert"))
    page.unroute("**/seats")
    soon_shows(page, seat(page, "A1", "free"))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_lost_race_is_told_only_until_the_winners_hold_ends(page, rival):
    def lose_the_race(route):
        post(rival, "/shows/raced/hold", "k", seat="A1")
        route.continue_()

    page.goto("/shows/raced/")
    page.route("**/hold", lose_the_race, times=1)
    seat(page, "A1", "free").click()
    refusal = page.get_by_text("Seat A1 is taken.", exact=True)
    shows(refusal)
    shows(seat(page, "A1", "free"))
    expect(refusal).to_be_hidden()
    seat(page, "A1", "free").click()
    says(page, "Seat A1 is held for you")


def test_another_buyers_key_is_as_good_as_new(page, rival):
    assert post(rival, "/shows/keys/hold", "same", seat="A1") == 200
    assert post(page, "/shows/keys/hold", "same", seat="A2") == 200
    assert post(page, "/shows/keys/hold", "same", seat="A3") == 422


def test_a_page_whose_login_has_ended_leads_to_the_login_form(page, network):
    hold(page, "left", "A1")
    page.context.clear_cookies()
    network.cut()
    soon_shows(page, page.get_by_label("Password"))
