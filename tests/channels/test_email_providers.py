"""Backends that call an API: real django-anymail, against providers mocked on loopback."""

import json

import pytest
from anymail.exceptions import AnymailCancelSend
from anymail.signals import pre_send
from django.core.mail.backends.base import BaseEmailBackend

ADA, BOB = "ada@example.com", "bob@example.com"


@pytest.fixture
def send(deliver, settings):
    settings.DEFAULT_FROM_EMAIL = "shop@example.com"

    def run(recipient=ADA, **extra):
        payload = {"subject": "Hello", "body": "Text", **extra}
        return deliver("email", recipient=recipient, payload=payload)

    return run


@pytest.fixture
def provider(listen, mail_through, settings, monkeypatch):
    """`answer(body)` gives the status and the JSON of the reply."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(name, answer):
        def script(connection):
            status, reply = answer(json.loads(connection.read_request().body))
            head = f"HTTP/1.0 {status} Whatever\r\nContent-Type: application/json\r\n\r\n"
            connection.sock.sendall((head + json.dumps(reply)).encode())

        listener = listen(script)
        options = {
            "API_URL": f"http://127.0.0.1:{listener.port}/",
            "API_KEY": "k",
            "SECRET_KEY": "s",
        }
        settings.ANYMAIL = {f"{name.upper()}_{key}": value for key, value in options.items()}
        mail_through(backend=f"anymail.backends.{name}.EmailBackend")
        return listener

    return start


def mailjet_refusal(status, code):
    return status, {"Messages": [{"Status": "error", "Errors": [{"ErrorCode": code}]}]}


def mailjet(body):
    if "message-id" in map(str.lower, body["Globals"].get("Headers", {})):
        return mailjet_refusal(400, "send-0011")
    to, cc = body["Messages"][0]["To"], body["Globals"].get("Cc", [])
    taken = {
        field: [{"Email": each["Email"].lower(), "MessageID": number} for each in addresses]
        for field, addresses, number in [("To", to, 71), ("Cc", cc, 72)]
    }
    return 200, {"Messages": [{"Status": "success", **taken}]}


def mandrill(statuses):
    reply = [{"email": to, "status": status, "_id": to[:3]} for to, status in statuses.items()]
    return lambda body: (200, reply)


@pytest.mark.parametrize("recipient", [ADA, "Ada <Ada@Example.com>"])
def test_a_provider_that_refuses_a_message_id_takes_the_mail(provider, send, recipient):
    server = provider("mailjet", mailjet)
    files = [{"filename": "a.pdf", "content": "AP8=", "mimetype": "application/pdf"}]
    row = send(recipient, cc=BOB, headers={"X-Order": "7"}, attachments=files)

    assert (row.status, row.result) == ("success", {"message_id": "71"})
    sent = json.loads(server.requests[0].body)["Globals"]
    assert sent["Headers"] == {"X-Order": "7"}
    assert sent["Attachments"] == [
        {"Filename": "a.pdf", "Base64Content": "AP8=", "ContentType": "application/pdf"}
    ]


@pytest.mark.parametrize(
    ("code", "status"), [(400, "dead"), (401, "pending"), (429, "pending"), (500, "pending")]
)
@pytest.mark.parametrize("about", ["the request", "the message"])
def test_only_a_refusal_of_the_mail_itself_is_final(provider, send, about, code, status):
    answer = (
        (code, {"ErrorCode": "x-1"}) if about == "the request" else mailjet_refusal(code, "x-1")
    )
    provider("mailjet", lambda body: answer)
    row = send()
    assert (row.status, row.attempts) == (status, 1)
    assert "x-1" in row.error


@pytest.mark.parametrize("statuses", [{ADA: "rejected"}, {ADA: "invalid", BOB: "sent"}])
def test_a_refused_recipient_is_dead_at_once(provider, send, statuses):
    provider("mandrill", mandrill(statuses))
    row = send(cc=list(statuses)[1:])
    assert (row.status, row.attempts) == ("dead", 1)
    assert statuses[ADA] in row.error


def test_a_refused_copy_is_recorded(provider, send):
    provider("mandrill", mandrill({BOB: "rejected", ADA: "queued"}))
    row = send(cc=BOB)
    assert row.status == "success"
    assert row.result == {"message_id": "ada", "refused": {BOB: "rejected"}}


def test_a_mail_that_the_provider_cannot_express_is_dead_at_once(provider, send):
    provider("mailjet", mailjet)
    row = send(reply_to=[ADA, BOB])
    assert (row.status, row.attempts) == ("dead", 1)
    assert "AnymailUnsupportedFeature" in row.error
    assert send(reply_to=[BOB]).status == "success"


def test_a_mail_that_the_project_cancels_is_suppressed(provider, send):
    def cancel(**details):
        raise AnymailCancelSend

    server = provider("mailjet", mailjet)
    pre_send.connect(cancel)
    try:
        assert (send().status, server.requests) == ("suppressed", [])
    finally:
        pre_send.disconnect(cancel)


class FieldsBackend(BaseEmailBackend):
    def send_messages(self, messages):
        return int("Message-ID" not in messages[0].extra_headers)


class MimeBackend(BaseEmailBackend):
    def send_messages(self, messages):
        MimeBackend.sent = messages[0].message()
        return 1


def test_a_backend_that_never_sees_our_message_id_stores_none(mail_through, send):
    mail_through(backend=f"{__name__}.FieldsBackend")
    row = send()
    assert (row.status, row.result) == ("success", {"message_id": None})


def test_a_backend_that_sends_mime_has_our_message_id(mail_through, send):
    mail_through(backend=f"{__name__}.MimeBackend")
    row = send()
    assert row.result == {"message_id": f"<{row.delivery_id}@example.com>"}
    assert MimeBackend.sent.get_all("Message-ID") == [row.result["message_id"]]


def test_a_projects_test_finds_the_message_id_among_the_headers(mail_through, send, mailoutbox):
    mail_through(backend="django.core.mail.backends.locmem.EmailBackend")
    row = send()
    assert mailoutbox[0].extra_headers == {"Message-ID": row.result["message_id"]}
