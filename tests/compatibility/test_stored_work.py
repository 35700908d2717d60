"""After `migrate`, the work that a release left unfinished gets done."""

from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

import pytest
from django.core.management import call_command

from django_actors import outbox
from django_actors.exceptions import AckError
from django_actors.models import Delivery, Message
from django_actors.testing import drain, fake_channel
from tests.compatibility import expected, releases
from tests.compatibility.actors import RECORDED_AT, Logbook

pytestmark = [pytest.mark.databases(*releases.DATABASES), pytest.mark.usefixtures("stored")]


def claim(held, name):
    """The record that the release gave, on one of today's for any field that is new."""
    outbox.enqueue("courier")
    [fresh] = Delivery.objects.claim(node_id="today", channels=["courier"])
    fields = held[f"claim {name}"]
    times = {k: datetime.fromisoformat(v) for k, v in fields.items() if v and k.endswith("_at")}
    ids = {k: UUID(v) for k, v in fields.items() if v and k.endswith("_id")}
    return replace(fresh, **fields | times | ids)


def test_what_was_not_yet_due_goes_on_waiting():
    with fake_channel("bulletin") as sent:
        drain()
    assert [each.payload for each in sent if not each.digest_id] == ["lapsed", "waiting", "posted"]
    assert [each.payload for each in sent if each.digest_id] == [
        "lapsed digest 1",
        "lapsed digest 2",
    ]
    lines = expected.lines()
    assert lines["new"] == ["first", "second"]
    assert not {"blocked", "reminded"} & set(lines)


def test_all_work_is_done_once_and_in_order(message, clock):
    clock.move_to(expected.NEXT_MORNING)
    drain(raise_errors=True)
    assert expected.lines() == expected.LINES
    assert expected.deliveries() == expected.DELIVERIES
    assert message("query").outcome().result == 1
    assert drain() == 0


@pytest.mark.parametrize(
    ("actor_id", "pending"),
    [("new", ["first", "second"]), ("rejoined", ["ahead", "rejoined", "behind"])],
)
def test_a_call_goes_behind_the_stored_messages(actor_id, pending):
    Logbook.ref(actor_id).note("today")
    assert expected.lines()[actor_id] == [*pending, "today"]


def test_reminders_keep_their_rhythm_and_time_zone(clock):
    def ran_by(hours, seconds=0):
        before = len(expected.lines().get("reminded", []))
        clock.move_to(RECORDED_AT + timedelta(hours=hours, seconds=seconds))
        drain(deliveries=False)
        return expected.lines().get("reminded", [])[before:]

    assert ran_by(20) == ["once", "every", "cron"]
    assert (ran_by(24, -1), ran_by(24)) == ([], ["every"])
    assert (ran_by(41, -1), ran_by(41)) == (["every"], ["cron"])


def test_reminders_keep_their_names(clock):
    book = Logbook.ref("reminded")
    assert book.drop("cron") is True
    book.plan("once", {"after": "9d"})
    clock.move_to(expected.NEXT_MORNING)
    drain(deliveries=False)
    assert book.snapshot().lines == ["every"]


def test_dead_work_can_be_retried_and_waiting_work_cancelled(held, message):
    assert message("dead").retry() is True
    assert message("retrying").cancel() is True
    call_command("actors_retry", held["delivery dead"])
    assert outbox.cancel(held["delivery waiting"]) is True
    drain()
    lines = expected.lines()
    assert lines["finished"] == ["called", "completed", "dead"]
    assert lines["blocked"] == ["parked", "woken", "last"]
    assert lines["told"][-1] == "dead success: sent"
    assert expected.deliveries()["waiting"] == ("suppressed", 0, None)


def test_only_the_claim_that_still_holds_can_ack_and_its_report_arrives(held):
    drain()
    with pytest.raises(AckError):
        outbox.ack(claim(held, "stale"), outbox.Success("stale"))
    outbox.ack(claim(held, "held"), outbox.Success("at last"))
    drain()
    assert expected.lines()["owed"] == ["completed: 1", "held success: at last"]


def test_an_expired_claim_is_taken_over_and_its_digest_keeps_its_id(held):
    taken = Delivery.objects.claim_digest(node_id="today", channels=["bulletin"])
    assert [str(each.digest_id) for each in taken] == [held["claim in digest"]["digest_id"]] * 2
    with pytest.raises(AckError):
        outbox.ack(claim(held, "in digest"), outbox.Success())
    outbox.ack(claim(held, "lapsed"), outbox.Success("nobody took this one"))


def test_mail_is_sent_when_its_channel_is_resumed(held, mailoutbox):
    drain()
    assert mailoutbox == []
    call_command("actors_resume", "email")
    drain()
    [mail] = mailoutbox
    assert (mail.to, mail.cc) == (["ada@example.com"], ["box@example.com"])
    assert (mail.subject, mail.body) == ("Tickets", "Seat A1.")
    assert held["delivery paused"] in mail.message()["Message-ID"]


def test_finished_rows_are_pruned_when_their_time_comes(clock):
    def finished_after(days):
        clock.move_to(RECORDED_AT + timedelta(days=days))
        call_command("actors_prune")
        return [model.objects.exclude(finished_at=None).count() for model in (Message, Delivery)]

    assert [finished_after(days) for days in (29, 31, 179, 181)] == [
        [19, 5],
        [2, 1],
        [2, 1],
        [0, 0],
    ]
