"""If an encryption key is missing or malformed, the error says so and no data is lost."""

import sys
import threading
import time
from datetime import timedelta
from typing import Annotated

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.utils import timezone
from django.views.debug import ExceptionReporter
from pydantic import BeforeValidator, SecretStr

import django_actors
from django_actors import outbox
from django_actors.exceptions import CallTimeout, SecretUnavailable
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.secrets.actors import Safe, echo, issue, log_in, seen
from tests.secrets.rows import LOGIN, NEW, OLD, PLAIN, SECRET, safe

pytestmark = pytest.mark.django_db

without_the_key = pytest.mark.parametrize(
    "wrong", [[], [NEW], [OLD[1:]]], ids=["none", "other", "bad"]
)


def problems():
    found = checks.run_checks(tags=["django_actors"])
    return [problem for problem in found if "ENCRYPTION_KEYS" in problem.msg]


@without_the_key
def test_work_waits_at_no_cost_and_holds_up_no_other(keys, wrong, caplog):
    Safe.ref("state").put(SECRET)
    waiting = [safe.put.enqueue(SECRET), Safe.ref("state").jot.enqueue(1)]
    delivery = log_in.enqueue(payload=LOGIN)
    keys(*wrong)
    other = Safe.ref("other").jot.enqueue(1)
    drain(raise_errors=True)
    assert other.outcome().status == "completed"
    assert [(m.outcome().status, m.outcome().attempts) for m in waiting] == [("pending", 0)] * 2
    delivery.refresh_from_db()
    assert (delivery.status, delivery.attempts, seen) == ("pending", 0, [])
    assert "ENCRYPTION_KEYS" in caplog.text
    keys(OLD)
    drain(raise_errors=True)
    assert [message.outcome().result for message in waiting] == [SECRET, 1]
    assert seen == [LOGIN]


@without_the_key
@pytest.mark.django_db(transaction=True)
def test_a_caller_is_told_the_cause(keys, wrong):
    safe.put.using(idempotency_key="k")(SECRET)
    keys(*wrong)
    for read in (
        safe.snapshot,
        safe.get.peek,
        safe.find_by(idempotency_key="k").outcome,
        lambda: safe.put.using(idempotency_key="k")(SECRET),
    ):
        with pytest.raises(SecretUnavailable, match="ENCRYPTION_KEYS"):
            read()
    with pytest.raises(CallTimeout, match="ENCRYPTION_KEYS") as raised:
        safe.jot.using(timeout=0.1)(1)
    keys(OLD)
    assert raised.value.reference.wait() == 1


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.django_db(transaction=True)
def test_the_cause_is_told_although_another_has_the_actor_by_then(keys):
    looked, told = threading.Event(), threading.Event()
    actor = echo(Annotated[list[SecretStr], BeforeValidator(lambda given: looked.set() or given)])

    def hold():
        looked.wait(10)
        with django_actors.atomic(actor):
            told.wait(10)
        connection.close()

    actor.echo([SECRET])
    keys(NEW)
    actor.echo.enqueue([])
    holder = threading.Thread(target=hold)
    looked.clear()
    holder.start()
    try:
        with pytest.raises(CallTimeout, match="ENCRYPTION_KEYS"):
            actor.echo.using(timeout=0.5)([])
    finally:
        told.set()
        holder.join()


@pytest.mark.urls("tests.secrets.urls")
@pytest.mark.django_db(transaction=True)
def test_over_http_the_call_is_accepted_and_the_log_has_the_cause(
    keys, actors_settings, admin_client, caplog
):
    safe.put(SECRET)
    keys(NEW)
    actors_settings(CALL_TIMEOUT=0.1)
    headers = {"Idempotency-Key": "k"}
    response = admin_client.post("/s/jot", {"note": 1}, "application/json", headers=headers)
    assert response.status_code == 202
    assert "ENCRYPTION_KEYS" in caplog.text


def test_a_delivery_waits_a_second_however_often_it_was_given_back(keys):
    delivery = log_in.enqueue(payload=LOGIN)
    keys(NEW)
    Delivery.objects.update(claim_count=9, unsent_claims=9)
    assert Delivery.objects.claim(node_id="n") == []
    delivery.refresh_from_db()
    assert delivery.next_attempt_at <= timezone.now() + timedelta(seconds=1)


@pytest.mark.django_db(transaction=True)
def test_a_worker_with_no_key_does_not_spin_on_a_backlog(spawn, settings, eventually):
    with django_actors.bulk():
        for _ in range(400):
            log_in.enqueue(payload=LOGIN)
    apps = [*settings.INSTALLED_APPS, "tests.secrets"]
    spawn.unsupervised_worker(settings={"INSTALLED_APPS": apps})
    given_back = Delivery.objects.filter(unsent_claims__gt=0)
    eventually(given_back.exists, 30)
    time.sleep(2)
    assert sum(given_back.values_list("unsent_claims", flat=True)) < 700


def test_nothing_is_stored_or_sent_with_no_key_to_write_with(keys):
    keys()
    with pytest.raises(SecretUnavailable, match=r'"ENCRYPTION_KEYS"\] is not set'):
        safe.put.enqueue(SECRET)
    assert not Message.objects.exists()
    delivery = issue.enqueue(payload="its result is a secret")
    drain(raise_errors=True)
    assert seen == []
    keys(OLD)
    drain(raise_errors=True)
    assert outbox.wait(delivery.delivery_id).result.get_secret_value() == "issued"


def test_a_claim_by_hand_leaves_out_what_it_cannot_open_and_that_counts_as_unsent(keys):
    closed = log_in.enqueue(payload=LOGIN)
    keys(NEW)
    opened = log_in.enqueue(payload=LOGIN)
    assert [claimed.id for claimed in Delivery.objects.claim(node_id="n")] == [opened.pk]
    assert outbox.cancel(closed.delivery_id)
    closed.refresh_from_db()
    assert (closed.status, closed.attempts) == ("suppressed", 0)


def test_a_check_names_the_secrets_that_have_no_key(keys):
    assert problems() == []
    keys()
    [problem] = problems()
    assert problem.id == "django_actors.W005"
    for place in "the state of secrets.Safe", "secrets.Safe.put", "the channel 'secrets.login'":
        assert place in problem.msg


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ([NEW, OLD[:-2]], "key 2 of 2 is not 32 bytes"),
        ([f"é{OLD}"], "key 1 of 1 is not 32 bytes"),
        ([OLD, None], "key 2 of 2 is NoneType"),
        (OLD, "expected a list"),
    ],
)
def test_a_check_names_a_malformed_key_and_never_prints_it(actors_settings, command, given, says):
    actors_settings(ENCRYPTION_KEYS=given)
    [problem] = problems()
    assert problem.id == "django_actors.E002"
    doctor = command("actors_doctor").output
    assert says in problem.msg
    assert says in doctor
    assert OLD[:20] not in f"{problem}{doctor}"


@pytest.mark.parametrize("mistake", [{"ENCRYPTION_KEYS": [OLD, "bad"]}, {"CALL_TIMEOUT": "soon"}])
def test_djangos_debug_page_shows_no_key_and_no_secret(actors_settings, mistake):
    def report():
        try:
            safe.put(SECRET)
        except ImproperlyConfigured:
            return ExceptionReporter(None, *sys.exc_info()).get_traceback_html()

    actors_settings(**mistake)
    page = report()
    assert "ENCRYPTION_KEYS" in page
    assert OLD[:20] not in page
    assert PLAIN not in page


@pytest.mark.databases("sqlite")
@pytest.mark.django_db(transaction=True)
def test_only_keys_need_cryptography(spawn):
    child = spawn.python(
        """
        import sys
        from django.conf import settings
        from django.core import checks
        from tests.testapp.actors import Journal

        Journal.ref("j").write("a line")
        print(checks.run_checks(tags=["django_actors"]))
        assert "cryptography.fernet" not in sys.modules
        sys.modules["cryptography.fernet"] = None
        settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = [sys.argv[1]]
        print(*checks.run_checks(tags=["django_actors"]))
        """,
        OLD,
    )
    assert child.wait() == 0, child.output
    assert 'pip install "django-actors[encryption]"' in child.output
