import json

from django_actors.models import Instance, Message
from payments.provider import GOOD_CARD
from shop.models import Order
from shop.tests.case import ShopTestCase

SHOW = "/shows/concert/"


class ViewTests(ShopTestCase):
    def setUp(self):
        super().setUp()
        self.client.force_login(self.buyer1)

    def post(self, url, key="key", **body):
        headers = {"Idempotency-Key": key} if key else {}
        return self.client.post(url, body, content_type="application/json", headers=headers)

    def watched(self, query=""):
        return json.loads(self.client.get(f"{SHOW}seats{query}").text.partition("data: ")[2])

    def test_the_buyer_is_whoever_is_logged_in(self):
        self.post(f"{SHOW}hold", seat="A1", buyer=self.buyer2.pk)
        assert [self.status(self.buyer1), self.status(self.buyer2)] == ["held", "taken"]

    def test_a_checkout_needs_a_key_and_that_key_orders_once(self):
        self.hold(self.buyer1)
        statuses = [
            self.post(f"{SHOW}checkout", key, seat="A1", card=GOOD_CARD).status_code
            for key in (None, "key", "key")
        ]
        assert (statuses, Order.objects.count()) == ([400, 200, 200], 1)

    def test_a_key_is_the_buyers_own(self):
        assert self.post(f"{SHOW}hold", seat="A1").status_code == 200
        assert self.post(f"{SHOW}hold", seat="A2").status_code == 422
        self.client.force_login(self.buyer2)
        assert self.post(f"{SHOW}hold", seat="A2").status_code == 200

    def test_watching_shows_nothing_of_other_buyers_and_stores_nothing(self):
        self.order(self.buyer2, "A2")
        self.hold(self.buyer1)
        self.show(self.buyer2).hold.enqueue(self.buyer2.pk, "A3")
        stored = Message.objects.count()
        state = self.watched(f'?arguments={{"buyer":{self.buyer2.pk}}}')
        assert [seat["status"] for seat in state["seats"].values()] == ["held", "taken", "free"]
        assert (state["seats"]["A2"]["held_until"], state["seconds_left"]) == (None, 600)
        assert (state["orders"], Message.objects.count()) == ([], stored)

    def test_a_made_up_show_is_not_found_and_not_created(self):
        for name in "other", "x" * 256:
            assert self.client.get(f"/shows/{name}/").status_code == 404
            assert self.post(f"/shows/{name}/hold", seat="A1").status_code == 404
        assert Instance.objects.count() == 1

    def test_the_list_of_shows_gives_their_terms(self):
        text = " ".join(self.client.get("/").text.split())
        assert "25.00 EUR a seat, held for 10 minutes" in text

    def test_pages_need_a_login(self):
        pages = "/", SHOW, f"{SHOW}seats"
        assert [self.client.get(page).status_code for page in pages] == [200] * 3
        self.client.logout()
        assert [self.client.get(page).status_code for page in pages] == [302, 302, 403]
