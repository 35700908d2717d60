import asyncio
import threading
from contextlib import aclosing, suppress
from decimal import Decimal
from unittest import mock

import pytest
import time_machine
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import transaction
from django.utils import translation

from django_actors.exceptions import MessageFailed, Rejected, Unauthorized
from tests.live.actors import Board, viewer
from tests.live.waiting import asynchronous, following, stays_quiet

pytestmark = pytest.mark.django_db(transaction=True)

board = Board.ref("b")


async def sees_each_different_result():
    async with aclosing(board.read.watch(prefix="> ")) as results:
        assert await following(results) == "> "
        await board.write.acall("one")
        assert await following(results) == "> one"
        waiting = asyncio.create_task(following(results))
        await board.write.acall("one")
        assert await stays_quiet(waiting)
        await board.adestroy()
        assert await waiting == "> "


@asynchronous
async def test_a_watcher_gets_the_result_now_and_then_each_different_one():
    await sees_each_different_result()


@pytest.mark.django_db
@asynchronous
async def test_it_works_in_a_tests_transaction():
    await sees_each_different_result()


@asynchronous
async def test_it_works_with_a_frozen_clock_and_state_that_does_not_change():
    with time_machine.travel("2031-01-06", tick=False):
        await board.note.acall("first")
        async with aclosing(board.notes.watch()) as results:
            assert await following(results) == 1
            await board.note.acall("second")
            assert await following(results) == 2


@asynchronous
async def test_what_is_rolled_back_is_never_seen():
    def change_and_undo():
        with suppress(Rejected):
            board.refuse("rejected")
        with transaction.atomic():
            board.write("undone")
            assert not shown.wait(0.2)
            transaction.set_rollback(True)

    shown = threading.Event()
    async with aclosing(board.read.watch()) as results:
        await following(results)
        waiting = asyncio.create_task(following(results))
        waiting.add_done_callback(lambda task: shown.set())
        await sync_to_async(change_and_undo)()
        await board.write.acall("kept")
        assert await waiting == "kept"


def test_changes_by_another_process_arrive_in_order_and_end_on_the_last(spawn):
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.live"]}
    code = (
        "from tests.live.actors import Board\nfor _ in range(60): Board.ref('b').write('', 0.003)"
    )

    async def watch(scale):
        seen = []
        async with aclosing(board.counted.watch(scale)) as results:
            while 60 * scale not in seen:
                seen.append(await following(results))
        assert seen == sorted(set(seen))
        assert {type(result) for result in seen} == {Decimal}

    @asynchronous
    async def watch_all():
        await asyncio.gather(*(watch(Decimal(scale)) for scale in range(1, 30)))

    child = spawn.python(code, settings=apps)
    watch_all()
    assert child.wait() == 0, child.report()


@pytest.mark.databases("postgres")
def test_on_postgresql_a_commit_elsewhere_is_heard_of_without_a_poll(spawn, actors_settings):
    actors_settings(POLL_INTERVAL=60)
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.live"]}
    code = "from tests.live.actors import Board\nfor text in 'ab': Board.ref('b').write(text)"

    @asynchronous
    async def watch():
        async with aclosing(board.read.watch()) as results:
            await following(results)
            waiting = asyncio.create_task(following(results))
            assert await stays_quiet(waiting)
            spawn.python(code, settings=apps)
            assert await waiting == "b" or await following(results) == "b"

    watch()


@asynchronous
async def test_each_watcher_has_its_own_context_also_when_it_is_read_elsewhere(actors_settings):
    hooked = []
    actors_settings(AUTHORIZE_QUERY=lambda request: hooked.append(viewer.get()) is None)
    watches = []
    for name, language in ("ada", "de"), ("bob", "fr"):
        viewer.set(name)
        with translation.override(language):
            watches.append(board.execution_context.watch())
    viewer.set("the reader")
    for count in range(2):
        assert [await following(w) for w in watches] == [[count, "ada", "de"], [count, "bob", "fr"]]
        await board.write.acall("")
    assert set(hooked) == {"ada", "bob"}
    for watch in watches:
        await watch.aclose()


@asynchronous
async def test_a_refusal_or_an_error_ends_only_that_watch(actors_settings):
    allowed = {"ada", "bob"}
    actors_settings(AUTHORIZE_QUERY=lambda request: request.context in allowed)
    ada, bob = (Board.ref("b", authorization_context=name) for name in sorted(allowed))
    refused, failing, going_on = ada.counted.watch(), bob.read.watch(), bob.counted.watch()
    for watch in refused, failing, going_on:
        await following(watch)
    allowed.remove("ada")
    await board.write.acall("broken")
    with pytest.raises(Unauthorized):
        await following(refused)
    with pytest.raises(MessageFailed, match="a secret"):
        await following(failing)
    assert await following(going_on) == 1
    await going_on.aclose()


def test_many_watchers_share_a_few_threads_which_end_with_the_last(eventually):
    def ours():
        # An earlier test's worker may have started the event loop, which lasts with the process.
        names = [t.name for t in threading.enumerate() if t.name != "actors-event-loop"]
        return [name for name in names if name.startswith("actors-")]

    async def next_of(watch):
        await following(watch)
        waiting.release()
        return await following(watch)

    @asynchronous
    async def watch():
        tasks = [asyncio.create_task(next_of(Board.ref(n).read.watch())) for n in range(200)]
        for _ in tasks:
            await waiting.acquire()
        await Board.ref(7).write.acall("seven")
        assert await tasks[7] == "seven"
        assert 0 < len(ours()) <= 5
        for task in tasks:
            task.cancel()

    waiting = asyncio.Semaphore(0)
    eventually(lambda: not ours())
    watch()
    eventually(lambda: not ours())


@asynchronous
async def test_what_a_query_read_after_permission_ended_is_not_given(actors_settings):
    def ban_while_it_runs(self):
        banned.append(True)
        return 99

    banned = []
    actors_settings(AUTHORIZE_QUERY=lambda request: not banned)
    async with aclosing(board.notes.watch()) as results:
        await following(results)
        with mock.patch.object(Board, "notes", ban_while_it_runs):
            await board.write.acall("")
            with pytest.raises(Unauthorized):
                await following(results)
