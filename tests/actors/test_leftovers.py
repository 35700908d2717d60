"""What a thread or a process leaves behind holds no memory, and blocks no later work."""

import gc
import weakref
from contextlib import ExitStack

import pytest
from django.db import transaction

from django_actors.db import database
from django_actors.mailbox.store import instances
from tests.actors.connections import PATIENCE, in_background, uncommitted
from tests.actors.scripted import Scripted, step
from tests.harness.concurrency import eventually


@pytest.mark.django_db(transaction=True)
@pytest.mark.databases("postgres")
def test_a_thread_that_queued_for_an_actor_and_rolled_back_frees_its_connection():
    actor = Scripted.ref("s")
    with_callback = step(lambda self: transaction.on_commit(lambda: None))
    actor.write("first")

    def call_and_roll_back():
        with transaction.atomic():
            actor.run.using(timeout=PATIENCE)(with_callback)
            transaction.set_rollback(True)
        return weakref.ref(database())

    with ExitStack() as stack, uncommitted(lambda: actor.write("held")):
        future = stack.enter_context(in_background(call_and_roll_back))
        eventually(lambda: instances.has_waiters(database(), actor.actor_address))
    gc.collect()

    assert future.result()() is None


@pytest.mark.django_db(transaction=True)
@pytest.mark.databases("sqlite")
def test_a_child_that_was_forked_during_a_wait_for_the_standby_can_wait_too(spawn):
    code = """
        import os
        from django_actors.mailbox.store.versions import _waits

        with _waits.of("actor", 1).lock:
            if not os.fork():
                os._exit(0 if _waits.of("actor", 1).lock.acquire(timeout=2) else 1)
        print("the child exited with", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    spawn.python(code).wait_for_output("the child exited with 0")
