"""`manage.py serve`, and the shop's page in a real browser."""

import re
import signal
import socket

import pytest
from playwright.sync_api import expect

from tests.harness.browser import find_browser, open_page

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(180)]

PATIENCE = {"timeout": 30_000}


class Site:
    def __init__(self, start):
        self.child = start("serve", "--port", "0")
        self.child.wait_for_output("started.", timeout=90)
        self.url, port = re.search(r"(http://127\.0\.0\.1:(\d+))/", self.child.output).groups()
        self.port = int(port)
        self.passwords = dict(re.findall(r"(\w+) +password (\w+)", self.child.output))

    def log_in(self, page, name, path):
        page.goto(path)
        page.get_by_label("Username").fill(name)
        page.get_by_label("Password").fill(self.passwords[name])
        page.get_by_role("button", name="Log in").click()


def seat(page, name, status):
    return page.get_by_role("button", name=f"{name}, {status}")


def says(page, text):
    expect(page.get_by_role("status")).to_contain_text(text, **PATIENCE)


def pay(page, card):
    page.get_by_label("Card").select_option(label=card)
    page.get_by_role("button", name="Pay 25.00 EUR").click()


def checkout_keys(requests):
    return [r.headers["idempotency-key"] for r in requests if r.url.endswith("/checkout")]


def test_a_buyer_pays_once_though_replies_are_lost_and_an_idle_hold_runs_out(start, rows):
    program = find_browser()
    site = Site(start)
    with open_page(program, site.url) as page:
        errors, requests = [], []
        other = page.context.browser.new_page(base_url=site.url)
        for each in page, other:
            each.on("pageerror", errors.append)
            each.on("request", requests.append)

        # This hold runs out while the first buyer shops.
        site.log_in(other, "buyer2", "/shows/rush/")
        seat(other, "B2", "free").click()
        expect(other.get_by_role("log")).to_contain_text('"status":"held"', **PATIENCE)

        site.log_in(page, "buyer1", "/")
        page.get_by_role("link", name="The Evening Concert").click()
        seat(page, "A3", "free").click()
        says(page, "Seat A3 is held for you")
        expect(page.get_by_role("timer")).to_have_text(re.compile(r"^[5-9]:\d\d$"), **PATIENCE)

        def lose_reply(route):
            route.fetch()
            route.abort()

        page.route("**/checkout", lose_reply, times=1)
        pay(page, "One that is declined")
        says(page, "Your last card was declined")

        page.get_by_role("switch", name="Drop the reply").check()
        pay(page, "One that pays")
        says(page, "Seat A3 is yours")
        expect(page.get_by_role("log")).to_contain_text("the switch dropped it")
        orders = page.get_by_role("list", name="Your orders").get_by_role("listitem")
        expect(orders).to_have_text(["Order 2, seat A3: paid", "Order 1, seat A3: unpaid"])

        says(other, "Your hold on B2 ran out")
        expect(seat(other, "B2", "free")).to_be_visible(**PATIENCE)
        other.goto("/shows/concert/")
        expect(seat(other, "A3", "taken")).to_be_disabled(**PATIENCE)

        site.log_in(other, "admin", "/admin/shop/order/")
        expect(other.get_by_text("2 orders").first).to_be_visible(**PATIENCE)

        first, second, third, fourth = checkout_keys(requests)
        assert first == second != third == fourth
        assert all(request.url.startswith(site.url) for request in requests)
        assert not errors
    assert rows("SELECT paid FROM payments_charge ORDER BY id") == [(0,), (1,)]
    site.child.wait_for_output("Your ticket for The Evening Concert")


def test_serve_names_a_port_that_is_taken_and_ctrl_c_ends_site_and_worker(start, manage):
    site = Site(start)
    refusal = manage("serve", "--port", str(site.port), exit_code=1)
    assert f"Cannot listen on port {site.port}" in refusal

    # A browser keeps its connection open, and that must not hold the exit up.
    with socket.create_connection(("127.0.0.1", site.port)):
        site.child.send_signal(signal.SIGINT)
        assert site.child.wait() == 0
    assert site.child.output.endswith("stopped.\n")
    assert "Traceback" not in site.child.output
