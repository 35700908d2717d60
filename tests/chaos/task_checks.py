"""The chaos run's checks on the bad, quick and long tasks of `task_load.py`.

A *run* is one call of a task's function. A task's row lists its *failures*, each of which is either
a failed attempt or a *lost claim*: a claim that expired, and so counts as a crash. Every failure,
and every run that had to be repeated, needs a cause: the task's own misbehaviour, or a fault.
"""

import re
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from django_actors.models import Delivery
from tests.chaos import config, journal, task_load
from tests.chaos.fault_history import CUT, DEPLOY, KILL, UNREACHABLE
from tests.chaos.process_tree import CHILD, SUPERVISOR, WHOLE_TREE, Member

#: The seconds that a task gets after its time limit, before its process is killed.
_KILL_AFTER = 5
#: The most seconds from the time that a claim stores to the answer to its commit.
_LONGEST_COMMIT = 1
_KILLED = "ProcessDied: .*killed by SIGKILL"
_KILLED_AFTER_TIME_LIMIT = "TimeLimitExceeded: .*its process was killed"


class Ending(NamedTuple):
    status: str
    #: A pattern for the error of the one failed attempt.
    error: str
    #: The fewest seconds that the failed attempt takes.
    at_least: float = 0


#: How each bad task must end, by its function's name. Those with one attempt end dead.
_ENDINGS = {
    "ignore_the_time_limit": Ending(
        "success", _KILLED_AFTER_TIME_LIMIT, task_load.TIME_LIMIT + _KILL_AFTER
    ),
    "hold_the_interpreter_lock": Ending(
        "dead", _KILLED_AFTER_TIME_LIMIT, task_load.TIME_LIMIT + _KILL_AFTER
    ),
    "segfault": Ending("success", "ProcessDied: .*killed by SIGSEGV"),
    "get_killed": Ending("dead", _KILLED),
    "leak_memory": Ending("success", "ProcessDied: .*over its max_memory"),
}


class Run(NamedTuple):
    claim: int
    claimed_at: float
    #: The step that the run found saved, or 0.
    progress: int
    member: Member


class Failure(NamedTuple):
    error: str
    claimed_at: float
    at: float
    #: The id of the worker process that had the claim.
    worker_process: int

    @classmethod
    def of(cls, stored):
        times = (datetime.fromisoformat(stored[name]).timestamp() for name in ("started_at", "at"))
        # A worker's name is "HOST:PID:RANDOM".
        return cls(stored["error"], *times, int(stored["by"].split(":")[-2]))

    @property
    def is_lost_claim(self):
        return self.error.startswith("Its claim expired")


class TaskEvidence:
    """What the producer enqueued, what the tasks journalled, and the stored rows, all by key."""

    def __init__(self):
        #: The name of each task's function.
        self.planned = {r["key"]: r["task"] for r in journal.read(config.TASK_PRODUCER)}
        rows = Delivery.objects.filter(channel=config.TASK_CHANNEL)
        self.rows = {row.idempotency_key: row for row in rows}
        #: Each `Run` in the order of the claims, and the last step that each claim saved.
        self.runs, self.saved = defaultdict(list), defaultdict(dict)
        for record in sorted(journal.read(task_load.RUNS), key=lambda record: record["claim"]):
            key, claim = record["key"], record["claim"]
            if record["event"] == "saved":
                self.saved[key][claim] = record["step"]
            else:
                member = Member(*record["member"])
                self.runs[key].append(
                    Run(claim, record["claimed_at"], record["progress"] or 0, member)
                )

    def keys(self, *prefixes):
        """Return the keys of the stored tasks of some kinds: "bad", "quick" or "long"."""
        return [key for key in self.planned if key.startswith(prefixes) and key in self.rows]

    def failures(self, key):
        return [Failure.of(stored) for stored in self.rows[key].failures or ()]

    def failed_attempts(self, key):
        return [failure for failure in self.failures(key) if not failure.is_lost_claim]

    def cut_short(self):
        """Yield the key, and both runs, wherever one run of an innocent task followed another."""
        for key in self.keys("quick", "long"):
            yield from ((key, *pair) for pair in pairwise(self.runs[key]))

    def cut_short_by_deploys(self, faults):
        return sum(
            any(
                deploy.tree == run.member.tree
                for deploy in faults.between(run.claimed_at, next_run.claimed_at, DEPLOY)
            )
            for _, run, next_run in self.cut_short()
        )


def bad_tasks_fail_one_attempt_for_their_cause(evidence):
    found = evidence.tasks
    for key in found.keys("bad"):
        row, ending = found.rows[key], _ENDINGS[found.planned[key]]
        name, failed = f"{key} ({found.planned[key]})", found.failed_attempts(key)
        if (row.status, row.attempts) != (ending.status, 2 if ending.status == "success" else 1):
            yield f"{name} is {row.status} after {row.attempts} attempts: {failed}."
        elif len(failed) != 1 or not re.search(ending.error, failed[0].error):
            yield f"{name} did not fail once with {ending.error!r}: {failed}."
        elif (seconds := failed[0].at - failed[0].claimed_at) < ending.at_least:
            yield f"{name} was killed after only {seconds:.1f} s."


def innocent_tasks_pay_only_for_faults(evidence):
    """Check that no innocent task failed or ran again, unless a fault hit that very run."""
    found, killed_runs = evidence.tasks, Counter()
    for key in found.planned.keys() - found.rows.keys():
        yield f"{key} was enqueued, and has no row."
    for key, run, next_run in found.cut_short():
        kills = evidence.faults.between(run.claimed_at, next_run.claimed_at, KILL)
        ending = evidence.ending_of(run.member.worker_process, run.claimed_at)
        lost_claims = [failure for failure in found.failures(key) if failure.is_lost_claim]
        # Other checks ask why a worker process ended, and why a claim was lost.
        has_lost_claim = any(failure.claimed_at == run.claimed_at for failure in lost_claims)
        if any(kill.scope == CHILD and kill.hit(run.member) for kill in kills):
            killed_runs[key] += 1
        elif ending.seen_at > next_run.claimed_at and not has_lost_claim:
            yield f"{key} ran again, though no fault had hit its run in {run.member}."
    for key in found.keys("quick", "long"):
        row, failed = found.rows[key], found.failed_attempts(key)
        # Only the kill of its own child may cost a task an attempt.
        by_kills = [each for each in failed if re.search(_KILLED, each.error)][: killed_runs[key]]
        if (row.status, row.attempts, failed) != ("success", len(by_kills) + 1, by_kills):
            yield f"{key} is {row.status} after {row.attempts} attempts: {failed}."
        if not found.runs[key]:
            yield f"{key} never ran."


def only_a_crash_counts_as_one(evidence):
    """Check that no task lost a claim to a deploy, to a bad task, or with no cause at all."""
    for key in evidence.tasks.rows:
        for failure in evidence.tasks.failures(key):
            ending = evidence.ending_of(failure.worker_process, failure.claimed_at)
            if failure.is_lost_claim and not _had_to_expire(evidence.faults, failure, ending):
                yield f"{key} counts a crash of {ending.member}, and no fault explains that."


def _had_to_expire(faults, failure, ending):
    """Return whether faults left nobody to extend the claim, or to give it back."""
    member = ending.member

    def hit_the_tree(kind):
        during_the_claim = faults.between(failure.claimed_at, failure.at, kind)
        return [fault.scope for fault in during_the_claim if fault.tree == member.tree]

    if hit_the_tree(DEPLOY):
        return False
    return bool(
        {SUPERVISOR, WHOLE_TREE}.intersection(hit_the_tree(KILL))
        or faults.kept_from_extending(
            member._replace(role=CHILD, pid=None), config.TASK_CLAIM_TTL, failure.at
        )
        # The supervisor could not free the claims of its dead worker process.
        or (ending.seen_at < failure.at and faults.between(ending.seen_at, failure.at, UNREACHABLE))
        # A worker knows nothing of a claim if its connection broke during the commit.
        or faults.between(
            failure.claimed_at, failure.claimed_at + _LONGEST_COMMIT, CUT, UNREACHABLE
        )
    )


def long_tasks_resume_where_they_were(evidence):
    """Check that each run found the last step that was saved, and that no stale run saved more."""
    found = evidence.tasks
    for key in found.keys("long"):
        known = 0
        for run in found.runs[key]:
            # The run before may have been killed between a save and the journal's record of it.
            if not known <= run.progress <= known + 1:
                yield f"{key} had saved step {known}, and claim {run.claim} found {run.progress}."
            known = found.saved[key].get(run.claim, run.progress)
        if (stored := found.rows[key].progress) != known:
            yield f"{key} saved step {known} last, and its row has {stored}."


CHECKS = [
    bad_tasks_fail_one_attempt_for_their_cause,
    innocent_tasks_pay_only_for_faults,
    only_a_crash_counts_as_one,
    long_tasks_resume_where_they_were,
]
