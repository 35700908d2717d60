"""Which payloads and addresses the `email` channel accepts at enqueue time."""

import pytest

from django_actors import outbox
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery

pytestmark = pytest.mark.django_db

MAIL = {"subject": "Hello", "body": "Text"}


def refusal(payload=MAIL, recipient="ada@example.com"):
    with pytest.raises(InvalidPayload) as raised:
        outbox.enqueue("email", recipient=recipient, payload=payload)
    assert not Delivery.objects.exists()
    return str(raised.value)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"subjct": "x"}, "Did you mean 'subject'?"),
        ({"Reply-To": "a@example.com"}, "Did you mean 'reply_to'?"),
        ({"html_message": "x"}, "Did you mean 'html'?"),
        ({"to": "a@example.com"}, "recipient="),
        ({"priority": 1}, "The keys are subject, body"),
        ({"subject": 7}, "payload['subject'] is int"),
        ({"subject": "x" * 901}, "too long"),
        ({"subject": "x " * 2001}, "too long"),
        ({"body": None}, "payload['body'] is NoneType"),
        ({"html": True}, "payload['html'] is bool"),
        ({"cc": {"a@example.com": 1}}, "payload['cc'] is dict"),
        ({"bcc": ["a@example.com"] * 101}, "over 100 addresses"),
        ({"from": "a@example.com, b@example.com"}, "expected one address"),
        ({"headers": ["X-A"]}, "must be a dict"),
        ({"headers": {"X-A": 1}}, "is int"),
        ({"headers": {"X A": "1"}}, "needs a name"),
        ({"headers": {"X-A\n": "1"}}, "needs a name"),
        ({"headers": {"X-A": "1", "x-a": "2"}}, "twice"),
        ({"headers": {"Sender": "nobody"}}, "malformed"),
    ],
)
def test_a_bad_payload_is_refused_by_name(extra, words):
    assert words in refusal(MAIL | extra)


def test_a_payload_needs_a_subject_and_a_body():
    assert "has no 'subject'" in refusal({"body": "Text"})
    assert "has no 'body'" in refusal({"subject": "Hello"})
    assert "expected a dict" in refusal(None)


@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n ", "\x0b", "\x85", "\u2028"])
def test_a_newline_is_refused_in_every_header_and_address(newline):
    named = f'"Ada{newline}L" <ada@example.com>'
    for extra in (
        {"subject": f"Hello{newline}Bcc: eve@example.com"},
        {"subject": f"Hello{newline}"},
        {"headers": {"X-Note": f"a{newline}b"}},
        {"from": named},
        {"cc": [named]},
        {"bcc": f"ada@example.com{newline}"},
        {"reply_to": named},
    ):
        assert "newline" in refusal(MAIL | extra)
    assert "recipient" in refusal(recipient=named)


def test_a_newline_inside_an_encoded_word_is_refused():
    assert "newline" in refusal(MAIL | {"subject": "=?utf-8?q?a=0ABcc:_eve@example.com?="})


@pytest.mark.parametrize(
    "name", ["To", "BCC", "from", "Message-Id", "Content-Type", "Reply-To", "Resent-To"]
)
def test_a_reserved_header_is_refused(name):
    assert "is reserved" in refusal(MAIL | {"headers": {name: "eve@example.com"}})


@pytest.mark.parametrize(
    "address",
    [
        "ada",
        "ada@",
        "@example.com",
        "ada@example",
        "ada@@example.com",
        "ada@example..com",
        "ada lovelace@example.com",
        "Ada <ada@example.com",
        "Ada ada@example.com",
        "Lovelace, Ada <ada@example.com>",
        "ada@example.com; bob@example.com",
        "friends: ada@example.com;",
        "adà@example.com",
        "ada@a\u200db.example",
        "ada@☃.example",
        f"{'a' * 243}@example.com",
        "(" * 250,
    ],
    ids=lambda address: address[:32],
)
def test_a_malformed_address_is_refused(address):
    assert "recipient" in refusal(recipient=address)
    assert "payload['cc']" in refusal(MAIL | {"cc": ["bob@example.com", address]})


def test_a_mail_needs_exactly_one_recipient():
    assert "expected one address" in refusal(recipient="")
    assert "expected one address" in refusal(recipient="a@example.com, b@example.com")


@pytest.mark.parametrize(
    ("typed", "name", "mailbox"),
    [
        (" ada+tag@example.com ", "", "ada+tag@example.com"),
        ("o'neil@example.com", "", "o'neil@example.com"),
        ("Ada K. Lovelace <ada@example.com>", "Ada K. Lovelace", "ada@example.com"),
        ('"Lovelace, Ada" <ada@example.com>', "Lovelace, Ada", "ada@example.com"),
        ('"Müller, Zoë" <zoe@bücher.example>', "Müller, Zoë", "zoe@xn--bcher-kva.example"),
        ("ada@straße.example", "", "ada@xn--strae-oqa.example"),
        ("ada@βόλος.example", "", "ada@xn--nxasmm1c.example"),
        ("ada@BU\u0308CHER.example", "", "ada@xn--bcher-kva.example"),
        ("ada@xn--strae-oqa.example", "", "ada@xn--strae-oqa.example"),
    ],
)
def test_an_address_works_as_people_type_it(smtp, deliver, typed, name, mailbox):
    assert deliver("email", recipient=typed, payload=MAIL).status == "success"
    assert smtp.envelopes[0].rcpt_tos == [mailbox]
    [to] = smtp.messages[0]["To"].addresses
    assert (to.display_name, to.addr_spec) == (name, mailbox)


@pytest.mark.parametrize(
    ("cc", "copied"),
    [
        (None, []),
        ("", []),
        ("b@example.com", ["b@example.com"]),
        ("b@example.com, C <c@example.com>,", ["b@example.com", "c@example.com"]),
        (["b@example.com", "c@example.com"], ["b@example.com", "c@example.com"]),
    ],
)
def test_cc_is_one_text_or_a_list(smtp, deliver, cc, copied):
    deliver("email", recipient="a@example.com", payload=MAIL | {"cc": cc})
    assert smtp.envelopes[0].rcpt_tos == ["a@example.com", *copied]


def test_a_mail_at_the_limits_is_sent(smtp, deliver):
    name = "Zoë " * 30
    payload = {
        "subject": "x" * 900,
        "body": "y" * 5000,
        "from": f"{name}<zoe@example.com>",
        "bcc": [f"n{number}@example.com" for number in range(100)],
        "headers": {"X-Long": "word " * 800},
    }
    row = deliver("email", recipient="ada@example.com", payload=payload)
    assert (row.status, row.error) == ("success", None)
    assert smtp.messages[0]["Subject"].strip() == payload["subject"]
    assert len(smtp.envelopes[0].rcpt_tos) == 101
