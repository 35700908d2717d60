import threading

import pytest

from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ProcessState, ThreadGroup

pytestmark = pytest.mark.databases("sqlite")


def test_two_threads_may_have_equal_jobs_at_once(eventually):
    group, both, ended = (
        ThreadGroup("default", "worker", ProcessState(burst=False)),
        threading.Barrier(3, timeout=15),
        [],
    )
    options = {"size": 2, "max_prefetch": 0, "idle_seconds": 1}
    pool = Pool(group, "test", lambda job: both.wait(), **options, on_idle=lambda: ended.append(1))

    pool.add(["same", "same"])
    eventually(lambda: both.n_waiting == 2)
    held = pool.jobs()
    both.wait()
    eventually(lambda: len(ended) == 2 or group.failure)
    pool.close()

    assert (held, group.failure) == (["same", "same"], None)


@pytest.mark.parametrize("may_start", [True, False])
def test_only_jobs_that_ran_make_room_for_more(eventually, may_start):
    group, ran = ThreadGroup("default", "worker", ProcessState(burst=False)), []
    options = {"size": 1, "max_prefetch": 50, "idle_seconds": 1, "on_idle": lambda: None}
    pool = Pool(group, "test", ran.append, **options, may_start=lambda job: may_start)

    pool.add(["job"] * 20)
    eventually(lambda: not len(pool))
    pool.close()

    assert (bool(ran), pool.free_slots(is_behind=True) > 1) == (may_start, may_start)
