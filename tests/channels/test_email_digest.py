"""The `email` channel combines the deliveries of a digest into one mail."""

import re

import pytest

from django_actors import outbox
from django_actors.channels import configure
from django_actors.models import Delivery
from django_actors.testing import drain


@pytest.fixture
def digest(db, smtp):
    def run(*extras):
        for number, extra in enumerate(extras, 1):
            payload = {"subject": f"Sale {number}", "body": f"Seat {number}", **extra}
            outbox.enqueue("email", recipient="ada@example.com", payload=payload, digest_key="day")
        drain()
        return list(Delivery.objects.order_by("id"))

    return run


def part(message, kind):
    return message.get_body([kind]).get_content()


@pytest.mark.parametrize("templates", ["configured", "none"])
def test_a_digest_is_one_mail_whose_text_stays_text(smtp, digest, settings, templates):
    if templates == "none":
        settings.TEMPLATES = []
    rows = digest({"subject": "Tom & Zoë's"}, {"body": "1 < 2 {{ digest }}"}, {})

    [message] = smtp.messages
    text = part(message, "plain")
    assert message["Subject"] == "Tom & Zoë's (and 2 more)"
    assert message["Message-ID"] == f"<{rows[0].digest_id}@example.com>"
    assert text.index("Tom & Zoë's") < text.index("1 < 2 {{ digest }}") < text.index("Seat 3")
    assert not message.is_multipart()
    assert [(row.status, row.result) for row in rows] == [
        ("success", {"message_id": message["Message-ID"]})
    ] * 3


def test_a_digest_of_one_keeps_its_subject(smtp, digest):
    digest({})
    assert smtp.messages[0]["Subject"] == "Sale 1"


def test_html_is_kept_and_the_text_beside_it_is_escaped(smtp, digest):
    digest({"html": "<b>Seat 1</b>"}, {"subject": "<i>", "body": "<script>"})
    html = part(smtp.messages[0], "html")
    assert "<b>Seat 1</b>" in html
    assert "&lt;i&gt;" in html
    assert "&lt;script&gt;" in html
    assert "<script>" in part(smtp.messages[0], "plain")


def test_a_project_overrides_the_templates(smtp, digest, settings, tmp_path):
    folder = tmp_path / "django_actors" / "email"
    folder.mkdir(parents=True)
    (folder / "digest_subject.txt").write_text("{{ mails|length }} sales\nfor {{ recipient }}\n")
    (folder / "digest.txt").write_text("{% for mail in mails %}[{{ mail.body }}]{% endfor %}")
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    digest({"body": "a & b"}, {})
    assert smtp.messages[0]["Subject"] == "2 sales for ada@example.com"
    assert part(smtp.messages[0], "plain").strip() == "[a & b][Seat 2]"


def test_what_all_rows_share_is_kept(smtp, digest):
    shared = {
        "from": "box@example.org",
        "cc": "bob@example.com",
        "bcc": "audit@example.com",
        "reply_to": "help@example.com",
        "headers": {"X-List": "sales"},
    }
    rows = digest(shared, shared | {"cc": "Bob <bob@EXAMPLE.com>"})
    [message] = smtp.messages
    assert smtp.envelopes[0].rcpt_tos == ["ada@example.com", "bob@example.com", "audit@example.com"]
    assert [message[name] for name in ("From", "Cc", "Reply-To", "X-List")] == [
        "box@example.org",
        "bob@example.com",
        "help@example.com",
        "sales",
    ]
    assert "omitted" not in rows[0].result


@pytest.mark.parametrize("key", ["cc", "bcc"])
def test_someone_copied_on_some_rows_reads_those_and_no_others(smtp, digest, key):
    rows = digest({key: "bob@example.com"}, {}, {key: ["Bob <bob@example.com>"]})
    assert [envelope.rcpt_tos for envelope in smtp.envelopes] == [
        ["ada@example.com", "bob@example.com"],
        ["ada@example.com"],
    ]
    seats = [re.findall(r"Seat (\d)", part(message, "plain")) for message in smtp.messages]
    assert (seats, {row.status for row in rows}) == ([["1", "3"], ["2"]], {"success"})


def test_a_digest_leaves_out_the_headers_that_its_rows_do_not_share(smtp, digest, caplog):
    only_first = {
        "from": "box@example.org",
        "reply_to": "help@example.com",
        "headers": {"X-Order": "1"},
    }
    rows = digest(only_first, {})
    [envelope] = smtp.envelopes
    assert (envelope.mail_from, envelope.rcpt_tos) == ("shop@example.com", ["ada@example.com"])
    assert not {"Reply-To", "X-Order"} & set(smtp.messages[0])
    assert rows[0].result["omitted"] == ["from", "headers", "reply_to"]
    assert f"digest {rows[0].digest_id} differ in from, headers" in caplog.text


def test_someone_hidden_by_one_row_stays_hidden(smtp, digest):
    digest({"cc": "bob@example.com"}, {"bcc": "bob@example.com"})
    assert smtp.envelopes[0].rcpt_tos == ["ada@example.com", "bob@example.com"]
    assert b"bob" not in smtp.envelopes[0].content


def test_a_retried_digest_is_the_same_mail(smtp, digest):
    configure("email", backoff=0, max_attempts=2)
    smtp.refuse["DATA"] = "451 Later"
    rows = digest({}, {})
    first, second = smtp.messages
    assert first["Message-ID"] == second["Message-ID"]
    assert part(first, "plain") == part(second, "plain")
    assert [(row.status, row.attempts) for row in rows] == [("dead", 2)] * 2
