from decimal import Decimal
from io import StringIO

from django.core.management import call_command

from django_actors import outbox, testing
from django_actors.models import Delivery
from payments.models import Charge
from payments.provider import DECLINED_CARD, GOOD_CARD
from shop.actors import charge
from shop.models import Order
from shop.tests.case import ORGANISER, ShopTestCase


def charge_and_lose_the_reply(delivery):
    charge(delivery)
    return outbox.Retry("The provider did not answer.")


class PaymentTests(ShopTestCase):
    def losing_replies(self):
        self.enterContext(self.assertLogs("django_actors", "WARNING"))
        return testing.fake_channel("charge", result=charge_and_lose_the_reply)

    def test_a_checkout_that_is_retried_charges_once(self):
        order = self.order(self.buyer1, key="k1")
        assert self.checkout(self.buyer1, key="k1") == order
        assert self.rejection(self.checkout, self.buyer1, key="k2") == "already_ordered"
        with testing.fake_channel("charge", result={"paid": True}) as sent:
            testing.drain(raise_errors=True)
        assert [delivery.payload for delivery in sent] == [
            {"order": order, "card": GOOD_CARD, "amount": "25.00"}
        ]
        assert Order.objects.get().status == "paid"

    def test_a_charge_that_is_sent_twice_is_taken_once(self):
        self.order(self.buyer1)
        with self.losing_replies():
            self.wait()
        assert (Charge.objects.count(), self.status(self.buyer1)) == (1, "paying")
        self.wait(minutes=1)
        assert Charge.objects.get().amount == Decimal("25.00")
        assert self.status(self.buyer1) == "sold"

    def test_after_a_decline_the_buyer_can_try_another_card(self):
        self.order(self.buyer1, card=DECLINED_CARD)
        self.wait()
        assert Order.objects.get().status == "unpaid"
        assert self.mail_to(self.buyer1.email) == []
        self.checkout(self.buyer1)
        self.wait(minutes=20)
        assert self.status(self.buyer1) == "sold"

    def test_a_decline_does_not_make_the_hold_longer(self):
        self.order(self.buyer1, card=DECLINED_CARD)
        self.wait(minutes=9)
        assert self.status(self.buyer1) == "held"
        self.wait(minutes=1)
        assert self.status(self.buyer1) == "free"

    def test_a_decline_after_the_deadline_frees_the_seat(self):
        self.order(self.buyer1, card=DECLINED_CARD)
        self.wait(minutes=11)
        assert self.status(self.buyer1) == "free"

    def test_a_charge_cancelled_before_it_was_sent_is_unpaid(self):
        self.order(self.buyer1)
        outbox.cancel(Delivery.objects.get(channel="charge").delivery_id)
        self.wait()
        assert (Order.objects.get().status, self.status(self.buyer1)) == ("unpaid", "held")

    def test_a_dead_charge_keeps_the_seat_until_a_retry_learns_the_truth(self):
        self.order(self.buyer1)
        with self.losing_replies() as sent:
            for _ in range(8):
                self.wait(hours=1)
        assert Order.objects.get().status == "unknown"
        assert self.rejection(self.hold, self.buyer2) == "seat_taken"
        assert self.rejection(self.checkout, self.buyer1) == "already_ordered"
        [alert] = self.mail_to(ORGANISER)
        assert f"actors_retry {sent[0].delivery_id}" in alert.body

        call_command("actors_retry", str(sent[0].delivery_id), stdout=StringIO())
        self.wait()
        assert (Order.objects.get().status, Charge.objects.count()) == ("paid", 1)
        assert len(self.mail_to(self.buyer1.email)) == 1

    def test_a_buyer_who_could_get_no_receipt_is_not_charged(self):
        for email in "", "buyer1":
            self.buyer1.email = email
            self.buyer1.save()
            assert self.rejection(self.order, self.buyer1) == "no_email"
        assert not Delivery.objects.filter(channel="charge").exists()
