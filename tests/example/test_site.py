"""`manage.py serve`, and the shop's page in a real browser."""

import re
import signal
import socket

import psutil
import pytest
from playwright.sync_api import expect

from tests.example.site import PATIENCE, Site, pay, says, seat
from tests.harness.browser import find_browser, open_page

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(180)]


def checkout_keys(requests):
    return [r.headers["idempotency-key"] for r in requests if r.url.endswith("/checkout")]


def test_a_buyer_pays_once_though_replies_are_lost_and_an_idle_hold_runs_out(start, rows):
    program = find_browser()
    site = Site(start("serve", "--port", "0"))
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
        # The stream tells of the sale before the key has been sent again.
        expect(page.get_by_role("log")).to_contain_text("200 result: 2", **PATIENCE)

        ticket = page.get_by_role("img", name="Ticket for seat A3")
        expect(ticket).to_be_visible(**PATIENCE)
        ticket.evaluate("image => image.decode()")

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
    site.child.wait_for_output(f"{site.url}/orders/2/ticket.svg")
    [(worker, child)] = rows(
        "SELECT attempted_by, json_extract(result, '$.process') FROM django_actors_delivery "
        "WHERE channel = 'task:tickets'"
    )
    assert psutil.Process(child).ppid() == int(worker.split(":")[1])


def test_serve_names_a_port_that_is_taken_and_ctrl_c_ends_site_and_worker(start, manage):
    program = find_browser()
    site = Site(start("serve", "--port", "0"))
    refusal = manage("serve", "--port", str(site.port), exit_code=1)
    assert f"Cannot listen on port {site.port}" in refusal

    # Neither an idle connection nor a stream may hold the exit up, or be cancelled noisily.
    with open_page(program, site.url) as page, socket.create_connection(("127.0.0.1", site.port)):
        site.log_in(page, "buyer1", "/shows/concert/")
        says(page, "Pick a free seat")
        site.child.send_signal(signal.SIGINT)
        assert site.child.wait() == 0
    assert site.child.output.endswith("stopped.\n")
    assert "Traceback" not in site.child.output
