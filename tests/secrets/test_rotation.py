"""`actors_migrate --reencrypt`, after which an old key can go."""

import threading
from datetime import timedelta
from functools import partial
from io import StringIO

import pytest
import time_machine
from cryptography.fernet import Fernet
from django.db import connection, transaction
from django.utils import timezone
from pydantic import SecretStr

import django_actors
from django_actors import outbox
from django_actors.exceptions import IdempotencyConflict, MessagePruned
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.harness.markers import all_stored
from tests.secrets.actors import Safe, log_in, seen
from tests.secrets.rows import (
    GRANT,
    LOGIN,
    NEW,
    OLD,
    OTHER,
    SECRET,
    plant,
    safe,
    tokens,
)

pytestmark = pytest.mark.django_db


@pytest.fixture
def reencrypt(command):
    return partial(command, "actors_migrate", "--reencrypt")


def assert_all_are_under(key):
    assert [Fernet(key).decrypt(token) for token in tokens(all_stored())]


def test_every_secret_opens_and_every_key_replays_without_the_old_key(keys, command, reencrypt):
    plant()
    updated_at, messages = Instance.objects.get().updated_at, Message.objects.count()
    keys(NEW, OLD)
    counts = f"1 instance, {messages} messages, 1 delivery."
    before = all_stored()
    assert reencrypt("--dry-run").code == 0
    checked = reencrypt("--check")
    assert (checked.code, checked.output) == (1, f"To re-encrypt: {counts}\n")
    assert all_stored() == before
    done = reencrypt()
    assert (done.code, done.output.splitlines()[0]) == (0, f"Re-encrypted {counts}")
    assert reencrypt("--check").code == 0
    assert_all_are_under(NEW)
    assert Instance.objects.get().updated_at == updated_at

    keys(NEW)
    assert safe.given() == ["password", "user"]
    assert outbox.wait(Delivery.objects.get().delivery_id).result == GRANT
    assert safe.put.using(idempotency_key="put")(SECRET) == SECRET
    command("actors_prune", "--older-than=0s")
    with pytest.raises(MessagePruned):
        safe.put.using(idempotency_key="put")(SECRET)
    with pytest.raises(IdempotencyConflict):
        safe.put.using(idempotency_key="put")(OTHER)
    with time_machine.travel(timezone.now() + timedelta(minutes=61)):
        drain(raise_errors=True)
    assert seen[-1] == (SECRET, SECRET)


def test_what_is_copied_to_another_row_is_under_the_first_key_at_once(keys):
    safe.repeat(SECRET)
    safe.put.using(idempotency_key="k", reply_to=partial(safe.heard, bound=SECRET)).enqueue(SECRET)
    safe.connect.enqueue(LOGIN)
    log_in.enqueue(payload=LOGIN, reply_to=partial(safe.connected, bound=SECRET))
    old = tokens(all_stored())
    keys(NEW, OLD)
    with time_machine.travel(timezone.now() + timedelta(minutes=61)):
        drain(raise_errors=True)
    assert len(seen) == 6
    assert sorted(token for token in tokens(all_stored()) if token in old) == sorted(old)


def test_it_names_what_it_cannot_open_and_does_the_rest(keys, reencrypt):
    lost = Safe.ref("lost").put.enqueue(SECRET)
    third = Fernet.generate_key()
    keys(third)
    safe.put(SECRET)
    keys(NEW, third)
    named = StringIO()
    run = reencrypt(stderr=named)
    assert run.code == 1
    assert "Re-encrypted 1 instance, 1 message, 0 deliveries." in run.output
    assert "opens a secret of 0 instances, 1 message" in run.error
    assert str(lost.request_id) in named.getvalue()
    keys(NEW, OLD)
    assert reencrypt().code == 0
    keys(NEW)
    assert lost.wait() == SECRET


def test_it_needs_a_key_and_takes_no_type(keys, reencrypt):
    assert reencrypt().code == 0
    assert "takes no TYPE" in reencrypt("secrets.Safe").error
    keys()
    assert "ENCRYPTION_KEYS" in reencrypt().error


def test_it_reaches_every_row_of_many(keys, reencrypt):
    with django_actors.bulk():
        for _ in range(600):
            safe.put.enqueue(SECRET)
    keys(NEW, OLD)
    assert "600 messages" in reencrypt().output
    assert_all_are_under(NEW)


def test_it_fails_while_a_process_still_writes_with_the_old_key(keys, reencrypt):
    def straggler(execute, sql, params, many, context):
        if sql == "SELECT MAX(id) FROM django_actors_message":
            keys(OLD)
            safe.put.enqueue(SECRET)
            keys(NEW, OLD)
        return execute(sql, params, many, context)

    keys(NEW, OLD)
    with connection.execute_wrapper(straggler):
        assert "still writes with another key" in reencrypt().error
    assert reencrypt().code == 0


@pytest.mark.django_db(transaction=True)
def test_a_change_between_its_read_and_its_write_is_kept(keys, reencrypt, race):
    safe.put(SECRET)
    keys(NEW, OLD)
    turns = [partial(safe.put, OTHER, 1)]

    has_read = threading.Event()

    def after_reading(execute, sql, params, many, context):
        if has_read.is_set() and turns:
            assert race(turns.pop()) == [OTHER]
        if sql.startswith("SELECT id, state"):
            has_read.set()
        return execute(sql, params, many, context)

    with connection.execute_wrapper(after_reading):
        assert reencrypt().code == 0
    assert not turns
    keys(NEW)
    assert (safe.snapshot().token, safe.snapshot().count) == (OTHER, 1)


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.django_db(transaction=True)
def test_a_row_that_stays_locked_is_named_and_keeps_back_no_other(
    keys, actors_settings, reencrypt, race
):
    for name in "a", "s", "z":
        Safe.ref(name).put(SECRET)
    delivery = log_in.enqueue(payload=LOGIN)
    keys(NEW, OLD)
    actors_settings(CALL_TIMEOUT=0.05)
    named = StringIO()
    with transaction.atomic(), django_actors.atomic(safe):
        Delivery.objects.select_for_update().get(pk=delivery.pk)
        [run] = race(partial(reencrypt, stderr=named))
    assert "Re-encrypted 2 instances, 3 messages, 0 deliveries." in run.output
    assert "kept 1 instance, 0 messages, 1 delivery locked" in run.error
    assert "stayed locked" in named.getvalue()
    assert reencrypt().code == 0
    assert_all_are_under(NEW)


@pytest.mark.django_db(transaction=True)
def test_a_key_is_rotated_under_load_and_then_retired(
    keys, actors_settings, reencrypt, race, spawn, settings, eventually
):
    actors_settings(CALL_TIMEOUT=30)

    def send(name, number):
        put = Safe.ref(name).put.using(idempotency_key=number)
        return put(SecretStr(f"{name}{number}"), 1)

    for name in "ab":
        for number in range(10):
            send(name, number)
            Safe.ref(f"{name}{number}").connect.using(idempotency_key="k").enqueue(LOGIN)
            log_in.enqueue(payload=LOGIN, reply_to=partial(Safe.ref(name).connected, bound=SECRET))
    keys(NEW, OLD)
    spawn(
        "actors_worker",
        actors={"ENCRYPTION_KEYS": [NEW, OLD], "POLL_INTERVAL": 0.05},
        settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.secrets"]},
    )
    swept = threading.Event()

    def load(name):
        number = 10
        while number == 10 or not swept.is_set():
            send(name, number)
            number += 1
        return number

    def sweep():
        try:
            return reencrypt()
        finally:
            swept.set()

    eventually(Delivery.objects.filter(claim_count__gt=0).exists, interval=0.002)
    *sent, run = race(partial(load, "a"), partial(load, "b"), sweep)
    assert run.code == 0, run
    eventually(lambda: Message.objects.filter(operation="connected", attempts=1).count() == 40)
    assert not Message.objects.exclude(status="completed").exists()
    assert_all_are_under(NEW)
    keys(NEW)
    for name, total in zip("ab", sent, strict=True):
        for number in range(total):
            assert send(name, number) == SecretStr(f"{name}{number}")
        assert Safe.ref(name).snapshot().count == total
