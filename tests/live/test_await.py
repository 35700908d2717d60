"""`await_` holds nothing while it waits."""

import asyncio
import threading

import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connection

from django_actors.exceptions import ActorDestroyed, CallTimeout, MessageCancelled
from tests.live.actors import Board
from tests.live.waiting import asynchronous, stays_quiet
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)

board = Board.ref("b")


@asynchronous
async def test_it_needs_no_worker_for_earlier_messages_or_for_its_own_time():
    for _ in range(3):
        last = await board.write.aenqueue("")
    assert await last.await_() == await last.await_(timeout=0) == 3
    assert await (await board.write.using(run_after=0.1).aenqueue("")).await_() == 4
    assert await (await board.write.aenqueue("")).await_(timeout=0) == 5


@asynchronous
async def test_it_times_out_and_the_message_stays():
    message = await board.write.using(run_after="1h").aenqueue("")
    with pytest.raises(CallTimeout) as late:
        await message.await_(timeout=0.1)
    assert (await late.value.reference.aoutcome()).status == "scheduled"


@asynchronous
async def test_many_wait_without_blocking_sync_code_and_each_hears_its_own_end():
    messages = [await Board.ref(n).write.using(run_after="1h").aenqueue("") for n in range(60)]
    threads = threading.active_count()
    tasks = [asyncio.create_task(message.await_(timeout=3600)) for message in messages]
    assert await stays_quiet(tasks[0])
    await messages[0].acancel()
    await Board.ref(1).adestroy()
    with pytest.raises(MessageCancelled):
        await asyncio.wait_for(tasks[0], 15)
    with pytest.raises(ActorDestroyed):
        await asyncio.wait_for(tasks[1], 15)
    assert threading.active_count() <= threads + 8
    for task in tasks[2:]:
        task.cancel()
    await asyncio.wait(tasks, timeout=15)
    assert all(task.cancelled() for task in tasks[2:])


@pytest.mark.databases("postgres", "mariadb", "mysql", "sqlite")
def test_a_request_gives_up_its_connection_while_it_waits():
    async def request():
        async with ThreadSensitiveContext():
            message = await board.write.using(run_after="1h").aenqueue("")
            waiting = asyncio.create_task(message.await_(timeout=3600))
            assert await stays_quiet(waiting)
            waiting.cancel()
            return await sync_to_async(lambda: connection.connection)()

    assert asyncio.run(request()) is None


@pytest.mark.databases("postgres", "mariadb", "mysql", "sqlite")
@asynchronous
async def test_a_short_wait_leaves_the_caller_its_connection(monkeypatch):
    monkeypatch.setattr("django_actors.live.waiter._SHORT_WAIT", 60)
    message = await board.write.aenqueue("")
    assert await message.await_() == 1
    assert await sync_to_async(lambda: connection.connection)() is not None


@pytest.mark.databases("postgres", "mariadb", "mysql")
@asynchronous
async def test_others_slow_turns_do_not_keep_it_from_its_time_out():
    slow = [await Board.ref(n).write.aenqueue("", 1.5) for n in range(3)]
    later = await board.write.using(run_after="1h").aenqueue("")
    running = [asyncio.create_task(message.await_()) for message in slow]
    assert await stays_quiet(running[0])
    with pytest.raises(CallTimeout):
        await later.await_(timeout=0.1)
    assert not any(task.done() for task in running)
    assert await asyncio.gather(*running) == [1] * 3


@asynchronous
async def test_it_leaves_an_iterator_its_connection():
    await Note.objects.abulk_create(Note(text=n) for n in range(5))
    notes = Note.objects.aiterator(chunk_size=2)
    assert [await (await board.write.aenqueue(n.text)).await_() async for n in notes] == [
        1,
        2,
        3,
        4,
        5,
    ]


@asynchronous
async def test_its_hook_is_asked_on_the_callers_own_thread(actors_settings):
    message, asked_on = await board.write.aenqueue(""), []
    actors_settings(AUTHORIZE_MESSAGE=lambda _: asked_on.append(threading.current_thread()) is None)
    await message.await_()
    assert asked_on == [threading.main_thread()]


def test_it_works_in_a_child_that_was_forked_just_after_a_wait(spawn):
    code = """
        import os
        from asgiref.sync import async_to_sync
        from django.db import connections
        from tests.testapp.actors import Cart

        async_to_sync(Cart.ref("c").add.enqueue("tea").await_)()
        connections.close_all()
        if not os.fork():
            os._exit(async_to_sync(Cart.ref("c").add.enqueue("tea").await_)())
        print("the child got", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    spawn.python(code).wait_for_output("the child got 2")
