import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from django.db import connections

from django_actors.db.connection_state import close_old_connections

T = TypeVar("T")

_LONGEST_IDLE = 1.5


class ThreadPool(Executor):
    """A few threads. Unlike in a `ThreadPoolExecutor`, an idle one disconnects and ends."""

    def __init__(self, name: str, most: int) -> None:
        self.name, self.most = name, most
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append((future, partial(work, *args, **kwargs)))
            self._changed.notify()
            if len(self._jobs) > self._idle and self._threads < self.most:
                threading.Thread(target=self._work, name=self.name, daemon=True).start()
                self._threads += 1
        return future

    def _work(self) -> None:
        try:
            while self._run_next():
                pass
        finally:
            connections.close_all()

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            has_job = self._changed.wait_for(lambda: self._jobs, _LONGEST_IDLE)
            self._idle -= 1
            if not has_job:
                self._threads -= 1
                return False
            future, work = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                try:
                    result = work()
                finally:
                    close_old_connections()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True
