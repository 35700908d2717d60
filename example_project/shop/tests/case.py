from copy import deepcopy
from datetime import datetime, timedelta
from decimal import Decimal
from tempfile import TemporaryDirectory
from zoneinfo import ZoneInfo

import time_machine
from django.conf import settings
from django.contrib.auth.models import User
from django.core import mail
from django.test import TestCase

from django_actors import SYSTEM, testing
from django_actors.exceptions import Rejected
from payments.provider import GOOD_CARD
from shop.actors import Show

NOON = datetime(2030, 6, 3, 12, tzinfo=ZoneInfo("Europe/Berlin"))
ORGANISER = "organiser@example.com"


class ShopTestCase(TestCase):
    """A show with three seats and two buyers, at noon on a clock that the test moves."""

    def setUp(self):
        storages = deepcopy(settings.STORAGES)
        storages["tickets"]["OPTIONS"]["location"] = self.enterContext(TemporaryDirectory())
        # A coarse pattern is quick to draw.
        self.enterContext(self.settings(STORAGES=storages, TICKET_RESOLUTION=0.05))
        self.clock = self.enterContext(time_machine.travel(NOON, tick=False))
        self.buyer1 = User.objects.create_user("buyer1", "buyer1@example.com")
        self.buyer2 = User.objects.create_user("buyer2", "buyer2@example.com")
        self.show(SYSTEM).open("Concert", ORGANISER, ["A1", "A2", "A3"], Decimal("25.00"))
        self.wait()
        mail.outbox.clear()

    def show(self, context):
        return Show.ref("concert", authorization_context=context)

    def hold(self, buyer, seat="A1"):
        return self.show(buyer).hold(buyer.pk, seat)

    def checkout(self, buyer, seat="A1", card=GOOD_CARD, key=None):
        return self.show(buyer).checkout.using(idempotency_key=key)(buyer.pk, seat, card)

    def order(self, buyer, seat="A1", card=GOOD_CARD, key=None):
        self.hold(buyer, seat)
        return self.checkout(buyer, seat, card, key)

    def status(self, buyer, seat="A1"):
        return self.show(buyer).seat_map(buyer.pk)[seat].status

    def wait(self, **duration):
        """Move the clock, and do what a worker would."""
        self.clock.shift(timedelta(**duration))
        testing.drain(raise_errors=True)

    def mail_to(self, address):
        return [message for message in mail.outbox if message.to == [address]]

    def rejection(self, call, *args, **kwargs):
        with self.assertRaises(Rejected) as caught:
            call(*args, **kwargs)
        return caught.exception.code
