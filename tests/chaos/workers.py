"""The chaos run's workers: their command lines, and the checks on how their processes end.

`processes.py` starts each worker, and has a `TreeWatch` follow it until its supervisor has exited.
The watch only journals what it sees. `process_tree.py` says what a tree is.
"""

import json
import os
import re
import signal
import sys
import time
from typing import NamedTuple

from django.db import connection

from tests.chaos import config, journal, process_tree
from tests.chaos.fault_history import CUT, DEPLOY, FREEZE, KILL, UNREACHABLE
from tests.chaos.process_tree import WORKER_PROCESS, Member
from tests.harness import environment
from tests.harness.workspace import PROJECT_ROOT

_JOURNAL = "endings"
_SECONDS_BETWEEN_LOOKS = 0.1
#: The seconds in which a supervisor's death must have reached the last of its descendants.
_DYING_SECONDS = 2
#: What a worker's log says when a worker process ends itself, because a turn or a query has taken
#: too long. `faulthandler` writes the last of these.
_TIMED_OUT = re.compile(r"TURN_TIMEOUT|got no answer|Timeout \(0:")
#: What the log says when a supervisor has killed a worker process that sent no heartbeat.
_HUNG = re.compile(r"hung for")
_COULD_NOT_START = re.compile(r"could not start")
_NO_DATABASE = re.compile(r"OperationalError|InterfaceError|database")


def process_count(name):
    return 2 if name in config.WITH_TWO_PROCESSES and connection.vendor != "sqlite" else 1


def become_supervisor(name, tree):
    """Replace this forked process by a worker's command."""
    overrides = environment.overrides()
    own = {"CHAOS_WORKER": name, "CHAOS_TREE": tree, "CHAOS_SUPERVISOR_PID": os.getpid()}
    overrides["settings"] |= own
    # With one thread, more of the quick worker's actors are queued together, and so share a commit.
    threads = 1 if name == config.QUICK_WORKER else config.WORKER_THREADS
    options = [f"--processes={process_count(name)}", f"--threads={threads}"]
    if name in config.TASK_WORKERS:
        overrides["actors"]["CLAIM_TTL"] = config.TASK_CLAIM_TTL
        options += ["--only=deliveries", f"--channel={config.TASK_CHANNEL}"]
    elif name == config.QUICK_WORKER:
        options += ["--only=messages", f"--type={config.QUICK_TYPE}"]
    else:
        options += [f"--exclude-channel={config.TASK_CHANNEL}"]
    if name == config.STEADY_WORKER:
        # This worker is measured throughout, so a slow machine must not make it stop itself.
        overrides["actors"]["TURN_TIMEOUT"] = 60
    os.environ[environment.OVERRIDES] = json.dumps(overrides)
    # Without cached bytecode, each of the many processes would compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.chdir(PROJECT_ROOT)
    command = [sys.executable, "-m", "tests.chaos.manage", "actors_worker", *options]
    os.execv(sys.executable, command)


class TreeWatch:
    """Journals the end of each worker process of a tree, and what outlives the supervisor."""

    def __init__(self, tree):
        self.tree = tree
        self.started_at = time.time()
        #: When each living worker process was last seen, as a Unix time, by its `Member`.
        self.worker_processes = {}
        self._ended = set()
        self._next_look = 0
        self._supervisor_ended_at = None

    def look(self, *, is_stopping, at_once=False):
        """Note which worker processes have started or ended. `is_stopping` means they should."""
        if time.monotonic() < self._next_look and not at_once:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        for member in process_tree.members_of(self.tree):
            if member.role != WORKER_PROCESS or member in self._ended:
                continue
            now = time.time()
            if member.can_run_code():
                self.worker_processes[member] = now
                continue
            self._ended.add(member)
            seen_at = self.worker_processes.pop(member, member.started)
            fields = {"member": member, "seen_at": seen_at, "is_expected": is_stopping}
            journal.write(_JOURNAL, "worker process", gone_at=now, **fields)

    def supervisor_has_ended(self, code, log_range, *, is_expected):
        self._supervisor_ended_at = time.monotonic()
        fields = {"code": code, "log_range": log_range, "is_expected": is_expected}
        period = self.started_at, time.time()
        journal.write(_JOURNAL, "supervisor", tree=self.tree, period=period, **fields)

    def has_no_survivors(self):
        """After the supervisor's end: return True once nothing of the tree is left.

        A process that is still there after `_DYING_SECONDS` is journalled, and killed.
        """
        is_late = time.monotonic() > self._supervisor_ended_at + _DYING_SECONDS
        self.look(is_stopping=True, at_once=True)
        survivors = [each for each in process_tree.members_of(self.tree) if each.can_run_code()]
        for member in survivors if is_late else ():
            journal.write(_JOURNAL, "survivor", member=member)
            process_tree.send_signal(member.pid, signal.SIGKILL)
        return not survivors


# The checks


class ProcessEnding(NamedTuple):
    """The end of a worker process, which came between the two Unix times."""

    member: Member
    seen_at: float
    gone_at: float
    #: True if its supervisor had been killed, or told to stop.
    is_expected: bool


def process_endings():
    return [
        ProcessEnding(Member(*r["member"]), r["seen_at"], r["gone_at"], r["is_expected"])
        for r in journal.read(_JOURNAL, "worker process")
    ]


def no_process_outlives_its_supervisor(evidence):
    for record in journal.read(_JOURNAL, "survivor"):
        yield f"{Member(*record['member'])} was alive {_DYING_SECONDS} s after its supervisor."


def explain_endings(evidence):
    """Return figures on why workers' processes ended, and a sentence for each unexplained end."""
    figures = {"worker processes that timed out": 0, "  of which never frozen": 0}
    figures["worker processes killed as hung"] = 0
    unexplained, logs, never_started = [], {}, set()
    for record in journal.read(_JOURNAL, "supervisor"):
        tree, code = record["tree"], record["code"]
        log = logs[tree] = journal.read_log(tree.partition(".")[0], *record["log_range"])
        if _could_not_start(evidence.faults, record, log):
            never_started.add(tree)
        elif not record["is_expected"]:
            unexplained.append(f"{tree}'s supervisor exited with {code}: ...{log[-1500:]}")
    for member, seen_at, gone_at, is_expected in evidence.process_endings:
        faults = evidence.faults.between(member.started - 1, gone_at, KILL, FREEZE, DEPLOY)
        kinds = {fault.kind for fault in faults if fault.hit(member)}
        if is_expected or KILL in kinds or member.tree in never_started:
            continue
        log = logs.get(member.tree, "")
        cause = "".join(re.findall(rf":{member.pid}:\w+ has ended\. (.*)", log))
        if not cause or "exited with status 1" in cause:
            # Only the process itself has logged why, or the supervisor was killed before it could.
            cause = "".join(re.findall(r"Timeout \(0:|is winding down.*", log))
        # On a slow machine a turn can overrun with no fault. A task worker runs no turns.
        may_time_out = member.tree.partition(".")[0] in config.TURN_TARGETS or FREEZE in kinds
        if FREEZE in kinds and _HUNG.search(cause):
            figures["worker processes killed as hung"] += 1
        elif may_time_out and _TIMED_OUT.search(cause):
            figures["worker processes that timed out"] += 1
            figures["  of which never frozen"] += FREEZE not in kinds
        else:
            lived = seen_at - member.started
            unexplained.append(f"{member} ended after {lived:.0f} s: {cause or log[-1500:]}")
    return figures, unexplained


def _could_not_start(faults, record, log):
    """Return whether a fault explains that a supervisor gave up before it had started any work."""
    if record["code"] != 1 or re.search(r"^Worker \S+ started", log, re.MULTILINE):
        return False
    if any(kill.tree == record["tree"] for kill in faults.between(*record["period"], KILL)):
        return bool(_COULD_NOT_START.search(log))
    return bool(faults.between(*record["period"], UNREACHABLE, CUT) and _NO_DATABASE.search(log))
