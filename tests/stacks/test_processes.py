"""A worker in a process that has other things going on."""

import signal

import pytest
from django.db import connection

from django_actors import outbox
from django_actors.models import Delivery
from tests.faults.workers import finish
from tests.stacks.actors import Parent
from tests.testapp.actors import Cart

pytestmark = pytest.mark.django_db(transaction=True)

ENDED = [-signal.SIGTERM] * 3


@pytest.fixture
def worker(spawn, settings):
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.stacks"]}
    return lambda set_up="": spawn.worker_with_set_up(set_up, settings=apps)


def test_turns_sends_and_suspects_can_start_and_end_child_processes(worker, tmp_path):
    suspect = Parent.ref("suspect").breed.enqueue(str(tmp_path / "crashed"))
    child = worker()
    assert "killed by SIGKILL" in child.wait_for_replacement()
    turn = Parent.ref("p").breed.enqueue()
    outbox.enqueue("stacks.breed")
    finish()
    child.terminate()

    assert [turn.outcome().result, suspect.outcome().result] == [ENDED] * 2
    assert (Delivery.objects.get().result, child.wait()) == (ENDED, 0)


@pytest.mark.databases("postgres")
def test_a_worker_with_many_open_files_still_listens(worker, eventually):
    child = worker(
        "import os, resource\n"
        "most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))\n"
        "files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]"
    )
    eventually(is_listening)
    Cart.ref("c").add.enqueue("tea")
    finish()
    child.terminate()

    assert (child.wait(), "Traceback" in child.output) == (0, False)


def is_listening():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND query LIKE 'LISTEN%'"
        )
        return cursor.fetchone()


@pytest.mark.databases("postgres")
def test_a_listener_that_breaks_leaves_the_worker_polling(worker):
    child = worker("import psycopg; del psycopg.ConnectionInfo.backend_pid")
    child.wait_for_output("only polls")
    Cart.ref("c").add.enqueue("tea")
    finish()
    child.terminate()

    assert child.wait() == 0
