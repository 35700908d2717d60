"""Which database work goes to, and that it stays there."""

import importlib
import pickle
import sys

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction

import django_actors
from django_actors import current_database, find_by, on_database, outbox
from django_actors.exceptions import InvalidArguments, MessageFailed
from django_actors.models import Delivery, Instance, Message, Schedule
from django_actors.registry.schedules import declarations
from django_actors.signals import delivery_finished, message_finished
from django_actors.testing import drain
from tests.lifecycle.actors import turn
from tests.several.actors import Tenant, all_that_start_leads_to
from tests.tasks.actors import add
from tests.tasks.framework import ours
from tests.testapp.models import Note

pytestmark = pytest.mark.usefixtures("_two")


def on(alias, actor_id="t"):
    with on_database(alias):
        return Tenant.ref(actor_id)


def rows(alias):
    return sum(model.objects.using(alias).count() for model in (Instance, Message, Delivery))


def test_the_same_id_and_key_are_another_actors_on_another_database():
    unbound = Tenant.ref("t").note.using(idempotency_key="k")
    with on_database("us"):
        assert (current_database(), unbound()) == ("us", "note on us")
    assert (current_database(), unbound()) == (None, "note on default")
    assert on("us") == on("us") != on("default")


def test_a_module_first_imported_inside_a_block_is_not_tied_to_that_database(tmp_path, monkeypatch):
    (tmp_path / "lazy_urls.py").write_text(
        "from django_actors import on_database\n"
        "from tests.several.actors import Tenant\n"
        "shared = Tenant.ref('t')\n"
        "with on_database('us'):\n"
        "    own = Tenant.ref('t')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with on_database("us"):
        module = importlib.import_module("lazy_urls")
        del sys.modules["lazy_urls"]
        assert module.shared.note() == "note on us"
    with on_database("default"):
        assert (module.shared.note(), module.own.note()) == ("note on default", "note on us")


def test_it_decorates_a_function_or_a_coroutine_and_refuses_a_generator():
    def note():
        return Tenant.ref("t").note()

    async def anote():
        return await sync_to_async(note)()

    def notes():
        yield note()

    on_us = on_database("us")
    assert [on_us(note)(), async_to_sync(on_us(anote))(), note()] == [
        "note on us",
        "note on us",
        "note on default",
    ]
    with pytest.raises(TypeError, match="cannot decorate a generator"):
        on_us(notes)


def test_a_reference_keeps_to_the_database_that_it_was_made_on():
    tenant = on("us")
    with on_database("default"):
        tenant.note.using(idempotency_key="k")()
        assert tenant.snapshot().seen == tenant.latest.peek() == ["note on us"]
        assert tenant.find_by(idempotency_key="k").outcome().result == "note on us"
        assert tenant.destroy(purge=True) is True
    assert rows("default") == 0


def test_a_reference_that_a_turn_made_is_not_tied_to_its_database():
    made = []
    turn(on("us"), lambda self: made.append(Tenant.ref("t")))
    assert made[0].note() == "note on default"


def test_a_message_is_followed_on_its_own_database_and_found_only_there(fickle):
    message = pickle.loads(pickle.dumps(on("us").note.enqueue()))
    assert [message.outcome().status for _ in range(2)] == ["pending", "pending"]
    assert [async_to_sync(message.await_)(), message.wait()] == ["note on us"] * 2
    found = [find_by(request_id=message.request_id) for _ in range(2)]
    [found] = filter(None, found)
    assert [found.actor_database, found.cancel(), found.cancel()] == ["us", False, False]


def test_all_that_follows_from_a_turn_stays_with_it_whatever_the_router_says(fickle):
    sent = [Tenant.ref(f"t{number}").start.enqueue() for number in range(4)]
    drain()
    assert {message.actor_database for message in sent} == {"default", "us"}
    for message in sent:
        alias = message.actor_database
        assert set(on(alias, message.actor_id).snapshot().seen) == all_that_start_leads_to(alias)
    assert rows("us") == rows("default")


@pytest.mark.parametrize("send", [Tenant.ref("t").note.enqueue, lambda: outbox.enqueue("echo")])
def test_a_turn_may_not_enqueue_elsewhere(send):
    def sending_to(alias):
        def script(self):
            with on_database(alias):
                send()

        return script

    with pytest.raises(MessageFailed, match=r"runs on the database 'us'.*'default'"):
        turn(on("us"), sending_to("default"))
    assert rows("default") == 0
    turn(on("us"), sending_to("us"))


def test_a_projects_router_keeps_its_own_rows_and_callbacks_with_the_turn(settings):
    settings.DATABASE_ROUTERS = ["tests.several.routers.FollowingTheWork"]
    with connections["us"].schema_editor() as editor:
        editor.create_model(Note)

    def write(self):
        Note.objects.create(text="in the turn")
        transaction.on_commit(lambda: Note.objects.create(text="after it"), using="us")

    turn(on("us"), write)
    assert (Note.objects.using("us").count(), Note.objects.count()) == (2, 0)


def test_a_turn_may_read_elsewhere():
    on("default").note()
    assert turn(on("us"), lambda self: on("default").snapshot().seen) == ["note on default"]


def test_a_report_and_a_transaction_cannot_span_two():
    with pytest.raises(InvalidArguments, match="reply_to is on the database 'us'"):
        outbox.enqueue("echo", reply_to=on("us").posted)
    with (
        pytest.raises(InvalidArguments, match="'default' and 'us'"),
        django_actors.atomic(on("us"), Tenant.ref("t")),
    ):
        pass
    assert rows("default") == rows("us") == 0


@pytest.mark.parametrize("block", [django_actors.bulk, lambda: django_actors.atomic(on("us"))])
def test_a_block_keeps_to_the_database_that_it_began_on(fickle, block):
    with block():
        for _ in range(4):
            Tenant.ref("t").note.enqueue()
    assert sorted(Message.objects.using(alias).count() for alias in ("default", "us")) == [0, 4]


@pytest.mark.parametrize("channel", ["several.where", "several.where-async"])
def test_a_channel_starts_on_its_deliverys_database(fickle, channel):
    sent = [outbox.enqueue(channel) for _ in range(2)]
    drain()
    for delivery in sent:
        delivery.refresh_from_db()
    assert sorted(delivery.result for delivery in sent) == ["default", "us"]


def test_a_channel_crosses_once_however_often_it_is_sent():
    with on_database("us"):
        outbox.enqueue("several.relay", recipient="default")
        drain()
        Delivery.objects.update(status="pending", next_attempt_at="2020-01-01T00:00Z")
        assert drain() == 1
    assert on("default").snapshot().seen == []
    drain()
    assert on("default").snapshot().seen == ["relayed on default"]


def test_a_claim_is_acked_where_it_was_made(fickle):
    claimed = []
    for alias in "default", "us":
        with on_database(alias):
            outbox.enqueue("echo")
            claimed += Delivery.objects.claim(node_id="node")
    for record in claimed + claimed[::-1]:
        outbox.extend(record, 60)
    assert outbox.ack_many([(record, outbox.Success()) for record in claimed]) == []
    assert [Delivery.objects.using(a).get().status for a in ("default", "us")] == ["success"] * 2


def test_a_task_is_stored_run_and_found_on_one_database(settings):
    settings.TASKS = {"default": ours()}
    with on_database("us"):
        result = add.enqueue(1, 2)
        drain()
        result.refresh()
    assert (result.return_value, rows("default")) == (3, 0)


def test_a_watch_stays_on_its_database(fickle):
    async def watch():
        results = on("us").latest.watch()
        first = await anext(results)
        for alias in "default", "us":
            await sync_to_async(on(alias).note)()
        second = await anext(results)
        await results.aclose()
        return first, second

    assert async_to_sync(watch)() == ([], ["note on us"])


def test_receivers_and_hooks_are_told_the_database(actors_settings):
    received, asked = set(), set()

    def receive(**_):
        received.add(current_database())

    def hook(request):
        asked.add((request.action, request.database))
        return True

    tenant = on("us")
    actors_settings(AUTHORIZE_MESSAGE=hook, AUTHORIZE_QUERY=hook, AUTHORIZE_DESTROY=hook)
    message_finished.connect(receive), delivery_finished.connect(receive)
    tenant.start.using(reply_to=tenant.answered).enqueue().outcome()
    drain()
    tenant.note(), tenant.exists(), tenant.destroy()
    message_finished.disconnect(receive), delivery_finished.disconnect(receive)
    assert asked == {(action, "us") for action in ("send", "reply_to", "read", "destroy")}
    assert received == {"us"}


def test_a_schedule_holds_for_each_database_unless_it_names_one(clock):
    django_actors.schedule(Tenant.ref("t").note, name="each", every="1h")("each")
    django_actors.schedule(on("us").note, name="one", every="1h")("one")
    try:
        drain(), clock.shift(3601), drain()
    finally:
        declarations.clear()
    assert on("default").snapshot().seen == ["each on default"]
    assert on("us").snapshot().seen == ["each on us", "one on us"]
    assert Schedule.objects.using("default").count() == 1


def test_an_alias_that_is_not_listed_is_refused_chosen_or_routed(settings, actors_settings):
    with pytest.raises(ImproperlyConfigured, match=r"'spare' is not in DJANGO_ACTORS.*default, us"):
        on_database("spare")
    settings.DATABASE_ROUTERS = ["tests.several.routers.ToSpare"]
    with pytest.raises(ImproperlyConfigured, match="'spare' is not in"):
        Tenant.ref("t").note()
    assert Message.objects.using("us").count() == 0
    actors_settings(DATABASES=None)
    assert Tenant.ref("t").note() == on("spare").note() == "note on spare"
    with pytest.raises(ImproperlyConfigured, match="'nowhere' is not in DATABASES"):
        on_database("nowhere")


def errors():
    found = checks.run_checks(tags=["django_actors"])
    return [(problem.id[-4:], problem.msg) for problem in found if problem.is_serious()]


@pytest.mark.parametrize(("given", "said"), [("us", "a list"), ([], "a list"), (["eu"], "'eu'")])
def test_a_check_names_a_wrong_list(actors_settings, given, said):
    assert errors() == []
    actors_settings(DATABASES=given)
    [(id_, text)] = errors()
    assert (id_, said in text) == ("E002", True)


def test_a_check_names_a_database_that_a_router_keeps_the_tables_off(settings):
    settings.DATABASE_ROUTERS = ["tests.several.routers.KeepsTablesOffUs"]
    [(id_, text)] = errors()
    assert (id_, "off 'us'" in text) == ("E003", True)
