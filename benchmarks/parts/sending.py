"""The built-in channels, against a loop that sends the same directly and stores nothing."""

import hmac
import json
import time
from base64 import b64encode
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from django.conf import settings
from django.core.mail import send_mail
from django.test import override_settings

from benchmarks import by_hand, receivers, stamps
from benchmarks.app.interfaces import LARGE, SECRET, SMALL
from benchmarks.catalogue import INTERFACES_SETTINGS
from benchmarks.parts.workers import team
from benchmarks.stage import wait_for_starts, wait_until
from benchmarks.yardsticks import WARM_UP
from django_actors import bulk, outbox
from django_actors.models import Delivery
from tests.harness.server import HOST

_RECIPIENT = "Ada Lovelace <ada@example.com>"


@contextmanager
def _receiver(stage, protocol):
    """Run a server in a process of its own, and give its port."""
    with stage.python(f"from {receivers.__name__} import serve; serve({protocol!r})") as server:
        server.wait_for_output("\n")
        yield int(server.output)


def _send_rate(workers, count, enqueue):
    """Return the sends a second, from the first arrival until the database holds all as sent."""
    Delivery.objects.all().delete()
    stamps.clear()
    with bulk():
        for n in range(count):
            enqueue(n)
    wait_for_starts(range(count), workers)
    sent = Delivery.objects.filter(status="success", attempts=1)
    wait_until(lambda: sent.count() == count, workers)
    return count / (time.monotonic() - min(map(stamps.started, range(count))))


def _compare_sizes(stage, work, workers, senders):
    """`senders` takes a payload, and returns a function that enqueues it and one that sends it."""
    figures = []
    for size, full_count in (SMALL, 500), (LARGE, 150):
        count, (enqueue, send) = stage.sized(full_count, least=20), senders(size.lines)
        ours = partial(_send_rate, workers, count, enqueue)
        directly = partial(by_hand.rate, send, count // 2, WARM_UP)
        figures.append(by_hand.compare(stage, f"{work}, {size.name}", count, ours, directly))
    return figures


def _mail_senders(lines):
    body = "\n".join(map(str, lines))

    def enqueue(n):
        payload = {"subject": f"{receivers.MARK}{n}", "body": body}
        outbox.enqueue("email", recipient=_RECIPIENT, payload=payload)

    def send(n):
        return send_mail(f"{receivers.MARK}{n}", body, None, [_RECIPIENT])

    return enqueue, send


def mail(stage):
    with _receiver(stage, "smtp") as port:
        server = {"EMAIL_HOST": HOST, "EMAIL_PORT": port, "DEFAULT_FROM_EMAIL": "shop@example.com"}
        with (
            override_settings(**server),
            team(stage, 1, settings=INTERFACES_SETTINGS | server) as workers,
        ):
            return _compare_sizes(stage, "send mail", workers, _mail_senders)


def _webhook_senders(port, lines):
    def payload(n):
        return {"id": f"{receivers.MARK}{n}", "lines": lines}

    def enqueue(n):
        outbox.enqueue("webhook", payload=payload(n))

    def send(n):
        body = json.dumps(payload(n)).encode()
        signature = b64encode(hmac.digest(SECRET, body, "sha256"))
        with closing(HTTPConnection(HOST, port, timeout=15)) as connection:
            connection.request("POST", "/", body, {"webhook-signature": signature})
            return connection.getresponse().status == 204

    return enqueue, send


def webhooks(stage):
    options = {
        "WEBHOOK_ENDPOINT": "benchmarks.app.interfaces.endpoint",
        "WEBHOOK_ALLOWED_NETWORKS": [HOST],
    }
    with _receiver(stage, "http") as port:
        with_url = INTERFACES_SETTINGS | {"BENCH_WEBHOOK_URL": f"http://{HOST}:{port}/"}
        with (
            override_settings(DJANGO_ACTORS=settings.DJANGO_ACTORS | options),
            team(stage, 1, settings=with_url, actors=options) as workers,
        ):
            return _compare_sizes(stage, "send webhooks", workers, partial(_webhook_senders, port))
