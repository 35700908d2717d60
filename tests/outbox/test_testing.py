"""`drain` and `fake_channel`, in each kind of test that a project writes."""

import pytest
import time_machine
from django.test import TestCase, TransactionTestCase
from django.utils import timezone

from django_actors import outbox, testing
from django_actors.exceptions import UnknownChannel
from django_actors.models import Delivery, Message
from tests.outbox.actors import Clerk, Listener, heard
from tests.outbox.queues import DAY, HOUR, ids, stored
from tests.testapp.models import Note


class InAnyKindOfTest:
    def test_drain_follows_a_turn_to_its_delivery_and_back(self):
        Listener.ref("l").send.enqueue()
        with testing.fake_channel("echo", result={"id": "ch_1"}) as sent:
            testing.drain()
        assert [delivery.payload for delivery in sent] == [{"from": "l"}]
        assert Listener.ref("l").snapshot().reports == 1
        assert heard[-1].result == {"id": "ch_1"}

    def test_raise_errors_raises_a_turns_error_once_it_is_recorded(self):
        message = Clerk.ref("c").fail.enqueue()
        with pytest.raises(ValueError, match="broken"):
            testing.drain(raise_errors=True)
        assert message.outcome().attempts == 1

    def test_a_channels_database_error_is_a_retry_as_it_is_in_a_worker(self):
        made = [outbox.enqueue("outbox.note", payload=text) for text in ("same", "same", "other")]
        testing.drain()
        assert [stored(row).status for row in made] == ["success", "pending", "success"]
        assert "IntegrityError" in stored(made[1]).error
        assert Note.objects.count() == 2


class UnderTestCase(InAnyKindOfTest, TestCase):
    pass


class UnderTransactionTestCase(InAnyKindOfTest, TransactionTestCase):
    pass


@pytest.mark.django_db
class TestUnderPytest(InAnyKindOfTest):
    def test_deliveries_can_be_left_unsent(self):
        Listener.ref("l").send.enqueue()
        testing.drain(deliveries=False)
        assert Delivery.objects.get().status == "pending"

    def test_only_what_is_due_runs_and_time_travel_makes_it_due(self, queue):
        delivery = queue.enqueue(run_after=HOUR)
        message = Clerk.ref("c").price.using(run_after=HOUR).enqueue()
        testing.drain()
        assert (stored(delivery).status, message.outcome().status) == ("pending", "scheduled")
        with time_machine.travel(timezone.now() + DAY, tick=False):
            testing.drain()
        assert (stored(delivery).status, message.outcome().status) == ("success", "completed")

    def test_the_report_of_a_delivery_that_expires_is_run_too(self, queue):
        queue.enqueue(expires_at=timezone.now() - HOUR, reply_to=Listener.ref("l").delivered)
        testing.drain()
        assert Listener.ref("l").snapshot().reports == 1

    def test_errors_are_only_recorded_by_default(self):
        message = Clerk.ref("c").fail.enqueue()
        testing.drain()
        assert message.outcome().error.message == "broken"

    def test_raise_errors_raises_a_channels_error_once_it_is_recorded(self, queue):
        delivery = queue.enqueue()
        with (
            testing.fake_channel("echo", result=OSError("down")),
            pytest.raises(OSError, match="down"),
        ):
            testing.drain(raise_errors=True)
        assert (stored(delivery).status, stored(delivery).attempts) == ("pending", 1)

    def test_raise_errors_raises_for_a_result_that_cannot_be_stored(self):
        Clerk.ref("c").text.enqueue(2**20)
        with pytest.raises(ValueError, match="result"):
            testing.drain(raise_errors=True)
        delivery = outbox.enqueue("echo")
        with testing.fake_channel("echo", result={1}), pytest.raises(ValueError, match="result"):
            testing.drain(raise_errors=True)
        assert stored(delivery).status == "dead"

    def test_raise_errors_does_not_raise_a_rejection(self):
        message = Clerk.ref("c").refuse.enqueue()
        testing.drain(raise_errors=True)
        assert message.outcome().status == "rejected"

    def test_max_turns_allows_exactly_that_many(self):
        Clerk.ref("c").count_down.enqueue(5)
        testing.drain(max_turns=5)
        assert Message.objects.filter(status="completed").count() == 5
        Clerk.ref("c").count_down.enqueue(6)
        with pytest.raises(RuntimeError, match="max_turns"):
            testing.drain(max_turns=5)

    def test_max_turns_stops_deliveries_that_breed(self):
        outbox.enqueue("echo")
        with (
            testing.fake_channel("echo", result=lambda delivery: outbox.enqueue("echo").channel),
            pytest.raises(RuntimeError, match="max_turns"),
        ):
            testing.drain(max_turns=5)

    def test_a_fake_records_instead_of_sending_and_ends_with_its_block(self, queue):
        faked, other = queue.enqueue("outbox.note", payload="fake"), queue.enqueue()
        with testing.fake_channel("outbox.note") as sent:
            testing.drain()
        with pytest.raises(KeyError), testing.fake_channel("outbox.note"):
            raise KeyError
        queue.enqueue("outbox.note", payload="real")
        testing.drain()
        assert ids(sent) == ids([faked])
        assert (stored(faked).status, stored(other).status) == ("success", "success")
        assert Note.objects.get().text == "real"

    def test_a_fake_may_give_a_verdict_and_keeps_the_channels_options(self, queue):
        delivery = queue.enqueue("outbox.thrice")
        with testing.fake_channel("outbox.thrice", result=outbox.Retry("no", after=0)) as sent:
            testing.drain()
        assert ids(sent) == ids([delivery] * 3)
        assert stored(delivery).status == "dead"

    def test_a_fake_may_raise_an_exception_or_its_class(self, queue):
        for error in ConnectionError, ConnectionError("down"):
            delivery = queue.enqueue()
            with testing.fake_channel(delivery.channel, result=error):
                testing.drain()
            assert (stored(delivery).status, stored(delivery).attempts) == ("pending", 1)
            outbox.cancel(delivery.delivery_id)

    def test_an_unknown_channel_cannot_be_faked(self):
        with pytest.raises(UnknownChannel), testing.fake_channel("ecko"):
            pass
