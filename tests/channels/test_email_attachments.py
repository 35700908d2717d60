"""Attachments of the `email` channel: which are accepted, and how they arrive."""

from base64 import b64encode, encodebytes

import pytest

from django_actors import outbox
from django_actors.exceptions import InvalidPayload, PayloadTooLarge
from django_actors.models import Delivery
from django_actors.testing import drain

pytestmark = pytest.mark.django_db

BYTES = bytes(range(256))
BROKEN_MAIL = b"Content-Type: multipart/mixed; boundary=x\n\n\xff and no parts"


def file(filename="ticket.pdf", data=BYTES, **extra):
    return {"filename": filename, "content": b64encode(data).decode(), **extra}


def mail(attachments, **extra):
    payload = {"subject": "Hello", "body": "Text", "attachments": attachments, **extra}
    return {"recipient": "ada@example.com", "payload": payload}


def arrived(smtp):
    [message] = smtp.messages
    return [
        (part.get_filename(), part.get_content_type(), part.get_content())
        for part in message.iter_attachments()
    ]


@pytest.mark.parametrize("extra", [{}, {"html": "<p>Text</p>"}, {"body": ""}])
def test_attachments_arrive_in_order(smtp, deliver, extra):
    files = [
        file(mimetype=" Application/PDF"),
        file("seats.csv", "Zoë,A1\n".encode(), mimetype="text/csv"),
        file("latin.txt", b"Zo\xeb", mimetype="text/plain"),
        file("empty.png", b"", mimetype=None),
        file("seats.csv.gz", content=encodebytes(BYTES).decode()),
    ]
    assert deliver("email", **mail(files, **extra)).status == "success"
    assert arrived(smtp) == [
        ("ticket.pdf", "application/pdf", BYTES),
        ("seats.csv", "text/csv", "Zoë,A1\n"),
        ("latin.txt", "application/octet-stream", b"Zo\xeb"),
        ("empty.png", "image/png", b""),
        ("seats.csv.gz", "application/octet-stream", BYTES),
    ]


def test_names_arrive_as_they_were_given(smtp, deliver):
    names = ["Grüße 🎟.pdf", 'a "b"; c=d.pdf', "100%25.pdf", ".env", "x" * 255, "語" * 85]
    names += ["word " * 50 + ".pdf", *(f"{number}.pdf" for number in range(43))]
    assert deliver("email", **mail([file(name) for name in names])).status == "success"
    assert [name for name, _, _ in arrived(smtp)] == names


def test_a_mail_can_be_attached(smtp, deliver):
    inner = "Subject: Inner\r\nContent-Type: text/plain; charset=utf-8\r\n\r\nZoë\r\n".encode()
    row = deliver("email", **mail([file("old.eml", inner, mimetype="message/rfc822")]))
    assert (row.status, row.error) == ("success", None)
    [(_, _, attached)] = arrived(smtp)
    assert (attached["Subject"], attached.get_content().strip()) == ("Inner", "Zoë")


@pytest.mark.parametrize(
    ("attachments", "words"),
    [
        (file(), "must be a list"),
        ([file()] * 51, "at most 50"),
        ([["a.pdf", "", "application/pdf"]], "[0] is list, expected a dict"),
        ([file(), file(name="a")], "[1] has the unknown key 'name'"),
        ([{"content": ""}], "has no 'filename'"),
        ([{"filename": "a"}], "has no 'content'"),
        ([file(content=None)], "['content'] is NoneType"),
        *(([file(content=text)], "not base64") for text in ("Hello, Ada", "YQ", "b'YQ=='", "é")),
        ([file(7)], "['filename'] is int"),
        ([file("é" * 128)], "over 255 bytes"),
        ([file("a\r\nBcc: eve@example.com")], "newline"),
        *(
            ([file(name)], "expected a plain name")
            for name in ("", " ", "..", "../a", "C:\\a", "a\u202efdp.exe", "=?utf-8?q?=2Fa?=")
        ),
        ([file(mimetype="text/plain\nX: y")], "newline"),
        ([file(mimetype="pdf")], "expected a type"),
        ([file(mimetype="text/csv; name=a.exe")], "no parameters"),
        ([file(data=BROKEN_MAIL, mimetype="message/rfc822")], "not a well-formed mail"),
        ([file(mimetype="multipart/mixed")], "cannot be attached"),
        ([file(mimetype="message/partial")], "cannot be attached"),
    ],
)
def test_a_bad_attachment_is_refused_by_name(attachments, words):
    with pytest.raises(InvalidPayload, match=r"payload\['attachments'\]") as raised:
        outbox.enqueue("email", **mail(attachments))
    assert words in str(raised.value)
    assert not Delivery.objects.exists()


def test_the_payloads_limit_is_that_of_the_files(smtp, deliver):
    with pytest.raises(PayloadTooLarge):
        outbox.enqueue("email", **mail([file(data=bytes(800 * 1024))]))
    assert deliver("email", **mail([file(data=bytes(750 * 1024))])).status == "success"


def test_a_digest_has_each_rows_files_and_identical_ones_once(smtp):
    terms = file("terms.pdf")
    for files in [file(data=b"1"), terms], None, [file(data=b"2"), terms]:
        outbox.enqueue("email", **mail(files), digest_key="day")
    drain()
    assert [(name, data) for name, _, data in arrived(smtp)] == [
        ("ticket.pdf", b"1"),
        ("terms.pdf", BYTES),
        ("ticket.pdf", b"2"),
    ]
