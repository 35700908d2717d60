"""Start a child process, have it call functions, and end it with everything that it has started.

This one mechanism serves the supervisor's worker processes, and a worker process's own children,
which run tasks and rerun suspect messages. `Child` is the parent's end. The child's end is in
`child_main.py`.

A child is a fresh interpreter, because forking a process that has imported the project would break
the project's threads and sockets. The child runs the `actors_worker` command line again, so that
`manage.py` sets it up as it did the supervisor. `multiprocessing` would skip that set-up, and could
neither give the child a process group nor tie the child's life to its parent's.

Parent and child share three file descriptors:

    calls     carries a pickled function to the child, and its messages and result back
    notices   carries short messages to a child that is busy with a call
    lifeline  carries nothing. On Linux, the kernel kills the child's process group when the
              parent's end closes. That works even if the parent gets SIGKILL, and even if no Python
              code can run in the child
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from django_actors.worker.pipes import MessagePipe

if sys.platform == "linux":
    import fcntl
if TYPE_CHECKING:
    from django_actors.worker.child_main import Parent

#: The environment variable that gives a child its three file descriptors.
DESCRIPTORS_VARIABLE = "DJANGO_ACTORS_PARENT"
#: A child's first message, once it has loaded the project.
READY = "ready"
#: Seconds that a child may take to load the project, or to import a task.
LOAD_TIMEOUT = 300.0
#: Seconds that a child gets to exit by itself, which lets its exit handlers send their last data.
EXIT_TIMEOUT = 5.0
#: Seconds for which a list of a child's descendants serves to measure its memory. Making the list
#: reads every process of the host.
_DESCENDANTS_MAX_AGE = 0.5


class Launcher(NamedTuple):
    """How to start a child. The supervisor works this out, and hands it down to its children."""

    arguments: Sequence[str]
    folder: str
    environment: Mapping[str, str]


class ChildEnded(Exception):
    """The child process has exited, or has been killed."""


class Child:
    """A child process in a process group of its own. Only one thread may use it at a time."""

    def __init__(self, launcher: Launcher) -> None:
        calls, their_calls = socket.socketpair()
        notices, their_notices = socket.socketpair()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        self._calls, self._notices = MessagePipe(calls), MessagePipe(notices)
        with their_calls, their_notices, their_lifeline:
            descriptors = [end.fileno() for end in (their_calls, their_notices, their_lifeline)]
            self._process = subprocess.Popen(
                launcher.arguments,
                cwd=launcher.folder,
                env={**launcher.environment, DESCRIPTORS_VARIABLE: ",".join(map(str, descriptors))},
                pass_fds=descriptors,
                # In a new session, Ctrl-C does not reach the child, and a debugger can still read
                # from the terminal.
                start_new_session=True,
            )
            _kill_group_on_close(their_lifeline.fileno(), self._process.pid)
        self.pid = self._process.pid
        self.started_at = time.monotonic()
        #: The number of tasks or sends that the child has started. The child's user counts them.
        self.run_count = 0
        self._call_count = 0
        self._usage = psutil.Process(self.pid)
        self._descendants: set[psutil.Process] = set()
        self._descendants_listed_at = 0.0
        #: Set by `ask_to_exit`: the `time.monotonic()` from which `has_ended` kills the child.
        self._exit_by: float | None = None
        #: True once `kill` has run, as it also does after the child has exited by itself.
        self.is_dead = False

    # Talking to the child

    def call(self, function: Callable[["Parent"], object]) -> None:
        """Have the child call a picklable function. `receive` then gives what the call sends."""
        self._call_count += 1
        # If the child has died, `receive` says so.
        with suppress(ConnectionError):
            self._calls.send(function)

    def notify(self, notice: object) -> None:
        """Send a notice to the present call, which must already have sent a message."""
        with suppress(ConnectionError):
            self._notices.send((self._call_count, notice))

    def receive(self, timeout: float) -> Any:
        """Return the child's next message, or None after `timeout` seconds. Raise `ChildEnded`."""
        with suppress(EOFError):
            if (message := self._calls.receive(timeout)) is not None:
                return message
            # A process that the child has forked may keep the pipe open after the child's death.
            if self._process.poll() is None:
                return None
            # The child may have sent a last message just before it exited.
            if (message := self._calls.receive(0)) is not None:
                return message
        # An exiting interpreter may close the pipe a moment before its exit code is known.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        raise ChildEnded(self.how_it_ended)

    def fileno(self) -> int:
        """Return a descriptor that is readable when `receive` has something to return."""
        return self._calls.fileno()

    def memory(self) -> int:
        """Return the child's resident bytes."""
        return _resident_bytes(self._usage)

    def memory_over(self, limit: int) -> int | None:
        """Return the bytes of the child and all that it has started, if they exceed the limit."""
        if time.monotonic() > self._descendants_listed_at + _DESCENDANTS_MAX_AGE:
            self._list_descendants()
        own = self.memory()
        # Resident bytes are quick to read, but count the pages that a fork shares with its parent.
        if own + sum(map(_resident_bytes, self._descendants)) <= limit:
            return None
        total = own + sum(map(_unshared_bytes, self._descendants))
        return total if total > limit else None

    # Ending the child

    def ask_to_exit(self, seconds: float = EXIT_TIMEOUT) -> None:
        """Have an idle child exit. Call `has_ended` until it is true."""
        self._exit_by = time.monotonic() + seconds
        # Once the child has exited, nothing shows which processes were its descendants.
        self._list_descendants()
        self._calls.close()

    def has_ended(self) -> bool:
        """Return True if the child is gone. Kill one that was asked to exit and has not in time."""
        is_late = self._exit_by is not None and time.monotonic() > self._exit_by
        if self._process.poll() is None and not is_late:
            return False
        self.kill()
        return True

    def end(self, seconds: float) -> None:
        """Have an idle child exit, and wait for that. After `seconds`, kill it."""
        self.ask_to_exit(seconds)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()

    def kill(self) -> None:
        """Kill the child and all that it has started, and wait until the child is gone."""
        if self.is_dead:
            return
        self.is_dead = True
        # Some descendants may have left the process group. They are killed after the child, which
        # could otherwise see them die and record that as a failure of their work.
        self._list_descendants()
        # macOS raises `PermissionError` for a group that has only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for descendant in self._descendants:
            with suppress(psutil.Error):
                descendant.kill()
        self._process.wait()
        for end in self._calls, self._notices, self._lifeline:
            end.close()

    @property
    def how_it_ended(self) -> str:
        """Words that complete "The process ...", once the child has ended."""
        code = self._process.returncode
        if code >= 0:
            return f"exited with status {code}"
        if -code == signal.SIGKILL:
            return "was killed by SIGKILL, which may mean that memory ran out"
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return f"was killed by {name} ({signal.strsignal(-code)})"

    def _list_descendants(self) -> None:
        """Add the child's present descendants to those that are known and still run."""
        self._descendants_listed_at = time.monotonic()
        self._descendants = {each for each in self._descendants if each.is_running()}
        with suppress(psutil.Error):
            self._descendants.update(self._usage.children(recursive=True))


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _unshared_bytes(process: psutil.Process) -> int:
    """Return the bytes that only this process uses. macOS tells that only to root."""
    with suppress(psutil.Error):
        return process.memory_full_info().uss
    return _resident_bytes(process)


def _kill_group_on_close(read_end: int, group: int) -> None:
    """Have Linux send SIGKILL to a process group when the pipe's other end closes.

    Other systems cannot choose the signal. There, a thread in the child does the same.
    """
    if sys.platform == "linux":
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def reap_orphans(own_children: Sequence[Child]) -> None:
    """Collect the exit status of processes that this process has inherited as PID 1.

    Otherwise each would stay in the process table as a zombie.
    """
    own_ids = {child.pid for child in own_children}
    with suppress(ChildProcessError):
        # WNOWAIT only looks, which leaves the status of this process's own child to its `Child`.
        while sys.platform == "linux" and (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ):
            if ended.si_pid in own_ids:
                return
            os.waitpid(ended.si_pid, 0)
