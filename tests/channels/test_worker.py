"""A real worker process sends through the built-in channels."""

import json

import django
import pytest

from django_actors import outbox
from django_actors.models import Delivery
from tests.channels.conftest import SMTP_BACKEND
from tests.channels.receivers import NEVER_FINISH_REPLYING, OK, SECRET, answers, echoes, sends


@pytest.fixture
def start_worker(spawn, settings, actors_settings, smtp):
    """Enqueue a webhook for each receiver, and start a worker that knows their URLs."""
    mail = {"EMAIL_HOST": "127.0.0.1", "EMAIL_PORT": smtp.port, "EMAIL_BACKEND": SMTP_BACKEND}
    if django.VERSION >= (6, 1):
        mail = {"MAILERS": settings.MAILERS}

    def start(receivers, *arguments, timeout):
        actors_settings(WEBHOOK_ENDPOINT=lambda delivery: None)
        for name in receivers:
            outbox.enqueue("webhook", recipient=name, payload={})
        urls = {name: f"http://127.0.0.1:{each.port}/hush" for name, each in receivers.items()}
        return spawn(
            "actors_worker",
            *arguments,
            actors={
                "WEBHOOK_ENDPOINT": "tests.channels.actors.endpoint",
                "WEBHOOK_ALLOWED_NETWORKS": ["127.0.0.1"],
            },
            settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.channels"], **mail},
            env={"WEBHOOK_URLS": json.dumps(urls), "WEBHOOK_TIMEOUT": str(timeout)},
        )

    return start


def test_each_bad_receiver_costs_a_worker_one_attempt(listen, start_worker):
    elsewhere = listen(answers(200))
    scripts = NEVER_FINISH_REPLYING | {
        "floods": sends(OK, b"a" * 65536, pause=0),
        "redirects": answers(307, f"Location: http://127.0.0.1:{elsewhere.port}/"),
        "echoes": echoes("%s\r\n"),
        "trickles-body": sends(OK + b"\r\n", b"a"),
    }
    receivers = {name: listen(script) for name, script in scripts.items()}
    worker = start_worker(receivers, "--burst", timeout=2)
    assert worker.wait() == 0

    rows = {row.recipient: row for row in Delivery.objects.all()}
    assert {name: (row.status, row.attempts) for name, row in rows.items()} == {
        name: ("success" if name == "trickles-body" else "pending", 1) for name in scripts
    }
    assert {rows[name].error for name in NEVER_FINISH_REPLYING} == {
        "The receiver had not replied within 1.5 s."
    }
    assert {each.connections for each in receivers.values()} == {1}
    assert elsewhere.connections == 0
    for secret in "hush", SECRET:
        assert secret not in f"{worker.output} {list(Delivery.objects.values())}"


def test_mail_goes_out_while_every_webhook_thread_hangs(listen, start_worker, smtp, eventually):
    receiver = listen(NEVER_FINISH_REPLYING["hangs"])
    start_worker({f"customer-{number}": receiver for number in range(12)}, timeout=600)
    eventually(lambda: len(receiver.requests) == 8)

    payload = {"subject": "Hello", "body": "Text"}
    outbox.enqueue("email", recipient="ada@example.com", payload=payload)
    eventually(Delivery.objects.filter(channel="email", status="success").exists)
    assert len(smtp.envelopes) == 1
    assert len(receiver.requests) == 8
    assert not Delivery.objects.filter(channel="webhook", attempts__gt=0).exists()
