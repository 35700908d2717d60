"""`erase` finds mail by its address, however that is spelt, and wherever it is."""

import pytest

from django_actors import bulk, channels, outbox
from django_actors.models import Delivery
from django_actors.registry import channels as registered
from django_actors.testing import drain
from tests.harness.markers import all_stored

pytestmark = pytest.mark.django_db

ADA = "zq.ada@xn--bcher-kva.example"
SPELLINGS = [
    ADA,
    f"Ada <{ADA}>",
    f" {ADA.upper()} ",
    '"Lovelace, Ada" <zq.ada@Bücher.example>',
    '"zq.a\\da"@bücher.example (Ada)',
]
OTHERS = [f"x{ADA}", f"{ADA}.org", f'"{ADA}" <bob@example.com>', ADA.replace("@", "+list@")]


def mail(to, channel="email", reply_to=None, **copies):
    payload = {"subject": "Hello", "body": "Hello.", **copies}
    return outbox.enqueue(channel, recipient=to, payload=payload, reply_to=reply_to)


def as_stored_by_an_earlier_release():
    """Their INSERTs do not name the column, whether they run before or after the migration."""
    field = Delivery._meta.get_field("mail_address")
    Delivery.objects.update(mail_address=field.db_default)


any_release = pytest.mark.parametrize("age", [lambda: None, as_stored_by_an_earlier_release])


@any_release
@pytest.mark.parametrize("given", [SPELLINGS[0], SPELLINGS[3]])
def test_every_spelling_is_erased_and_no_other_address(mailoutbox, given, age):
    with bulk():
        for to in SPELLINGS + OTHERS:
            mail(to)
        outbox.enqueue("echo", recipient=SPELLINGS[1])
    age()
    assert outbox.erase(given) == len(SPELLINGS)
    drain()
    left = Delivery.objects.order_by("pk").values_list("recipient", flat=True)
    assert (list(left), len(mailoutbox)) == ([*OTHERS, SPELLINGS[1]], len(OTHERS))


@any_release
def test_a_copy_of_the_channel_is_mail_too(monkeypatch, age):
    monkeypatch.setitem(registered, "campaigns", None)
    channels.copy("email", "campaigns")
    mail(SPELLINGS[1], "campaigns")
    mail(SPELLINGS[1])
    age()
    assert [outbox.erase(ADA, "campaigns"), outbox.erase(ADA)] == [1, 1]


@any_release
def test_a_mail_to_another_is_sent_without_its_copy_to_the_address(mailoutbox, age):
    mail("bob@example.com", cc=f"Cy <cy@example.com>, {SPELLINGS[3]}")
    mail("bob@example.com", cc=["cy@example.com"], bcc=[SPELLINGS[2], "di@example.com"])
    mail("bob@example.com", bcc=SPELLINGS[4])
    mail("bob@example.com", cc=OTHERS[0])
    mail(SPELLINGS[1], cc="cy@example.com")
    age()
    assert [outbox.erase(ADA), outbox.erase(ADA)] == [4, 0]
    drain()
    assert [sent.recipients() for sent in mailoutbox] == [
        ["bob@example.com", "Cy <cy@example.com>"],
        ["bob@example.com", "cy@example.com", "di@example.com"],
        ["bob@example.com"],
        ["bob@example.com", OTHERS[0]],
    ]


@any_release
def test_a_mail_to_another_loses_the_address_from_its_reply_to(mailoutbox, age):
    for reply_to in SPELLINGS[3], [SPELLINGS[4], "cy@example.com"], OTHERS[0]:
        payload = {"subject": "Hello", "body": "Hello.", "reply_to": reply_to}
        outbox.enqueue("email", recipient="bob@example.com", payload=payload)
    age()
    assert [outbox.erase(ADA), outbox.erase(ADA)] == [2, 0]
    drain()
    assert [sent.reply_to for sent in mailoutbox] == [[], ["cy@example.com"], [OTHERS[0]]]


def test_a_copy_that_was_refused_leaves_the_progress_the_result_and_the_report(person):
    mail("bob@example.com", reply_to=person.posted, cc=[ADA, "cy@example.com"])
    [claimed] = Delivery.objects.claim(node_id="node")
    claimed.save_progress({"sent to": [ADA, "cy@example.com"]})
    outbox.ack(claimed, outbox.Retry(f"<{ADA}> is busy"), now=claimed.claimed_at)
    [claimed] = Delivery.objects.claim(node_id="node", now=Delivery.objects.get().next_attempt_at)
    outbox.ack(claimed, outbox.Success({"refused": {ADA: 550, "cy@example.com": 550}}))
    drain()
    assert outbox.erase(ADA) == 1
    assert ADA not in all_stored()
    assert Delivery.objects.get().result["refused"]["cy@example.com"] == 550
    assert Delivery.objects.get().progress["sent to"][1] == "cy@example.com"
