from django.contrib.auth.models import AnonymousUser, User
from django.urls import reverse

from django_actors import find_by
from django_actors.exceptions import Unauthorized
from shop.tests.case import ShopTestCase


class AccessTests(ShopTestCase):
    def test_nobody_acts_or_reads_in_a_buyers_name(self):
        for other in self.buyer2, AnonymousUser(), None:
            with self.assertRaises(Unauthorized):
                self.show(other).hold(self.buyer1.pk, "A1")
            with self.assertRaises(Unauthorized):
                self.show(other).seat_map(self.buyer1.pk)
            with self.assertRaises(Unauthorized):
                self.show(other).overview.peek(self.buyer1.pk)
        assert self.hold(self.buyer1).status == "held"

    def test_a_deactivated_buyer_is_refused(self):
        self.buyer1.is_active = False
        with self.assertRaises(Unauthorized):
            self.hold(self.buyer1)

    def test_a_buyer_cannot_release_seats_or_read_the_whole_state(self):
        with self.assertRaises(Unauthorized):
            self.show(self.buyer1).release("A1")
        with self.assertRaises(Unauthorized):
            self.show(self.buyer1).snapshot()

    def test_only_the_buyer_finds_a_checkout(self):
        order = self.order(self.buyer1, key="k1")
        message = self.show(self.buyer1).find_by(idempotency_key="k1")
        assert message.outcome().result == order
        assert self.show(self.buyer2).find_by(idempotency_key="k1") is None
        assert find_by(request_id=message.request_id, authorization_context=self.buyer2) is None

    def test_the_admin_shows_an_order_but_cannot_change_it(self):
        page = reverse("admin:shop_order_change", args=[self.order(self.buyer1)])
        self.client.force_login(User.objects.create_superuser("organiser"))
        self.assertContains(self.client.get(page), "buyer1@example.com")
        assert self.client.post(page, {"status": "paid"}).status_code == 403
