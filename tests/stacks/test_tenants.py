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
    actor_shared = True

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


WITH_NO_SET_UP = """# no_set_up.py
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test import RequestFactory
from django_tenants.utils import schema_context

from customers.models import Customer
from django_actors import SYSTEM, Actor, operation, outbox
from django_actors.exceptions import Unauthorized
from django_actors.http import LookupView, OperationView
from shop.models import Line


class Basket(Actor):
    @operation
    def whose(self) -> list[str]:
        return [type(connection.tenant.pk).__name__, connection.tenant.schema_name]


class Voucher(Actor):
    actor_shared = True

    @classmethod
    def actor_authorize(cls, request):
        return True

    @operation
    def claim(self) -> None: ...


basket = Basket.ref(1, authorization_context=SYSTEM)
with schema_context("acme"):
    sent = basket.whose.enqueue()
with schema_context("bolt"):
    for use in basket.whose, basket.whose.enqueue, basket.snapshot, sent.outcome:
        try:
            use()
        except Unauthorized:
            continue
        raise AssertionError(use)
    orphan = outbox.enqueue("receipt", payload="orphan")

# Each schema may have its own users, with the same ids.
request = RequestFactory().post("/", b"", "application/json", headers={"Idempotency-Key": "1"})
request.user = User(pk=1)
lookup = RequestFactory().get("/", {"type": "Voucher", "id": "v", "key": "1"})
lookup.user = request.user
with schema_context("acme"):
    assert OperationView.as_view(operation=Voucher.claim)(request, actor_id="v").status_code == 200
    assert LookupView.as_view()(lookup).status_code == 200
assert LookupView.as_view()(lookup).status_code == 404

Customer.objects.get(schema_name="bolt").delete(force_drop=True)
call_command("actors_worker", "--burst")
assert sent.outcome().result == ["int", "acme"], sent.outcome()
report = outbox.wait(orphan.delivery_id)
assert (report.status, "'bolt', which does not exist" in report.error) == ("dead", True), report
with schema_context("acme"):
    assert not Line.objects.filter(text__contains="orphan")
print("kept apart")
"""

OWN_CARRIER = """# customers/carriers.py
from django.db import connection
from django_tenants.utils import get_public_schema_name, schema_context

from django_actors.carriers import Carrier


class SchemaCarrier(Carrier):
    name = "schema"
    isolates = True

    def capture(self):
        return (
            None if connection.schema_name == get_public_schema_name() else connection.schema_name
        )

    def restore(self, value):
        return schema_context(value or get_public_schema_name())


schema = SchemaCarrier()
"""

OWN_CARRIER_SETTING = """# mysite/settings.py, at the end
DJANGO_ACTORS["CARRY"] = ["customers.carriers.schema"]
"""

STORED_BY_RELEASE_0_2 = """# stored.py
import hashlib
import subprocess
import sys

from django.conf import settings
from django_tenants.utils import schema_context

from django_actors import SYSTEM, find_by, outbox
from django_actors.models import Delivery, Instance, Message
from shop.actors import Cart
from shop.models import Line


def send():
    message = Cart.own("main").add.using(idempotency_key="k").enqueue("jam")
    return message.request_id, outbox.enqueue("receipt", payload="gift", idempotency_key="k")


with schema_context("acme"):
    Line.objects.all().delete()
    first = send()
isolated_by = hashlib.sha256(b'{"schema": "acme"}').hexdigest()[:32] + "[schema]"
for model in Message, Delivery:
    rows = model.objects.filter(status="pending")
    assert rows.update(carried={"schema": "acme"}, isolated_by=isolated_by) == 1
Instance.objects.update(tenant=None)

with schema_context("acme"):
    assert send() == first
    Cart.own("main").add.enqueue("rye")
subprocess.run([sys.executable, "manage.py", "actors_worker", "--burst"], check=True)
with schema_context("acme"):
    assert Cart.own("main").find_by(idempotency_key="k").outcome().status == "completed"
    print(sorted(line.text for line in Line.objects.all()))

settings.DJANGO_ACTORS["CARRY"] = []
with schema_context("acme"):
    assert send() == first
with schema_context("bolt"):
    assert find_by(request_id=first[0], authorization_context=SYSTEM) is None
"""


@pytest.fixture
def project(tmp_path):
    """The page's project. `project(*files)` adds files to it, and imports the last."""
    reader = Reader(tmp_path / "project")

    def run(*files):
        reader.follow([Block("", "python", text, "") for text in files])
        module = files[-1].removeprefix("# ").partition(".")[0]
        return reader.run(f"python manage.py shell -c 'import {module}'")

    with scratch.database() as url:
        parts = urlsplit(url)
        given = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username}
        given |= {"PASSWORD": parts.password, "DATABASE": parts.path[1:]}
        reader.env |= {f"PG{name}": str(value) for name, value in given.items() if value}
        reader.follow(blocks("docs/how-to/tenants.md"))
        yield run


def test_with_no_set_up_tenants_share_a_worker_and_even_an_actor_and_never_mix(project):
    assert "ok       round trip" in project(MORE_ACTORS, HARDER_USE)
    assert "kept apart" in project(WITH_NO_SET_UP)


def test_a_project_with_the_carrier_of_release_0_2_keeps_working_with_its_stored_work(project):
    lines = ["jam", "receipt for gift", "receipt for jam", "receipt for rye", "rye"]
    assert str(lines) in project(OWN_CARRIER, OWN_CARRIER_SETTING, STORED_BY_RELEASE_0_2)
