"""A key never runs twice: pruning leaves a hash, until something is meant to delete that."""

import io
from datetime import timedelta

import pytest
import time_machine
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

import django_actors
from django_actors import SYSTEM, outbox
from django_actors.exceptions import DeliveryPruned, MessagePruned
from django_actors.mailbox.store.maintenance import KEY_HASHES_AT_ONCE
from django_actors.models import Delivery, Instance, Message
from django_actors.models.key_hash import KeyHash
from django_actors.tasks import using
from django_actors.testing import drain
from tests.harness.markers import columns_holding
from tests.lookup.till import ENDINGS, Till, finish, prune, starts
from tests.tasks.actors import echo
from tests.tasks.framework import ours

pytestmark = pytest.mark.django_db


@pytest.fixture
def forgetful(actors_settings):
    """No actor remembers a key, so only a hash can stop a resend."""
    actors_settings(RETAINED_IDEMPOTENCY_KEYS=0)


@pytest.fixture
def clock():
    with time_machine.travel(timezone.now(), tick=False) as traveller:
        yield traveller


def run_prune(*arguments):
    call_command("actors_prune", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def deliver(key="k", recipient="ada", channel="echo"):
    return outbox.enqueue(channel, recipient=recipient, payload="tea", idempotency_key=key)


def mail(recipient):
    payload = {"subject": "Receipt", "body": "Thank you."}
    return outbox.enqueue("email", recipient=recipient, payload=payload, idempotency_key="k")


def test_with_the_default_settings_the_first_of_65_charges_is_not_made_again(till, clock):
    for number in range(65):
        finish(till, number)
    clock.shift(timedelta(days=31))
    assert "Deleted 65 message(s)" in run_prune()
    clock.shift(timedelta(days=3650))
    run_prune()
    with pytest.raises(MessagePruned):
        till.pay.using(idempotency_key=0)()
    assert till.pay.using(idempotency_key=65)() == 66


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_way_of_sending_runs_a_pruned_key(till, forgetful, ending):
    finish(till, "k", ending=ending)
    prune()
    pay = till.pay.using(idempotency_key="k")
    for send in pay, pay.enqueue:
        with pytest.raises(MessagePruned):
            send()
        for block in transaction.atomic, django_actors.bulk:
            with block(), pytest.raises(MessagePruned):
                send()
    drain()
    assert (len(starts), Message.objects.count()) == (1, 0)


def test_a_hash_stops_only_its_own_key_on_its_own_actor(till, forgetful):
    finish(till, "k")
    prune()
    assert [till.pay.using(idempotency_key=key)() for key in ("K", "k ")] == [2, 3]
    assert Till.ref("t2").pay.using(idempotency_key="k")() == 1


def test_a_hash_keeps_no_text_and_a_row_with_no_key_leaves_none(till, forgetful):
    finish(till, "zq-marker", memo="zq-marker")
    finish(till, None)
    deliver("zq-marker", "zq-marker")
    deliver(None)
    drain()
    prune()
    assert (KeyHash.objects.count(), columns_holding("zq-marker")) == (2, set())


def test_a_lookup_cannot_tell_a_hashed_key_from_an_unused_one(till, forgetful):
    finish(till, "k")
    prune()
    assert till.find_by(idempotency_key="k") is None
    assert till.find_by(idempotency_key="k", authorization_context=SYSTEM) is None


def test_a_destroy_makes_its_own_keys_new(till, forgetful):
    other = Till.ref("t2")
    for actor in till, other:
        finish(actor, "k", ending="rejected")
    prune()
    assert [till.destroy(), till.destroy()] == [True, False]
    assert till.pay.using(idempotency_key="k")() == 1
    with pytest.raises(MessagePruned):
        other.pay.using(idempotency_key="k")()


def test_an_actor_that_expires_takes_its_hashes_along(till, clock, monkeypatch):
    monkeypatch.setattr(Till, "actor_expires_after", "90d")
    for number in range(KEY_HASHES_AT_ONCE + 1):
        till.pay.using(idempotency_key=number).enqueue()
    drain()
    clock.shift(timedelta(days=89))
    run_prune()
    assert KeyHash.objects.count() == KEY_HASHES_AT_ONCE + 1
    clock.shift(timedelta(days=2))
    run_prune()
    assert (KeyHash.objects.count(), Instance.objects.count()) == (0, 0)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("end", [lambda row: drain(), lambda row: outbox.cancel(row.delivery_id)])
def test_a_pruned_delivery_is_not_sent_again(end):
    end(deliver())
    prune()
    with pytest.raises(DeliveryPruned, match="'k'") as pruned:
        deliver()
    for block in transaction.atomic, django_actors.bulk:
        with block(), pytest.raises(DeliveryPruned):
            deliver()
    assert (pruned.value.idempotency_key, Delivery.objects.count()) == ("k", 0)
    deliver(key="K")
    deliver(recipient="bob")
    assert Delivery.objects.count() == 2


def test_a_pruned_task_does_not_run_again(settings):
    settings.TASKS = {"default": ours()}
    using(echo, idempotency_key="k").enqueue(1)
    drain()
    prune()
    with pytest.raises(DeliveryPruned):
        using(echo, idempotency_key="k").enqueue(1)
    assert not Delivery.objects.exists()


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_delivery_whose_key_is_sent_and_pruned_meanwhile_is_not_stored(race):
    def overtake():
        deliver()
        drain()
        prune()

    def before_insert(execute, sql, *arguments):
        if "INSERT INTO" in sql:
            assert race(overtake) == [None]
        return execute(sql, *arguments)

    with connection.execute_wrapper(before_insert), pytest.raises(DeliveryPruned):
        deliver()
    assert not Delivery.objects.exists()


def test_an_erasure_makes_its_recipients_keys_new(mailoutbox):
    mail("Ada <Ada@Example.com>")
    mail("bob@example.com")
    deliver(recipient="ada@example.com")
    drain()
    prune()
    outbox.erase("ada@example.com", "email")
    mail("Ada <Ada@Example.com>")
    for stopped in lambda: mail("bob@example.com"), lambda: deliver(recipient="ada@example.com"):
        with pytest.raises(DeliveryPruned):
            stopped()
    outbox.erase("ada@example.com")
    assert deliver(recipient="ada@example.com") == Delivery.objects.get()


def test_key_retention_counts_from_the_end_of_the_work(till, forgetful, clock, actors_settings):
    actors_settings(KEY_RETENTION="90d")
    finish(till, "k")
    deliver()
    drain()
    clock.shift(timedelta(days=89))
    assert "key hash" not in run_prune("--older-than=0s")
    with pytest.raises(MessagePruned):
        till.pay.using(idempotency_key="k")()
    clock.shift(timedelta(days=2))
    assert "Would delete 2 key hash(es)" in run_prune("--dry-run")
    assert "Deleted 2 key hash(es)" in run_prune()
    assert till.pay.using(idempotency_key="k")() == 2
    assert deliver() == Delivery.objects.get()


@pytest.mark.processes
def test_a_worker_leaves_hashes_and_deletes_those_past_their_retention(spawn):
    for key in "old", "new":
        deliver(key)
    drain()
    for key, days in ("old", 91), ("new", 31):
        ended = timezone.now() - timedelta(days=days)
        Delivery.objects.filter(idempotency_key=key).update(finished_at=ended)
    assert spawn.unsupervised_worker("--burst", actors={"KEY_RETENTION": "90d"}).wait() == 0
    with pytest.raises(DeliveryPruned):
        deliver("new")
    assert deliver("old") == Delivery.objects.get()


def test_key_retention_refuses_a_bare_number(actors_settings):
    actors_settings(KEY_RETENTION=90)
    with pytest.raises(ImproperlyConfigured, match="KEY_RETENTION"):
        run_prune()


@pytest.mark.databases("postgres")
@pytest.mark.django_db(transaction=True)
def test_the_hash_costs_no_round_trip_on_postgresql(till):
    def queries(send):
        with CaptureQueriesContext(connection) as captured:
            send()
        return len([query for query in captured if "NOTIFY" not in query["sql"].upper()])

    finish(till, "first")
    assert queries(till.pay.using(idempotency_key="call")) == queries(till.pay)
    assert queries(till.pay.using(idempotency_key="enqueue").enqueue) == 1
    assert queries(deliver) == 1
