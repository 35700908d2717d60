"""Helpers for the admin's tests: create work in each status, and read a page."""

from html import unescape
from html.parser import HTMLParser
from urllib.parse import urlencode

from django.utils.html import strip_tags

from django_actors import Actor, operation, outbox
from django_actors.exceptions import NonRetryableError, Rejected
from django_actors.models import Delivery, Message
from django_actors.testing import drain, fake_channel
from tests.testapp.models import Note

ROOT = "/admin/django_actors/"
VIEWER = ("view_message", "view_delivery", "view_instance")


class Desk(Actor):
    actor_type = "AdminDesk"
    notes: list[str] = []

    @operation
    def note(self, text: str) -> str:
        self.notes.append(text)
        return text

    @operation
    def file(self, text: str) -> str:
        if not Note.objects.filter(text="mended").exists():
            raise NonRetryableError(f"cannot file {text}")
        return f"filed {text}"

    @operation
    def refuse(self, text: str) -> None:
        raise Rejected(text, text, details={text: text})

    @operation
    def forward(self, text: str) -> None:
        Desk.ref("next").note.enqueue(text)
        outbox.enqueue("echo", recipient=text, payload={"text": text}, reply_to=self.forwarded)

    @operation
    def forwarded(self, report: outbox.DeliveryReport) -> None:
        pass

    @operation
    def plan(self, name: str) -> None:
        self.remind(self.note, name=name, cron="0 6 * * *", timezone="Europe/Berlin")("daily")

    @operation
    def plan_to_fail(self, name: str) -> None:
        self.remind(self.file, name=name, after=0)("late")


def row_of(reference):
    return Message.objects.get(request_id=reference.request_id)


def pending(actor_id="d1", text="hello", key=None):
    return row_of(Desk.ref(actor_id).note.using(idempotency_key=key).enqueue(text))


def ran(name, actor_id="d1", text="hello", key=None):
    """Run an operation of the test actor, and return its finished message."""
    reference = getattr(Desk.ref(actor_id), name).using(idempotency_key=key).enqueue(text)
    drain()
    return row_of(reference)


def dead(actor_id="d1", text="hello", key=None):
    return ran("file", actor_id, text, key)


def pending_delivery(**options):
    sent = outbox.enqueue("echo", **{"payload": {}, **options})
    return Delivery.objects.get(delivery_id=sent.delivery_id)


def dead_delivery(error="refused", **options):
    row = pending_delivery(**options)
    with fake_channel("echo", result=outbox.Dead(error)):
        drain()
    row.refresh_from_db()
    return row


def url(path, **query):
    return f"{ROOT}{path}/?{urlencode(query, doseq=True)}".removesuffix("?")


def page_of(row):
    return url(f"{row._meta.model_name}/{row.pk}/change")


def actor_page(actor_id="d1", actor_type="AdminDesk"):
    return url("instance/actor", type=actor_type, id=actor_id)


def words(response):
    """Return a page's visible text, with runs of white space reduced to one space."""
    assert response.status_code == 200
    return " ".join(unescape(strip_tags(response.text)).split())


def listed(client, model, **query):
    """Return the rows on the first page of a model's list."""
    response = client.get(url(model, **query))
    assert response.status_code == 200
    return list(response.context["cl"].result_list)


def elements(response):
    """Return the tag and the attributes of each HTML element on a page."""
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(response.text)
    return found


def confirm(client, response):
    """Submit a confirmation page's form, as a browser would."""
    found = elements(response)
    start = max(n for n, (tag, _) in enumerate(found) if tag == "form")
    fields = [(each["name"], each["value"]) for tag, each in found[start:] if tag == "input"]
    form = {name: [value for other, value in fields if other == name] for name, _ in fields}
    return client.post(found[start][1]["action"], form, follow=True)


def links(response):
    return [attributes.get("href") for tag, attributes in elements(response) if tag == "a"]
