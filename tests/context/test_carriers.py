"""Which values travel with work, and how carriers are declared."""

from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from uuid import uuid4

import pytest
import time_machine
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import carriers, outbox
from django_actors.exceptions import InvalidPayload, MessageFailed, PayloadTooLarge
from django_actors.models import Delivery, Message
from django_actors.signals import delivery_finished, message_finished
from django_actors.testing import drain
from tests.context.actors import CARRY, Recorder, carried_values, found, note_carrier
from tests.context.conftest import NOTHING, sender
from tests.faults.workers import all_finished

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("carrying")]

STOPS = ["turn", "reminder", "message", "its report", "delivery", "delivery report"]
SENDS = {
    "call": Recorder.ref("w").look,
    "enqueue": Recorder.ref("w").look.enqueue,
    "delivery": lambda: outbox.enqueue("context.look"),
}


class Scripted(carriers.Carrier):
    name = "scripted"

    def __init__(self, restore=nullcontext, name="scripted"):
        self.script, self.name = restore, name

    def capture(self):
        return "value"

    def restore(self, value):
        return self.script(value)


def drained():
    drain()
    return all_finished()


def test_values_reach_all_that_follows_from_a_send_also_after_a_retry(eventually):
    with sender("acme", {"user": [7]}) as expected:
        Recorder.ref("w").set_off.enqueue()
    eventually(drained)

    assert Recorder.ref("w").snapshot().seen == dict.fromkeys(STOPS, expected)
    assert carried_values() == NOTHING


@pytest.mark.slow
@pytest.mark.django_db(transaction=True)
def test_they_reach_another_process_after_it_has_crashed(worker, eventually, tmp_path):
    with sender("acme", "n") as expected:
        Recorder.ref("w").set_off.enqueue(str(tmp_path))
    supervisor = worker(CARRY=CARRY)
    eventually(all_finished, 50, interval=0.1)

    assert len(supervisor.worker_failures) == 2
    assert Recorder.ref("w").snapshot().seen == dict.fromkeys(STOPS, expected)


def test_each_occurrence_of_a_reminder_has_the_values_that_it_was_set_with():
    with sender("acme") as expected:
        Recorder.ref("w").repeat()
    for hours in 1, 2:
        with time_machine.travel(timezone.now() + timedelta(hours=hours, minutes=hours)):
            drain()

    occurrences = Message.objects.filter(origin="reminder", status="completed")
    assert [message.result for message in occurrences] == [expected] * 2


def test_the_report_of_cancelled_work_has_its_values():
    recorder = Recorder.ref("w")
    with sender("acme") as expected:
        message = recorder.look.using(reply_to=recorder.answered).enqueue()
        delivery = outbox.enqueue("context.look", reply_to=recorder.delivered)
    with sender(None, "support"):
        message.cancel()
        outbox.cancel(delivery.delivery_id)
    drain()

    seen = recorder.snapshot().seen
    assert (seen["its report"], seen["delivery report"]) == (expected, expected)


def test_a_caller_runs_earlier_mail_with_that_mails_values():
    recorder = Recorder.ref("w")
    with sender("acme", language="fr") as theirs:
        earlier = recorder.look.enqueue()
    with sender("bolt") as ours:
        assert [recorder.look(), recorder.peek(), carried_values()] == [ours] * 3
    assert earlier.outcome().result == theirs


def test_a_resent_key_keeps_the_first_sends_values():
    look = Recorder.ref("w").look.using(idempotency_key="k")
    with sender("acme", "first") as first:
        look.enqueue()
        delivery = outbox.enqueue("context.look", idempotency_key="k")
    with sender("acme", "second", "fr", "Asia/Dubai"):
        assert look() == first
        assert outbox.enqueue("context.look", idempotency_key="k") == delivery
        drain()
    assert found == [first]


@pytest.mark.django_db(transaction=True)
def test_callbacks_and_receivers_have_the_values():
    def hear(**details):
        found.append(carried_values())

    with sender("acme") as expected:
        Recorder.ref("w").call_back.enqueue()
        outbox.enqueue("echo")
    for signal in message_finished, delivery_finished:
        signal.connect(hear)
    with sender("bolt"):
        drain()

    assert found == [expected] * 3


def test_a_time_zone_with_no_name_travels_as_its_offset():
    with timezone.override(timezone.get_fixed_timezone(-210)):
        sent = Recorder.ref("w").look.enqueue()
    drain()
    assert sent.outcome().result[3] == "-0330"


def test_a_value_whose_carrier_this_process_lacks_is_ignored(actors_settings):
    with sender(None, "dropped"):
        sent = Recorder.ref("w").look.enqueue()
        outbox.enqueue("context.look")
    actors_settings(CARRY=[])
    drain()
    assert [sent.outcome().result, *found] == [NOTHING] * 2


def test_a_claim_by_hand_shows_the_values():
    with sender("acme"):
        assert outbox.enqueue("context.look").carried["tenant"] == "acme"
    [claimed] = Delivery.objects.claim(node_id="n")
    assert claimed.carried == {"tenant": "acme", "language": "de", "time_zone": "Europe/Berlin"}


def test_restore_is_given_none_where_nothing_was_stored(actors_settings):
    given = []
    sent = Recorder.ref("w").look.enqueue()
    actors_settings(CARRY=[Scripted(lambda value: nullcontext(given.append(value)))])
    drain()
    assert (given, sent.outcome().status) == ([None], "completed")


@contextmanager
def failing_on_entry(value):
    raise LookupError("no such tenant")
    yield


@contextmanager
def failing_on_exit(value):
    yield
    raise LookupError("no such tenant")


@pytest.mark.parametrize(
    ("restore", "text"),
    [
        (failing_on_entry, "no such tenant"),
        (failing_on_exit, "no such tenant"),
        (lambda value: None, "'scripted': restore() gave NoneType"),
    ],
)
def test_a_restore_that_fails_fails_the_attempt_and_keeps_none_of_it(
    actors_settings, restore, text
):
    recorder = Recorder.ref("w")
    actors_settings(CARRY=[Scripted(lambda value: restore(value) if value else nullcontext())])
    failing = recorder.look.using(max_attempts=1).enqueue("failed")
    delivery = outbox.enqueue("context.look")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scripted, "capture", lambda self: None)
        recorder.look.enqueue("next")
    drain()

    delivery.refresh_from_db()
    assert text in failing.outcome().error.message
    assert text in delivery.error
    assert list(recorder.snapshot().seen) == ["next"]


def test_a_carrier_cannot_swallow_a_turns_failure(actors_settings):
    actors_settings(CARRY=[Scripted(lambda value: suppress(Exception))])
    with pytest.raises(MessageFailed, match="ValueError"):
        Recorder.ref("w").look(failures=1)


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (uuid4(), InvalidPayload),
        ({"at": (1, 2)}, InvalidPayload),
        (float("nan"), InvalidPayload),
        ("x" * 5000, PayloadTooLarge),
        ("x" * 4080, PayloadTooLarge),
    ],
    ids=["uuid", "tuple", "nan", "too large", "too large with the others"],
)
def test_a_value_that_cannot_be_stored_is_refused_by_its_carriers_name(send, value, error):
    with sender("acme", value), pytest.raises(error, match="Carrier 'note'"):
        send()
    assert not Message.objects.exists()
    assert not Delivery.objects.exists()
    with sender("acme", "x" * 4000):
        send()


@pytest.mark.parametrize(
    ("carry", "text"),
    [
        (["django_actors.carriers.langauge"], "langauge"),
        (["tests.context.actors.tenant"], "is ContextVar, expected a Carrier"),
        ("django_actors.carriers.language", "expected a list"),
        (
            [note_carrier, carriers.variable(ContextVar("note"))],
            "two carriers have the name 'note'",
        ),
        ([Scripted(name="")], "has the name ''"),
        ([Scripted(name="a]b")], "has the name 'a]b'"),
        ([carriers.Carrier], "abstract"),
        ([Scripted(name=str(n)) for n in range(33)], "at most 32"),
    ],
)
def test_a_wrong_list_of_carriers_is_named_and_nothing_is_stored(actors_settings, carry, text):
    actors_settings(CARRY=carry)
    [error] = [e for e in checks.run_checks(tags=["django_actors"]) if e.is_serious()]
    assert text in error.msg
    for send in SENDS.values():
        with pytest.raises(ImproperlyConfigured, match="CARRY"):
            send()
    assert not Message.objects.exists()
    assert not Delivery.objects.exists()


def test_carrying_costs_no_statement_and_without_it_nothing_is_stored(actors_settings):
    def statements():
        with CaptureQueriesContext(connection) as captured, sender("acme"):
            for send in SENDS.values():
                send()
            drain()
        return [query["sql"] for query in captured]

    statements()
    carried = statements()
    actors_settings(CARRY=[])
    plain = statements()

    assert len(carried) == len(plain)
    assert [sql for sql in carried if "INSERT" in sql and "carried" in sql]
    assert not [sql for sql in plain if "INSERT" in sql and "carried" in sql]
