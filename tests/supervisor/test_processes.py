"""`--processes`, and what an idle worker costs."""

import os
import time
from itertools import pairwise

import pytest
from django.db import connection, transaction

from django_actors import outbox
from django_actors.models import Delivery, Message, Worker
from django_actors.worker.cores import usable_cores
from tests.supervisor.actors import Subject
from tests.supervisor.project import SETTINGS
from tests.supervisor.stored import wait_until_all_is_done

on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")


def spans(channel):
    """When each send began and ended, in the order of enqueuing."""
    rows = Delivery.objects.filter(channel=channel).order_by("pk")
    return list(rows.values_list("result", flat=True))


def follow_each_other(sends):
    return all(earlier[1] <= later[0] for earlier, later in pairwise(sends))


@on_servers
def test_two_processes_share_the_work_and_keep_orders_limits_and_schedules(
    worker, gate, eventually
):
    supervisor = worker("--processes=2", "--threads=1", settings={"SUPERVISED_SCHEDULE": True})
    eventually(lambda: Worker.objects.count() == 2, 30)
    processes = supervisor.worker_processes()
    # Each process has one thread for turns, so two turns at once need both processes.
    for count in 1, 2:
        Subject.ref(f"waiting {count}").wait.enqueue(gate.path)
        gate.wait_for_arrivals(count)
    assert set(gate.arrivals) == {process.pid for process in processes}
    gate.open()

    with transaction.atomic():
        for number in range(12):
            Subject.ref("a").record.enqueue(number)
            outbox.enqueue("supervised.ordered", order_key="a")
            outbox.enqueue("supervised.single")
            outbox.enqueue("supervised.rated")
    wait_until_all_is_done()
    assert Subject.ref("a").snapshot().numbers == list(range(12))
    assert follow_each_other(spans("supervised.ordered"))
    assert follow_each_other(sorted(spans("supervised.single")))
    # At five a second, twelve starts fall in three different seconds.
    starts = sorted(began for began, _ in spans("supervised.rated"))
    assert starts[-1] - starts[0] > 1.5

    processes[0].kill()
    eventually(lambda: supervisor.output.count(" started.") == 3, 30)
    assert len(supervisor.worker_processes()) == 2
    assert processes[1] in supervisor.worker_processes()
    supervisor.terminate()
    assert supervisor.wait() == 0

    ticks = Message.objects.filter(actor_id="scheduled").values_list("created_at", flat=True)
    assert 2 <= len(ticks) <= (max(ticks) - min(ticks)).total_seconds() + 2


def test_auto_is_a_process_for_each_usable_core_and_one_on_sqlite(project):
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs CPU affinity")
    # The command is kept to two cores, so that a large machine starts no more than two processes.
    manage = (project.folder / "manage.py").read_text()
    cores = sorted(os.sched_getaffinity(0))[:2]
    project.write("manage.py", f"import os; os.sched_setaffinity(0, {cores})\n{manage}")
    supervisor = project.worker("--processes", "Auto", "--burst")
    assert supervisor.wait() == 0
    expected = 1 if connection.vendor == "sqlite" else min(usable_cores(), 2)
    assert supervisor.output.count(" started.") == expected


V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu"


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/", {f"{V2}/cpu.max": "max 100000"}, 8),
        ("0::/", {f"{V2}/cpu.max": "200000 100000"}, 2),
        ("0::/", {f"{V2}/cpu.max": "250000 100000"}, 3),
        ("0::/", {f"{V2}/cpu.max": "10000 100000"}, 1),
        ("0::/", {f"{V2}/cpu.max": "6400000 100000"}, 8),
        ("0::/", {f"{V2}/cpu.max": ""}, 8),
        ("0::/a/b:c", {f"{V2}/a/cpu.max": "3 1", f"{V2}/a/b:c/cpu.max": "5 1"}, 3),
        ("0::/a/b:c", {f"{V2}/a/cpu.max": "max 1", f"{V2}/a/b:c/cpu.max": "5 1"}, 5),
        ("0::/unseen/by/the/container", {f"{V2}/cpu.max": "4 1"}, 4),
        ("3:cpu,cpuacct:/a", {f"{V1}/cpu.cfs_quota_us": "4", f"{V1}/cpu.cfs_period_us": "2"}, 2),
        ("3:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "2"}, 8),
        ("3:cpuset:/", {f"{V1}/cpu.cfs_quota_us": "4", f"{V1}/cpu.cfs_period_us": "2"}, 8),
    ],
)
def test_the_usable_cores_of_eight_are_those_that_the_cgroups_allow(
    tmp_path, monkeypatch, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in ({"proc/self/cgroup": membership} | files if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.databases("postgres")
@pytest.mark.not_on_citus("it counts the sessions of one server")
@pytest.mark.parametrize("options", [{}, {"pool": True}], ids=["direct", "pool"])
def test_an_idle_worker_is_two_processes_with_at_most_four_connections(
    project, eventually, options
):
    project.write(
        "shop/settings.py",
        f"""
        from tests.settings import *
        INSTALLED_APPS = [*INSTALLED_APPS, "shop"]
        DATABASES["default"]["OPTIONS"] |= {{"application_name": "idle worker", **{options}}}
        """,
    )
    project.write("shop/actors.py", "from django.db import connection; connection.cursor()")
    supervisor = project.worker()
    eventually(Worker.objects.exists, 30)

    def connections():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_stat_activity WHERE application_name = 'idle worker'")
            return cursor.rowcount

    # Every thread gets the time to connect, and the one that checks the database the time to end.
    time.sleep(1)
    eventually(lambda: 0 < connections() <= 4)
    assert len(supervisor.descendants()) == 1


@pytest.mark.databases("postgres")
def test_two_aliases_may_share_the_options_that_ask_for_a_pool(project):
    shared = "a = DATABASES['default']; a['OPTIONS']['pool'] = True; DATABASES['b'] = {**a}"
    project.write("shop/settings.py", f"{SETTINGS}\n{shared}")
    assert project.worker("--burst").wait() == 0
