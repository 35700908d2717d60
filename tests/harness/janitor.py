"""A process that cleans up a workspace whose owner died without doing so, even by SIGKILL.

Its input is a pipe from the owner, with a line for each process started. The kernel closes that
pipe however the owner ends.
"""

import contextlib
import shutil
import sys
import time

import psutil


def kill_tree(process):
    """SIGKILL a process and its descendants, and return once none of them runs."""
    # PostgreSQL's backends each leave the process group, so killpg would miss them.
    tree = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        # Stopped first, so that it cannot fork between the listing and the kill.
        process.suspend()
        tree += process.children(recursive=True)
    for member in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    _wait_for_exit(tree, timeout=10)


def end(process, quit_signal):
    """Kill a process, after giving it a moment to act on `quit_signal` if it has one."""
    if quit_signal:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(quit_signal)
        _wait_for_exit([process], timeout=5)
    kill_tree(process)


def _wait_for_exit(processes, timeout):
    # psutil.wait_procs would reap our own children, and Popen would then lose their exit codes.
    deadline = time.monotonic() + timeout
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def is_alive(process):
    """False once a `psutil.Process` has ended, even if no parent has collected its status."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_gone(pid):
    try:
        return not is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def main(folder):
    # A psutil.Process remembers when it began, so a process that later reuses the id is safe.
    started = []
    for line in sys.stdin:
        pid, quit_signal = map(int, line.split())
        with contextlib.suppress(psutil.NoSuchProcess):
            started.append((psutil.Process(pid), quit_signal))
    for process, quit_signal in reversed(started):
        end(process, quit_signal)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
