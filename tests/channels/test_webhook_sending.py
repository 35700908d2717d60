"""The `webhook` channel posts to a receiver on loopback, and records the outcome."""

import gzip
import threading
from base64 import b64encode
from datetime import UTC, datetime

import pytest
import time_machine
from standardwebhooks import Webhook, WebhookVerificationError

from django_actors import outbox
from django_actors.channels import configure
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery
from django_actors.testing import drain
from tests.channels.receivers import (
    NEVER_FINISH_REPLYING,
    OK,
    OTHER_SECRET,
    SECRET,
    answers,
    sends,
    speaks_first,
)


@pytest.mark.parametrize("secrets", [[SECRET], SECRET, f"{SECRET}\n", SECRET[6:].rstrip("=")])
def test_the_reference_library_verifies_the_signature(listen, post, secrets):
    receiver = listen(answers(204))
    payload = {"type": "order.paid", "data": {"name": "Zoë 🎟", "big": 2**70}}
    url = f" http://127.0.0.1:{receiver.port}/a b?c=é#d "
    row = post(url, secrets, {"X-Tenant": "7"}, payload)

    [request] = receiver.requests
    assert Webhook(SECRET).verify(request.body, request.headers) == payload
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER_SECRET).verify(request.body, request.headers)
    assert request.line == "POST /a%20b?c=%C3%A9 HTTP/1.1"
    assert request.headers["webhook-id"] == str(row.delivery_id)
    assert request.headers["content-type"] == "application/json"
    assert request.headers["x-tenant"] == "7"
    assert (row.status, row.attempts, row.result) == ("success", 1, {"status": 204})


def test_several_secrets_sign_at_once(listen, post):
    receiver = listen(answers(200))
    post(receiver, [SECRET, OTHER_SECRET])
    [request] = receiver.requests
    for secret in SECRET, OTHER_SECRET:
        assert Webhook(secret).verify(request.body, request.headers) == {"type": "ping"}


def test_a_login_in_the_url_becomes_basic_authentication(listen, post):
    receiver = listen(answers(200))
    post(f"http://ada:p%40ss@127.0.0.1:{receiver.port}")
    headers = receiver.requests[0].headers
    assert headers["authorization"] == f"Basic {b64encode(b'ada:p@ss').decode()}"
    assert headers["host"] == f"127.0.0.1:{receiver.port}"


@pytest.mark.parametrize(
    ("code", "status"), [(299, "success"), (410, "suppressed"), (404, "pending"), (500, "pending")]
)
def test_the_status_decides_the_verdict(listen, post, code, status):
    row = post(listen(answers(code)))
    assert (row.status, row.attempts) == (status, 1)
    assert str(code) in f"{row.error} {row.result}"


def test_an_interim_reply_is_passed_over(listen, post):
    receiver = listen(sends(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + b"\r\n"))
    assert post(receiver).result == {"status": 200}


def test_a_reply_that_comes_before_the_body_is_read_counts(listen, post, actors_settings):
    actors_settings(MAX_PAYLOAD_BYTES=8 * 2**20)
    receiver = listen(lambda connection: connection.sock.sendall(b"HTTP/1.1 410 Gone\r\n\r\n"))
    # More than the sockets' buffers hold, so that sending it fails.
    assert post(receiver, payload={"data": "x" * 6 * 2**20}).status == "suppressed"


@pytest.mark.parametrize("code", [302, 307])
def test_a_redirect_is_not_followed(listen, post, code):
    elsewhere = listen(answers(200))
    row = post(listen(answers(code, f"Location: http://127.0.0.1:{elsewhere.port}/")))
    assert (row.status, elsewhere.connections) == ("pending", 0)
    assert "Redirects are not followed" in row.error


def test_a_proxy_in_the_environment_is_ignored(listen, post, monkeypatch):
    proxy, receiver = listen(answers(502)), listen(answers(200))
    for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert (post(receiver).status, proxy.connections) == ("success", 0)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("0", 77),
        ("1", 77),
        pytest.param("9" * 5000, 86_400, id="huge"),
        ("Tue, 01 Jan 2030 00:10:00 GMT", 600),
        ("Tue Jan  1 00:10:00 2030", 600),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 77),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 86_400),
        ("-5", 77),
        ("soon", 77),
    ],
)
def test_the_wait_is_the_longer_of_retry_after_and_the_backoff(listen, post, header, seconds):
    configure("webhook", backoff=lambda attempts: 77)
    now = datetime(2030, 1, 1, tzinfo=UTC)
    with time_machine.travel(now, tick=False):
        row = post(listen(answers(429, f"Retry-After: {header}")))
    assert (row.next_attempt_at - now).total_seconds() == seconds


def test_a_receiver_that_always_asks_for_a_second_is_tried_for_about_a_day(listen, post):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    with time_machine.travel(start, tick=False) as clock:
        row = post(listen(answers(503, "Retry-After: 1")))
        while row.status == "pending":
            last = row.next_attempt_at
            clock.move_to(last)
            assert drain() == 1
            row.refresh_from_db()
    assert (row.status, row.attempts) == ("dead", 18)
    assert 20 < (last - start).total_seconds() / 3600 < 30


def test_retry_after_holds_when_the_backoff_is_broken(listen, post, caplog):
    configure("webhook", backoff=lambda attempts: 1 / 0)
    now = datetime(2030, 1, 1, tzinfo=UTC)
    with time_machine.travel(now, tick=False):
        row = post(listen(answers(429, "Retry-After: 120")))
    assert (row.next_attempt_at - now).total_seconds() == 120
    assert "429" in row.error
    assert "The backoff of channel webhook failed" in caplog.text


@pytest.mark.parametrize(
    ("typed", "host"),
    [("Bücher.example", "xn--bcher-kva.example"), ("straße.example", "xn--strae-oqa.example")],
)
def test_a_host_may_be_in_any_script(listen, post, resolves, typed, host):
    receiver, asked = listen(answers(200)), []
    resolves(lambda name: asked.append(name) or ["127.0.0.1"])
    assert post(f"http://{typed}:{receiver.port}/").status == "success"
    assert asked == [host]
    assert receiver.requests[0].headers["host"] == f"{host}:{receiver.port}"


@pytest.mark.parametrize("name", NEVER_FINISH_REPLYING)
def test_a_slow_receiver_is_cut_off(listen, post, name):
    configure("webhook", timeout=0.4)
    row = post(listen(NEVER_FINISH_REPLYING[name]))
    assert (row.status, row.attempts) == ("pending", 1)
    assert row.error == "The receiver had not replied within 0.3 s."


@pytest.mark.parametrize("stage", ["handshake", "headers"])
def test_a_receiver_that_trickles_tls_is_cut_off(listen, post, tls, stage):
    configure("webhook", timeout=0.4)
    if stage == "handshake":
        receiver = listen(speaks_first(b"\x16\x03\x03\x3f\x00", b"a"))
    else:
        receiver = listen(NEVER_FINISH_REPLYING["trickles-headers"], tls)
    assert "within 0.3 s" in post(f"https://localhost:{receiver.port}/").error


def test_a_hanging_resolver_is_cut_off(listen, post, resolves):
    configure("webhook", timeout=0.4)
    released = threading.Event()
    resolves(lambda host: released.wait(30) and [])
    row = post(listen(answers(200)))
    released.set()
    assert "within 0.3 s" in row.error


@pytest.mark.parametrize(
    "script",
    [
        sends(OK + b"Content-Length: 999999\r\n\r\n", b"a"),
        sends(OK + b"\r\n", b"a" * 65536, pause=0),
        sends(OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(bytes(2**20)), pause=0),
    ],
    ids=["trickled", "flooded", "compressed"],
)
def test_an_endless_body_is_not_waited_for(listen, post, script):
    assert post(listen(script)).result == {"status": 200}


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (sends(OK, b"X-Flood: " + b"a" * 9000 + b"\r\n", pause=0), "over 65,536 bytes"),
        (sends(OK + b"X-Cut: a"), "closed the connection"),
        (sends(b""), "closed the connection"),
        (sends(b"220 mail.example.com\r\n"), "not valid HTTP"),
    ],
)
def test_a_broken_reply_is_retried(listen, post, script, words):
    row = post(listen(script))
    assert row.status == "pending"
    assert words in row.error


def test_no_connection_is_retried(post, closed_port):
    row = post(f"http://127.0.0.1:{closed_port}/")
    assert (row.status, row.error) == ("pending", "The connection failed: Connection refused.")


def test_https_checks_the_name_while_it_connects_to_the_address(listen, post, tls):
    names = []
    tls.sni_callback = lambda sock, name, context: names.append(name)
    receiver = listen(answers(200), tls)
    assert post(f"https://localhost:{receiver.port}/").status == "success"
    assert names == ["localhost"]
    assert receiver.requests[0].headers["host"] == f"localhost:{receiver.port}"


def test_a_certificate_for_another_name_is_refused(listen, post, tls, resolves):
    receiver = listen(answers(200), tls)
    resolves(lambda host: ["127.0.0.1"])
    assert "Hostname mismatch" in post(f"https://hooks.test:{receiver.port}/").error
    assert receiver.requests == []


def test_an_untrusted_certificate_is_refused(listen, post, tls, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    receiver = listen(answers(200), tls)
    assert "certificate was refused" in post(f"https://localhost:{receiver.port}/").error
    assert receiver.requests == []


def test_without_the_setting_a_webhook_is_refused_at_enqueue(db):
    with pytest.raises(InvalidPayload, match="WEBHOOK_ENDPOINT"):
        outbox.enqueue("webhook", recipient="customer-1", payload={})
    assert not Delivery.objects.exists()


def test_no_endpoint_suppresses_the_delivery(deliver, actors_settings):
    asked = []
    actors_settings(WEBHOOK_ENDPOINT=lambda delivery: asked.append(delivery.recipient))
    assert deliver("webhook", recipient="customer-1", payload={}).status == "suppressed"
    assert asked == ["customer-1"]
