from io import StringIO
from unittest.mock import patch
from xml.etree import ElementTree

from django.core.management import call_command

from django_actors import testing
from django_actors.models import Delivery
from payments.provider import DECLINED_CARD
from shop import tickets
from shop.models import Order
from shop.tasks import render_ticket
from shop.tests.case import ORGANISER, ShopTestCase


class TicketTests(ShopTestCase):
    def fetch(self, buyer, order):
        self.client.force_login(buyer)
        return self.client.get(f"/orders/{order}/ticket.svg")

    def image(self, buyer, order):
        return ElementTree.fromstring(self.fetch(buyer, order).getvalue())

    def ticket_state(self, buyer):
        return self.show(buyer).overview(buyer.pk).orders[0].ticket

    def test_a_paid_order_gets_a_ticket_with_its_show_seat_and_number(self):
        order = self.order(self.buyer1)
        assert (self.ticket_state(self.buyer1), self.fetch(self.buyer1, order).status_code) == (
            None,
            404,
        )
        self.wait()
        assert self.ticket_state(self.buyer1) == "ready"
        text = "".join(self.image(self.buyer1, order).itertext())
        assert "Concert, seat A1" in text
        assert tickets.number_of(Order.objects.get()) in text.replace(" ", "")

    def test_a_declined_order_gets_none(self):
        order = self.order(self.buyer1, card=DECLINED_CARD)
        self.wait()
        assert (self.ticket_state(self.buyer1), self.fetch(self.buyer1, order).status_code) == (
            None,
            404,
        )

    def test_only_its_buyer_sees_a_ticket(self):
        order = self.order(self.buyer1)
        self.wait()
        assert "private" in self.fetch(self.buyer1, order)["Cache-Control"]
        assert [self.fetch(each, order).status_code for each in (self.buyer1, self.buyer2)] == [
            200,
            404,
        ]
        self.client.logout()
        assert self.client.get(f"/orders/{order}/ticket.svg").status_code == 302

    def test_each_ticket_has_its_own_pattern_and_a_second_run_draws_the_same(self):
        orders = {self.buyer1: self.order(self.buyer1), self.buyer2: self.order(self.buyer2, "A2")}

        def patterns():
            self.wait()
            return [self.image(*each).find(".//{*}image").get("href") for each in orders.items()]

        first, second = patterns()
        assert first != second
        render_ticket.enqueue(orders[self.buyer1], "Concert")
        assert patterns() == [first, second]

    def test_a_title_stays_text(self):
        self.order(self.buyer1)
        image = ElementTree.fromstring(tickets.render(Order.objects.get(), "<script/> &\x07Ü"))
        assert image.find("{*}title").text == "<script/> & Ü, seat A1"

    def test_the_seat_stays_sold_if_rendering_fails_and_a_retry_brings_the_ticket(self):
        self.order(self.buyer1)
        with patch("shop.tickets.guilloche", side_effect=MemoryError), self.assertLogs():
            for _attempt in range(3):
                testing.drain()
                assert len(self.mail_to("buyer1@example.com")) == 1
                self.clock.shift(300)
        assert (self.status(self.buyer1), self.ticket_state(self.buyer1)) == ("sold", "delayed")
        dead = Delivery.objects.get(status="dead").delivery_id
        assert f"actors_retry {dead}" in self.mail_to(ORGANISER)[-1].body
        call_command("actors_retry", str(dead), stdout=StringIO())
        self.wait()
        assert self.ticket_state(self.buyer1) == "ready"
