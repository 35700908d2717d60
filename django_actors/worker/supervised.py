"""One worker process under a supervisor: what the two tell each other, and each one's side of that.

The supervisor (`supervisor.py`) holds a `SupervisedProcess`. The worker process is a child
(`children.py`) that is given a single call, `work_under_supervisor`, for its whole life.
That call sends a `Heartbeat` about twice a second, and at the end returns a `WorkerResult`.
"""

import enum
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from django_actors.worker.child_main import Parent
from django_actors.worker.children import (
    EXIT_TIMEOUT,
    LOAD_TIMEOUT,
    READY,
    Child,
    ChildEnded,
    Launcher,
)
from django_actors.worker.process import Heartbeat, WorkerProcess, WorkerResult

#: Builds the worker inside the new process. It must be picklable.
WorkerFactory = Callable[[], WorkerProcess]

#: Seconds that a failed process gets to exit. A stuck thread may keep it from exiting by itself.
_EXIT_TIMEOUT_AFTER_FAILURE = 1.0


class _Notice(NamedTuple):
    """Asks a worker process to finish its work and exit."""

    #: None if the whole worker is stopping. Otherwise a sentence on why this process is replaced.
    retirement_reason: str | None


class State(enum.Enum):
    #: It is loading the project.
    STARTING = enum.auto()
    #: It takes new work.
    WORKING = enum.auto()
    #: It takes no new work, and exits when its running work has ended.
    FINISHING = enum.auto()
    ENDED = enum.auto()


def work_under_supervisor(build: WorkerFactory, launcher: Launcher, parent: Parent) -> WorkerResult:
    """Be a worker process. This is the one function of this module that runs in the child."""
    worker = build()

    def on_notice(notice: _Notice) -> None:
        if notice.retirement_reason:
            worker.state.retire(notice.retirement_reason)
        else:
            worker.stop()

    parent.listen(on_notice)
    worker.state.signalled_at = lambda: parent.signalled_at
    return worker.run(launcher, on_heartbeat=parent.send)


class SupervisedProcess:
    """The supervisor's view of a worker process. All times are readings of `time.monotonic()`."""

    def __init__(self, build: WorkerFactory, launcher: Launcher) -> None:
        self.child = Child(launcher)
        self._work = partial(work_under_supervisor, build, launcher)
        self.state = State.STARTING
        #: The worker's name, which its first heartbeat gives.
        self.name: str | None = None
        #: What the process said at its end. It stays None if the process dies or is killed.
        self.result: WorkerResult | None = None
        #: If the process died or was killed: words that complete "The process ...".
        self.cause_of_death: str | None = None
        #: True once `stop` has been called, as in a deploy.
        self.is_told_to_stop = False
        self.finishing_since = math.inf
        self._has_been_called = False
        self._heard_at, self._allowed_silence = time.monotonic(), LOAD_TIMEOUT
        self._pending_notices: list[_Notice] = []

    def stop(self) -> None:
        """Have the process finish its running work and exit, because the whole worker stops."""
        if not self.is_told_to_stop:
            self.is_told_to_stop = True
            self._finish(_Notice(None))

    def retire(self, reason: str) -> None:
        """Have the process finish its running work and exit, so that another can replace it."""
        self._finish(_Notice(reason))

    def kill(self, cause: str) -> None:
        """End the process at once. Its own children end with it."""
        self.child.kill()
        self.state, self.cause_of_death = State.ENDED, cause

    def update(self) -> None:
        """Read the process's messages, and notice if it has ended or hangs. This never waits."""
        if self.state is State.ENDED:
            return
        try:
            while self.result is None and (message := self.child.receive(0)):
                self._handle(message)
        except ChildEnded as ending:
            self.state, self.cause_of_death = State.ENDED, str(ending)
            return
        if self.result:
            if self.child.has_ended():
                self.state = State.ENDED
        elif time.monotonic() > self._heard_at + self._allowed_silence:
            self.kill(f"hung for {self._allowed_silence:.3g} s, and was killed")
        # A process listens for notices only from its first heartbeat on.
        while self._pending_notices and self.name and self.state is not State.ENDED:
            self.child.notify(self._pending_notices.pop(0))

    def _handle(self, message: object) -> None:
        self._heard_at = time.monotonic()
        if message == READY:
            self._has_been_called = True
            self.child.call(self._work)
        elif isinstance(message, Heartbeat):
            self.name, self._allowed_silence = message.name, message.next_within
            if message.needs_replacement:
                self._mark_finishing()
            elif self.state is State.STARTING:
                self.state = State.WORKING
        elif isinstance(message, WorkerResult):
            self.result = message
            self.child.ask_to_exit(_EXIT_TIMEOUT_AFTER_FAILURE if message.failure else EXIT_TIMEOUT)

    def _finish(self, notice: _Notice) -> None:
        if self._has_been_called:
            self._mark_finishing()
            self._pending_notices.append(notice)
            self.update()
        else:
            self.kill("was stopped before it had started")

    def _mark_finishing(self) -> None:
        if self.state is not State.ENDED:
            self.state = State.FINISHING
            self.finishing_since = min(self.finishing_since, time.monotonic())
