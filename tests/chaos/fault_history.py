"""What the chaos run's faults hit and when, for the checks that allow something after a fault.

`processes.py` and `faults.py` write the history during the run, and the checks ask `FaultHistory`.
All times here are Unix timestamps, because the checks compare them with the times of claims.
"""

import time
from contextlib import contextmanager
from typing import NamedTuple

from tests.chaos import journal
from tests.chaos.process_tree import WHOLE_TREE

_JOURNAL = "fault-history"

# The kinds of fault that hit a worker. A deploy is a SIGTERM, and then a SIGKILL.
KILL, FREEZE, DEPLOY = "kill", "freeze", "deploy"
#: A time in which a worker may have been unable to write to the database.
UNREACHABLE = "unreachable"
#: Some connections were ended, and could be opened again at once.
CUT = "cut"

#: The seconds that a worker's loop may need to get round to extending its claims.
_STEP_SECONDS = 0.5
#: The longest pause between a worker's attempts to reconnect.
_RECONNECT_SECONDS = 0.5


class Fault(NamedTuple):
    kind: str
    since: float
    until: float
    #: For a fault that hits a worker: the name of its tree, and the role that was hit or
    #: `WHOLE_TREE`. `pid` is the process that was hit, or the supervisor for the whole tree.
    tree: str | None = None
    scope: str | None = None
    pid: int | None = None

    def hit(self, member):
        """Return whether the fault's own signal reached this process."""
        return self.tree == member.tree and (self.scope == WHOLE_TREE or self.pid == member.pid)


def record(kind, since, **target):
    """Record a fault that began at `since`, and has just ended."""
    journal.write(_JOURNAL, kind, fault=Fault(kind, since, time.time(), **target))


@contextmanager
def recording(kind, **target):
    """Record a fault that lasts as long as the block."""
    since = time.time()
    yield
    record(kind, since, **target)


class FaultHistory:
    def __init__(self, faults):
        self.faults = sorted(faults, key=lambda fault: fault.since)

    @classmethod
    def read(cls):
        return cls(Fault(*record["fault"]) for record in journal.read(_JOURNAL))

    def between(self, since, until, *kinds):
        """Return the faults of these kinds that were going on at any time in the period."""
        of_kinds = (fault for fault in self.faults if fault.kind in kinds)
        return [fault for fault in of_kinds if fault.since <= until and fault.until >= since]

    def kept_from_extending(self, member, ttl, taken_over_at):
        """Return whether faults explain that a living process's claim had expired at that time.

        A worker extends a claim when a third of the claim's `ttl` has passed. So the process must
        have been frozen, or cut off from the database, for all of the last two thirds. The freeze
        must have hit the host, or the very worker process that ran the code. If only a supervisor
        or a child is frozen, the claim is still extended. If only the worker process is, its
        supervisor must kill its children in time.
        """
        covered_until = taken_over_at - ttl * 2 / 3 + _STEP_SECONDS
        for fault in self.faults:
            holds_the_claim = fault.scope == WHOLE_TREE or fault.pid == member.worker_process
            if fault.kind == UNREACHABLE:
                back_at = fault.until + _RECONNECT_SECONDS + _STEP_SECONDS
            elif fault.kind == FREEZE and fault.hit(member) and holds_the_claim:
                back_at = fault.until + _STEP_SECONDS
            else:
                continue
            if fault.since <= covered_until:
                covered_until = max(covered_until, back_at)
        return covered_until >= taken_over_at
