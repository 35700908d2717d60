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

from django_actors.conf import MIB
from django_actors.db.connection_pools import close_connections_and_pools
from django_actors.sizes import in_mebibytes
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
#: Even with `--grace 0s`, a process gets these seconds to record that it is stopping, or to exit.
_SHORTEST_GRACE = 0.5
#: The bytes that a worker's threads and connections add to a process that has loaded the project.
#: Under a `--max-memory` that leaves less, each process would be replaced as soon as it started.
_ROOM_TO_WORK = 8 * MIB


class _Notice(NamedTuple):
    """Asks a worker process to finish its work and exit."""

    #: None if the whole worker is stopping. Otherwise a sentence on why this process is replaced.
    retirement_reason: str | None


class State(enum.Enum):
    #: It is loading the project.
    LOADING = enum.auto()
    #: It has been given its call, and has sent no heartbeat yet.
    STARTING = enum.auto()
    #: It takes new work.
    WORKING = enum.auto()
    #: It takes no new work, and exits when its running work has ended.
    FINISHING = enum.auto()
    ENDED = enum.auto()


def work_under_supervisor(build: WorkerFactory, launcher: Launcher, parent: Parent) -> WorkerResult:
    """Be a worker process. This is the one function of this module that runs in the child."""
    worker = build()
    # The main thread makes no query after loading the project.
    close_connections_and_pools()

    def on_notice(notice: _Notice) -> None:
        if notice.retirement_reason:
            worker.state.retire(notice.retirement_reason)
        else:
            worker.stop()

    parent.listen(on_notice)
    worker.state.signalled_at = lambda: parent.signalled_at
    return worker.run(launcher, on_heartbeat=parent.send)


class SupervisedProcess:
    """The supervisor's view of a worker process. All times are readings of `time.monotonic()`.

    Only `update` changes `state`, so the supervisor sees every change in one place.
    """

    def __init__(self, build: WorkerFactory, launcher: Launcher, max_memory: int | None) -> None:
        self.child = Child(launcher)
        self._work = partial(work_under_supervisor, build, launcher)
        self._max_memory = max_memory
        self.state = State.LOADING
        #: The worker's name, which its first heartbeat gives.
        self.name: str | None = None
        #: What the process said at its end. It stays None if the process dies or is killed.
        self.result: WorkerResult | None = None
        #: Sentences on what went wrong, once the process has failed, died or been killed.
        self.failure: str | None = None
        #: True once `stop` has been called, as in a deploy.
        self.is_told_to_stop = False
        self._has_got_stop_notice = False
        self._kill_at = math.inf
        self._heard_at, self._allowed_silence = time.monotonic(), LOAD_TIMEOUT

    @property
    def is_active(self) -> bool:
        """True while the process counts towards `--processes`: it takes new work, or soon will."""
        return self.state not in (State.FINISHING, State.ENDED)

    @property
    def has_started(self) -> bool:
        """True if the process has sent a heartbeat, unless it then refused all its databases."""
        return self.name is not None and not (self.result and self.result.could_not_start)

    def stop(self, grace: float) -> None:
        """Have the process finish its running work and exit. Kill it after `grace` seconds."""
        if not self.is_told_to_stop:
            self.is_told_to_stop, grace = True, max(grace, _SHORTEST_GRACE)
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def update(self) -> None:
        """Read the process's messages, and stop or kill it as needed. This never waits for it."""
        try:
            while self._is_talking and (message := self.child.receive(0)):
                self._handle(message)
        except ChildEnded as ending:
            self._kill(str(ending))
        if self._is_talking:
            self._enforce_limits()
        elif self.child.has_ended():
            self.state = State.ENDED

    @property
    def _is_talking(self) -> bool:
        return self.result is None and self.state is not State.ENDED

    def _handle(self, message: object) -> None:
        self._heard_at = time.monotonic()
        if message == READY:
            self._begin_work()
        elif isinstance(message, Heartbeat):
            self.name, self._allowed_silence = message.name, message.next_within
            if message.needs_replacement:
                self.state = State.FINISHING
            elif self.state is State.STARTING:
                self.state = State.WORKING
        elif isinstance(message, WorkerResult):
            self.result, self.failure = message, message.failure
            self.child.ask_to_exit(_EXIT_TIMEOUT_AFTER_FAILURE if message.failure else EXIT_TIMEOUT)

    def _begin_work(self) -> None:
        """Give a process that has loaded the project its call, unless it is too large already."""
        if self._max_memory and (used := self.child.memory()) + _ROOM_TO_WORK > self._max_memory:
            self._kill(
                f"uses {in_mebibytes(used)} before any work, so --max-memory of "
                f"{in_mebibytes(self._max_memory)} is too low"
            )
        elif not self.is_told_to_stop:
            self.state = State.STARTING
            self.child.call(self._work)

    def _enforce_limits(self) -> None:
        now, limit = time.monotonic(), self._max_memory
        if self.is_told_to_stop and self.state is State.LOADING:
            self._kill("was stopped before it had started")
        elif now >= self._kill_at:
            self._kill("still had running work when its time to stop was up, and was killed")
        elif now > self._heard_at + self._allowed_silence:
            self._kill(f"hung for {self._allowed_silence:.3g} s, and was killed")
        elif self.name is None:
            # A process listens for notices only from its first heartbeat on.
            return
        elif self.is_told_to_stop and not self._has_got_stop_notice:
            self._has_got_stop_notice = True
            self._ask_to_finish(None)
        elif self.state is State.WORKING and limit and (used := self.child.memory()) > limit:
            self._ask_to_finish(
                f"It uses {in_mebibytes(used)}, which is over --max-memory of "
                f"{in_mebibytes(limit)}."
            )

    def _ask_to_finish(self, retirement_reason: str | None) -> None:
        self.state = State.FINISHING
        self.child.notify(_Notice(retirement_reason))

    def _kill(self, cause: str) -> None:
        """End the process, and with it its children. `cause` completes "The process ..."."""
        self.child.kill()
        self.state, self.failure = State.ENDED, f"The process {cause}."
