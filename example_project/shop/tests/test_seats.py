from datetime import timedelta
from decimal import Decimal

from django_actors import SYSTEM, testing
from shop.seats import SeatView
from shop.tests.case import NOON, ORGANISER, ShopTestCase


class SeatTests(ShopTestCase):
    def test_a_held_seat_is_refused_to_others_and_the_next_one_is_not(self):
        self.hold(self.buyer1)
        assert self.rejection(self.hold, self.buyer2) == "seat_taken"
        assert self.rejection(self.checkout, self.buyer2) == "not_held"
        assert self.hold(self.buyer2, "A2").status == "held"

    def test_a_new_hold_frees_the_last_whose_deadline_then_ends_nothing(self):
        self.hold(self.buyer1, "A1")
        self.wait(minutes=5)
        self.hold(self.buyer1, "A2")
        self.hold(self.buyer2, "A1")
        self.wait(minutes=6)
        assert [self.status(self.buyer2, "A1"), self.status(self.buyer1, "A2")] == ["held"] * 2

    def test_asking_for_a_taken_seat_keeps_the_hold(self):
        self.hold(self.buyer1, "A1")
        self.hold(self.buyer2, "A2")
        assert self.rejection(self.hold, self.buyer1, "A2") == "seat_taken"
        assert self.status(self.buyer1, "A1") == "held"

    def test_the_next_seat_can_be_held_once_a_payment_is_settled(self):
        self.order(self.buyer1, "A1")
        assert self.rejection(self.hold, self.buyer1, "A2") == "still_paying"
        self.wait()
        assert self.hold(self.buyer1, "A2").status == "held"
        assert self.status(self.buyer1, "A1") == "sold"

    def test_a_seat_must_exist(self):
        assert self.rejection(self.hold, self.buyer1, "Z9") == "no_such_seat"

    def test_a_sold_seat_is_never_sold_again(self):
        self.order(self.buyer1)
        self.wait(days=1)
        assert self.status(self.buyer1) == "sold"
        assert self.rejection(self.hold, self.buyer2) == "seat_taken"

    def test_opening_again_cannot_wipe_the_bookings(self):
        reopen = self.show(SYSTEM).open
        assert self.rejection(reopen, "Concert", ORGANISER, ["A1"], Decimal(1)) == "already_open"

    def test_a_buyer_sees_the_deadline_of_their_own_hold_only(self):
        self.hold(self.buyer1, "A1")
        self.hold(self.buyer2, "A2")
        assert self.show(self.buyer1).seat_map(self.buyer1.pk) == {
            "A1": SeatView("held", NOON + timedelta(minutes=10)),
            "A2": SeatView("taken"),
            "A3": SeatView("free"),
        }

    def test_a_hold_ends_after_ten_minutes_however_often_it_is_asked_for(self):
        self.hold(self.buyer1)
        self.wait(minutes=9, seconds=59)
        assert self.status(self.buyer1) == "held"
        self.hold(self.buyer1)
        self.wait(seconds=1)
        assert self.status(self.buyer1) == "free"
        assert self.hold(self.buyer2).status == "held"

    def test_a_hold_ends_on_time_when_the_worker_is_late(self):
        self.hold(self.buyer1)
        self.clock.shift(timedelta(minutes=10))
        assert self.rejection(self.checkout, self.buyer1) == "not_held"

    def test_a_seat_is_not_released_while_its_charge_is_in_flight(self):
        self.order(self.buyer1)
        self.clock.shift(timedelta(minutes=30))
        testing.drain(deliveries=False, raise_errors=True)
        assert self.status(self.buyer1) == "paying"
        self.wait()
        assert self.status(self.buyer1) == "sold"
