import multiprocessing
import os
import signal
import time
from pathlib import Path

from django_actors import Actor, operation, outbox


def start_and_end_children():
    forking = multiprocessing.get_context("fork")
    with forking.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    children = [forking.Process(target=time.sleep, args=[600]) for _ in range(3)]
    for child in children:
        child.start()
        child.terminate()
        child.join()
        # `start()` in another thread may have reaped this child, and not yet stored its exit code.
        while child.exitcode is None:
            time.sleep(0.01)
    return [child.exitcode for child in children]


class Parent(Actor):
    actor_type = "stacks.Parent"

    @operation
    def breed(self, crash_once: str = "") -> list[int]:
        if crash_once and not Path(crash_once).exists():
            Path(crash_once).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return start_and_end_children()


@outbox.channel("stacks.breed")
def breed(delivery):
    return start_and_end_children()
