"""The `email` channel sends to an SMTP server on loopback, and records the outcome."""

import threading

import pytest
from aiosmtpd.smtp import AuthResult
from django.core.mail.backends import smtp as django_smtp
from django.core.mail.backends.base import BaseEmailBackend

from django_actors import outbox
from django_actors.channels import configure
from django_actors.testing import drain
from tests.channels.receivers import speaks_first

MAIL = {"subject": "Hello", "body": "Text"}


@pytest.fixture
def send(deliver):
    return lambda **extra: deliver("email", recipient="ada@example.com", payload=MAIL | extra)


def test_a_mail_arrives_with_all_of_its_payload(smtp, deliver):
    payload = {
        "subject": "Grüße & <danke> 🎟",
        "body": "Zoë\n.\nFrom here",
        "html": "<p>Zoë</p>",
        "from": "Café <cafe@example.org>",
        "cc": "bob@example.com",
        "bcc": ["audit@example.com"],
        "reply_to": "help@example.com",
        "headers": {"X-Order": "№ 7"},
    }
    row = deliver("email", recipient="ada@example.com", payload=payload)

    [envelope], [message] = smtp.envelopes, smtp.messages
    assert (row.status, row.attempts) == ("success", 1)
    assert row.result == {"message_id": f"<{row.delivery_id}@example.org>"}
    assert envelope.mail_from == "cafe@example.org"
    assert envelope.rcpt_tos == ["ada@example.com", "bob@example.com", "audit@example.com"]
    assert b"audit" not in envelope.content
    assert message["Message-ID"] == row.result["message_id"]
    assert (message["Subject"], message["From"]) == (payload["subject"], payload["from"])
    assert (message["Cc"], message["Reply-To"]) == ("bob@example.com", "help@example.com")
    assert message["X-Order"] == "№ 7"
    assert message.get_body(["plain"]).get_content().strip() == payload["body"]
    assert message.get_body(["html"]).get_content().strip() == payload["html"]


def test_a_long_url_in_a_header_arrives_as_it_is(smtp, send):
    link = f"<https://example.com/unsubscribe/{'a' * 200}>"
    send(headers={"List-Unsubscribe": link})
    assert link.encode() in smtp.envelopes[0].content


# Django 6.1 warns each project that has not moved to MAILERS.
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_the_settings_from_before_mailers_work(start_smtp, settings, send):
    server = start_smtp()
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", server.port
    assert (send().status, len(server.envelopes)) == ("success", 1)


def test_a_mail_goes_through_any_backend(send, mail_through, mailoutbox):
    mail_through(backend="django.core.mail.backends.locmem.EmailBackend")
    assert send().status == "success"
    assert [(mail.to, mail.subject) for mail in mailoutbox] == [(["ada@example.com"], "Hello")]


def test_every_attempt_has_the_same_message_id(smtp, send):
    configure("email", backoff=0, max_attempts=2)
    smtp.refuse["DATA"] = "451 Later"
    row = send()
    assert [each["Message-ID"] for each in smtp.messages] == [
        f"<{row.delivery_id}@example.com>"
    ] * 2


@pytest.mark.parametrize("step", ["shop@example.com", "ada@example.com", "DATA"])
@pytest.mark.parametrize(("code", "status"), [(550, "dead"), (451, "pending"), (421, "pending")])
def test_5xx_on_the_message_is_dead_and_4xx_is_retried(smtp, send, step, code, status):
    smtp.refuse[step] = f"{code} Not today"
    row = send()
    assert (row.status, row.attempts) == (status, 1)
    assert f"{code} Not today" in row.error


@pytest.mark.parametrize(("code", "status"), [(550, "dead"), (450, "pending")])
def test_no_copy_goes_out_when_the_recipient_is_refused(smtp, send, code, status):
    smtp.refuse["ada@example.com"] = f"{code} No such user"
    assert send(cc="bob@example.com").status == status
    assert smtp.envelopes == []


def test_a_refused_copy_is_recorded_and_the_recipient_gets_the_mail_once(smtp, send, caplog):
    smtp.refuse["bob@example.com"] = "450 Later"
    row = send(cc=["Bob <bob@example.com>", "cy@example.com"])
    assert (row.status, row.result["refused"]) == ("success", {"bob@example.com": 450})
    assert [each.rcpt_tos for each in smtp.envelopes] == [["ada@example.com", "cy@example.com"]]
    assert "refused 1 of the copies" in caplog.text


def test_a_refused_copy_does_not_kill_a_mail_whose_server_then_shuts_down(smtp, send):
    smtp.refuse.update({"bob@example.com": "550 No such user", "cy@example.com": "421 Closing"})
    row = send(cc=["bob@example.com", "cy@example.com"])
    assert (row.status, smtp.envelopes) == ("pending", [])
    assert "421" in row.error


def test_a_failed_goodbye_does_not_send_an_accepted_mail_again(smtp, send):
    smtp.refuse["QUIT"] = "500 " + "x" * 10_000
    assert send().status == "success"


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize(
    ("password", "status", "code"),
    [("right", "success", ""), ("hush", "pending", "535"), ("", "pending", "530")],
)
def test_a_failed_login_is_retried(start_smtp, mail_through, tls, send, password, status, code):
    def authenticator(server, session, envelope, mechanism, login):
        refusal = f"535 {login.password.decode()} is wrong"
        right = login.password == b"right"
        return AuthResult(success=right, handled=False, message=None if right else refusal)

    server = start_smtp(tls_context=tls, auth_required=True, authenticator=authenticator)
    mail_through(server.port, host="localhost", use_tls=True, username="shop", password=password)
    row = send()
    assert row.status == status
    assert code in (row.error or "")
    assert "hush" not in (row.error or "")


@pytest.mark.parametrize(("host", "status"), [("localhost", "success"), ("127.0.0.1", "pending")])
def test_implicit_tls_checks_the_host_name(start_smtp, mail_through, tls, send, host, status):
    server = start_smtp(ssl_context=tls)
    mail_through(server.port, host=host, use_ssl=True)
    assert send().status == status


def test_no_connection_is_retried(mail_through, closed_port, send):
    mail_through(closed_port)
    row = send()
    assert (row.status, row.attempts) == ("pending", 1)
    assert "ConnectionRefusedError" in row.error


def test_5xx_in_the_greeting_is_retried(mail_through, listen, send):
    mail_through(listen(speaks_first(b"554 Go away\r\n", b"")).port)
    row = send()
    assert row.status == "pending"
    assert "554" in row.error


@pytest.mark.parametrize(
    ("start", "then", "options"),
    [
        (b"", b"", {}),
        (b"220 ", b"a", {}),
        (b"220 Hi\r\n", b"250-More\r\n", {"timeout": 30}),
        (b"220 Hi\r\n250 Hi\r\n250 OK\r\n250 OK\r\n354 Go on\r\n", b"250-More\r\n", {}),
        (b"\x16\x03\x03\x3f\x00", b"a", {"use_ssl": True}),
    ],
    ids=["hangs", "trickles-greeting", "trickles-ehlo", "trickles-after-data", "trickles-tls"],
)
def test_a_slow_server_is_cut_off(mail_through, listen, send, start, then, options):
    configure("email", timeout=0.4)
    mail_through(listen(speaks_first(start, then)).port, **options)
    row = send()
    assert (row.status, row.attempts) == ("pending", 1)
    assert "within 0.3 s" in row.error


def test_a_hanging_resolver_is_cut_off(smtp, resolves, send):
    configure("email", timeout=0.4)
    released = threading.Event()
    resolves(lambda host: released.wait(30) and [])
    row = send()
    released.set()
    assert "within 0.3 s" in row.error


def test_the_projects_own_timeout_still_applies(mail_through, listen, send):
    mail_through(listen(speaks_first(b"", b"")).port, timeout=0.1)
    assert "timed out" in send().error


def test_a_malformed_default_sender_fails_only_the_mails_that_use_it(smtp, settings, send):
    settings.DEFAULT_FROM_EMAIL = "Shop <shop@"
    row = send()
    assert row.status == "pending"
    assert "DEFAULT_FROM_EMAIL" in row.error
    assert send(**{"from": "shop@example.com"}).status == "success"


@pytest.mark.parametrize(
    ("sender", "mailbox"),
    [("webmaster", "webmaster"), ("root@mx", "root@mx"), ("Shop <root@mx>", "root@mx")],
)
def test_the_default_sender_may_be_local(smtp, settings, send, sender, mailbox):
    settings.DEFAULT_FROM_EMAIL = sender
    assert send().status == "success"
    assert smtp.envelopes[0].mail_from == mailbox


class MoodyBackend(BaseEmailBackend):
    def send_messages(self, messages):
        if messages[0].subject == "exit":
            raise SystemExit("no more")
        return int(messages[0].subject != "drop")


def test_a_backend_that_misbehaves_fails_that_mail_alone(db, mail_through):
    mail_through(backend=f"{__name__}.MoodyBackend")
    rows = [
        outbox.enqueue("email", recipient="ada@example.com", payload=MAIL | {"subject": subject})
        for subject in ("exit", "drop", "fine")
    ]
    drain()
    for row in rows:
        row.refresh_from_db()
    assert [(row.status, row.error) for row in rows] == [
        ("pending", "SystemExit: no more"),
        ("pending", "The mail backend reported that it sent nothing."),
        ("success", None),
    ]


class StampingBackend(django_smtp.EmailBackend):
    def send_messages(self, messages):
        messages[0].extra_headers["X-Stamp"] = "yes"
        return super().send_messages(messages)


def test_a_subclass_of_the_smtp_backend_keeps_its_behaviour(smtp, mail_through, send):
    mail_through(smtp.port, backend=f"{__name__}.StampingBackend")
    assert send().status == "success"
    assert smtp.messages[0]["X-Stamp"] == "yes"
