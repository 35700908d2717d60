"""The manual's project on django-tenants, word for word, and then under harder use."""

from urllib.parse import urlsplit

import pytest

from tests.compatibility import scratch
from tests.docs.pages import Block, blocks
from tests.docs.reader import Reader

pytestmark = [
    pytest.mark.databases("postgres"),
    pytest.mark.django_db(transaction=True),
    pytest.mark.slow,
    pytest.mark.timeout(240),
]

MORE_ACTORS = """# shop/actors.py, at the end
from django.db import transaction


class Shared(Actor):
    @operation
    def write(self, text: str, failures: int = 0) -> None:
        Line.objects.create(text=text)
        if self.current_message.attempt <= failures:
            Line.objects.create(text="x" * 200)
        transaction.on_commit(lambda: Line.objects.create(text=text))
        outbox.enqueue("note", payload=text, digest_key="d", reply_to=self.noted)

    @operation
    def noted(self, report: outbox.DeliveryReport) -> None:
        Line.objects.create(text=report.payload)

    @operation
    def stray(self) -> str:
        before = connection.schema_name
        connection.set_schema("acme")
        return before


@outbox.channel("note", concurrency=1)
def note(delivery):
    raise NotImplementedError


@note.digest
def notes(digest):
    Line.objects.bulk_create(Line(text=each.payload) for each in digest.deliveries)
    connection.set_schema("acme")


@outbox.channel("stray", concurrency=1)
def stray(delivery):
    before = connection.schema_name
    connection.set_schema("acme")
    return before
"""

HARDER_USE = """# harder.py
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django_tenants.utils import schema_context

from django_actors import SYSTEM, outbox
from django_actors.models import Delivery, Message
from shop.actors import Shared
from shop.models import Line

NAMES = ["acme", "bolt"]
shared = Shared.ref(1, authorization_context=SYSTEM)
settings.DJANGO_ACTORS["RETRY_BACKOFF"] = 0.001

for name in NAMES:
    with schema_context(name), connection.cursor() as cursor:
        cursor.execute('''
            CREATE TABLE audit (text text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN INSERT INTO audit VALUES (NEW.text); RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER noted AFTER INSERT ON shop_line
                DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        ''')


def work():
    while Message.objects.filter(status="pending") or Delivery.objects.filter(status="pending"):
        call_command("actors_worker", "--burst", "--threads=1")


for settings.TENANT_LIMIT_SET_CALLS in False, True:
    for n in range(30):
        with schema_context(name := NAMES[n % 2]):
            if n == 9:
                shared.write(name)
                assert connection.schema_name == name
            else:
                shared.write.enqueue(name, failures=n % 7 // 6)
    work()
    for name in NAMES:
        with schema_context(name):
            lines = Line.objects.filter(text__in=NAMES)
            assert [line.text for line in lines] == [name] * 15 * 4, list(lines.values())
            lines.delete()
            with connection.cursor() as cursor:
                cursor.execute("DELETE FROM audit RETURNING text")
                assert cursor.fetchall() == [(name,)] * 15 * 4

settings.DJANGO_ACTORS["CARRY"] = []
strays = [shared.stray.enqueue() for _ in range(2)]
with schema_context("bolt"):
    strays[-1].wait()
    assert connection.schema_name == "bolt"
strays += [shared.stray.enqueue() for _ in range(2)]
for _ in range(2):
    outbox.enqueue("stray")
work()
assert [stray.outcome().result for stray in strays] == ["public"] * 4
assert [row.result for row in Delivery.objects.filter(channel="stray")] == ["public"] * 2
call_command("actors_doctor")
"""


def test_tenants_share_a_worker_and_even_an_actor_and_never_mix(tmp_path):
    reader = Reader(tmp_path / "project")
    with scratch.database() as url:
        parts = urlsplit(url)
        given = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username}
        given |= {"PASSWORD": parts.password, "DATABASE": parts.path[1:]}
        reader.env |= {f"PG{name}": str(value) for name, value in given.items() if value}
        reader.follow(blocks("docs/how-to/tenants.md"))
        reader.follow([Block("", "python", text, "") for text in (MORE_ACTORS, HARDER_USE)])
        assert "ok       round trip" in reader.run("python manage.py shell -c 'import harder'")
