from decimal import Decimal

from django_actors import SYSTEM
from django_actors.exceptions import MessageFailed
from shop.actors import Show
from shop.tests.case import ORGANISER, ShopTestCase


class MailTests(ShopTestCase):
    def test_the_buyer_gets_a_receipt(self):
        order = self.order(self.buyer1)
        self.wait()
        [receipt] = self.mail_to("buyer1@example.com")
        assert receipt.subject == "Your ticket for Concert"
        assert receipt.body.splitlines() == [
            "Seat A1 is yours.",
            f"We charged 25.00 EUR for order {order}.",
            f"Log in to see your ticket: http://127.0.0.1:8000/orders/{order}/ticket.svg",
        ]

    def test_an_hour_of_sales_reaches_the_organiser_as_one_mail(self):
        first = self.order(self.buyer1, "A1")
        self.wait()
        second = self.order(self.buyer2, "A2")
        self.wait(minutes=59)
        assert self.mail_to(ORGANISER) == []
        self.wait(minutes=1)
        [digest] = self.mail_to(ORGANISER)
        assert f"order {first}." in digest.body
        assert f"order {second}." in digest.body

    def test_a_report_goes_out_at_seven_each_morning(self):
        self.wait(hours=18, minutes=59)
        assert self.reports() == []
        self.wait(minutes=1)
        self.order(self.buyer1)
        self.wait()
        self.wait(days=1)
        assert self.reports() == ["0 of 3 seats sold, 0.00 EUR.", "1 of 3 seats sold, 25.00 EUR."]

    def test_a_show_opens_only_if_its_receipts_can_be_mailed(self):
        show = Show.ref("matinee", authorization_context=SYSTEM)
        with self.assertRaises(MessageFailed), self.assertLogs("django_actors"):
            show.open("Two\nlines", ORGANISER, ["A1"], Decimal(10))
        show.open("Matinee", ORGANISER, ["A1"], Decimal(10))
        self.wait()
        assert [m.subject for m in self.mail_to(ORGANISER)] == ["Matinee is on sale"]

    def reports(self):
        return [m.body for m in self.mail_to(ORGANISER) if m.subject == "Concert: morning report"]
