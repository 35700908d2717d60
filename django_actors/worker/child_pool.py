"""A worker process's pool of child processes for one kind of work.

A thread borrows a child, has it run one task, send or suspect message, and gives it back. Children
start on demand, are reused, and end when they have been idle for some time. All times are readings
of `time.monotonic()`.
"""

import threading
import time
from collections.abc import Callable
from functools import cache

from django_actors.logs import worker_logger as logger
from django_actors.timing.backoff import backoff
from django_actors.worker.children import LOAD_TIMEOUT, Child, ChildEnded, Launcher
from django_actors.worker.cores import usable_cores

#: Seconds between checks of whether a starting child is ready.
_START_CHECK_INTERVAL = 0.005
#: The seconds after a failed start in which no child is started double from 1 up to this value.
_LONGEST_START_WAIT = 15.0

#: All the pools of this process, which creates them before it starts any thread.
_pools: "list[ChildPool]" = []
#: Counting the cores reads several files, and a process has a pool for each channel.
_cores = cache(usable_cores)


class CannotStart(Exception):
    """No child process can be started at present. The text says why."""


class ChildPool:
    """Up to `size` child processes. Any thread may call the methods."""

    def __init__(self, launcher: Launcher, size: int, idle_seconds: float) -> None:
        self._launcher, self._size, self._idle_seconds = launcher, size, idle_seconds
        _pools.append(self)
        #: Guards every attribute below, and wakes the threads that wait for a child.
        self._changed = threading.Condition()
        self._starting: list[Child] = []
        #: Each idle child, and since when it is idle. The last is used first, so that the children
        #: which are not needed grow old.
        self._idle: list[tuple[Child, float]] = []
        self._lent: set[Child] = set()
        self._exiting: list[Child] = []
        self._waiting_threads = 0
        self._failed_starts = 0
        self._start_failure, self._no_start_before = "", 0.0

    def __len__(self) -> int:
        """Return the number of child processes."""
        return len(self._starting) + len(self._idle) + len(self._lent) + len(self._exiting)

    @property
    def is_in_use(self) -> bool:
        """True if a thread has a child, or is about to get one."""
        return bool(self._lent or self._waiting_threads)

    @property
    def has_idle_child(self) -> bool:
        return bool(self._idle)

    @property
    def has_room(self) -> bool:
        """True if `borrow` would not have to wait for another thread to give a child back."""
        return len(self._lent) + self._waiting_threads < self._size

    def borrow(self, should_give_up: Callable[[], bool]) -> Child | None:
        """Return the first child that is free, whether that is a new one or not.

        Return None if none is idle and `should_give_up()` is true. Raise `CannotStart`.
        """
        with self._changed:
            self._waiting_threads += 1
            try:
                while not (child := self._take_idle()):
                    if should_give_up():
                        return None
                    self._start_if_needed()
                    self._changed.wait(_START_CHECK_INTERVAL if self._starting else 0.05)
                    self._check_children()
            finally:
                self._waiting_threads -= 1
            self._lent.add(child)
            return child

    def give_back(self, child: Child, *, is_reusable: bool) -> None:
        """Take back a child that has finished its call, or is dead."""
        with self._changed:
            self._lent.discard(child)
            if is_reusable:
                self._idle.append((child, time.monotonic()))
            else:
                self._end(child)
            self._changed.notify()

    def end_idle_children(self) -> None:
        """End the children that have been idle for long enough. Call this regularly."""
        with self._changed:
            self._check_children()
            cutoff = time.monotonic() - self._idle_seconds
            while self._idle and self._idle[0][1] <= cutoff:
                self._end(self._idle.pop(0)[0])

    def close(self) -> None:
        """Kill the starting children, and ask the idle ones to exit. Busy ones are left alone."""
        with self._changed:
            self._size = self._idle_seconds = 0
            while self._starting:
                self._starting.pop().kill()
            # A thread may still be using a lent child, whose process ends with this process.
            self._lent.clear()
        self.end_idle_children()

    def _take_idle(self) -> Child | None:
        while self._idle:
            child, _ = self._idle.pop()
            # The system may have killed the child meanwhile, which must fail nobody's work.
            if not child.has_ended():
                return child
        return None

    def _end(self, child: Child) -> None:
        child.ask_to_exit()
        self._exiting.append(child)

    def _start_if_needed(self) -> None:
        if time.monotonic() < self._no_start_before:
            if not self._lent:
                raise CannotStart(self._start_failure)
            return
        # Loading a project keeps a core busy. So a pool that is already starting a child starts
        # another only if the process has a core to spare.
        has_core = not self._starting or sum(len(pool._starting) for pool in _pools) < _cores()
        if has_core and len(self._starting) < self._waiting_threads and len(self) < self._size:
            try:
                self._starting.append(Child(self._launcher))
            except OSError as error:
                self._record_failed_start(f"A child process could not be started: {error}")

    def _check_children(self) -> None:
        """Note which starting children are ready or have failed, and which have exited."""
        self._exiting = [child for child in self._exiting if not child.has_ended()]
        for child in self._starting.copy():
            try:
                if child.receive(0):
                    self._idle.append((child, time.monotonic()))
                    self._failed_starts = 0
                elif time.monotonic() < child.started_at + LOAD_TIMEOUT:
                    continue
                else:
                    child.kill()
                    self._record_failed_start("A child process hung while it loaded the project.")
            except ChildEnded as ending:
                self._record_failed_start(f"A child process {ending} while it loaded the project.")
            self._starting.remove(child)

    def _record_failed_start(self, failure: str) -> None:
        logger.error("%s Its work waits, and spends no attempt.", failure)
        self._failed_starts += 1
        self._start_failure = failure
        wait = backoff(self._failed_starts, 1, _LONGEST_START_WAIT)
        self._no_start_before = time.monotonic() + wait
