"""Kill and freeze the quick worker inside commits that several actors share.

`shared_commits.py` has that worker's load. A new worker process needs some seconds before it shares
a commit. So unlike the faults of `faults.py`, these are not waited for one by one. The pause point
stays armed while the other faults go on, and `poll` hits the process once it has paused.
"""

import time
from itertools import cycle

import psutil

from tests.chaos import config, coordination
from tests.chaos.coordination import IN_SHARED_COMMIT
from tests.chaos.fault_history import FREEZE, KILL
from tests.chaos.process_tree import WHOLE_TREE, WORKER_PROCESS
from tests.chaos.processes import Target

#: The kind and the scope of successive faults. The list repeats.
_FAULTS = [
    (KILL, WORKER_PROCESS),
    (FREEZE, WHOLE_TREE),
    (KILL, WHOLE_TREE),
    (FREEZE, WORKER_PROCESS),
]
#: The seconds of a freeze on SQLite. The frozen worker holds the only write lock there, so no other
#: worker could take over, however long the freeze.
_FREEZE_ON_SQLITE = 0.2
_SECONDS_BETWEEN_LOOKS = 0.05


class SharedCommitFaults:
    """Spreads the faults over the callers' work, and calls `record(label, target)` for each."""

    def __init__(self, options, programs, record):
        self.options, self.programs, self.record = options, programs, record
        self._freeze = _FREEZE_ON_SQLITE if options.database == "sqlite" else config.LONG_FREEZE
        self._faults, self._injected, self._next_look = cycle(_FAULTS), 0, 0
        #: The `Member` of the worker process for which the pause point has been armed, if any.
        self._awaited = None

    def are_done(self):
        return self._injected == self.options.shared_faults

    def poll(self):
        program = self.programs.running.get(config.QUICK_WORKER)
        if self.are_done() or not program or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if self._awaited is None:
            self._arm_if_due(program)
        elif not self._awaited.can_run_code():
            coordination.disarm(IN_SHARED_COMMIT)
            self._awaited = None
        elif _is_stopped(self._awaited.pid):
            coordination.disarm(IN_SHARED_COMMIT)
            self._hit(program, self._awaited)
            self._awaited = None

    def _arm_if_due(self, program):
        """Arm the pause point once the worker is at work, since that hurries the producer too."""
        due_at = self.options.messages * self._injected / (self.options.shared_faults + 1)
        is_away = program.is_killed or self.programs.is_frozen(program.name)
        if is_away or self.programs.progress.sent <= due_at:
            return
        for member in program.watch.worker_processes:
            # The log names a worker process once it has started.
            if f":{member.pid}:" in program.log():
                coordination.arm(IN_SHARED_COMMIT)
                self._awaited = member

    def _hit(self, program, paused):
        kind, scope = next(self._faults)
        target = Target(program, scope, program.pid if scope == WHOLE_TREE else paused.pid)
        if kind == KILL:
            self.programs.kill(target)
        else:
            self.programs.freeze(target, self._freeze)
        self._injected += 1
        self.record("faults inside a shared commit", target)


def _is_stopped(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
