"""The main loop of the chaos run: spread the faults over the callers' work, and then wind down.

This runs in the parent process. Whenever it waits, it goes through `FaultInjector._tick`, so that
frozen processes are resumed and killed programs are restarted on time. `coordination.py` explains
the pause points, at which some kills and freezes hit, and `process_tree.py` the parts of a worker.
"""

import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import psutil
from django.db import connection

from django_actors.models import Worker
from tests.chaos import (
    config,
    coordination,
    fault_history,
    journal,
    overlaps,
    probes,
    process_tree,
    queries,
    workers,
)
from tests.chaos.cluster_faults import cluster_faults_for
from tests.chaos.coordination import (
    COMMITTED,
    IN_CAPPED_SEND,
    IN_LONG_TASK,
    IN_TURN,
    SCHEDULING,
    SENT,
)
from tests.chaos.fault_history import CUT, DEPLOY, FREEZE, KILL, UNREACHABLE
from tests.chaos.process_tree import CHILD, SUPERVISOR, WHOLE_TREE, WORKER_PROCESS
from tests.chaos.processes import Target
from tests.chaos.queries import retrying, unfinished
from tests.chaos.resources import ResourceMonitor
from tests.chaos.shared_commit_faults import SharedCommitFaults

#: The run is given up when nothing has moved for this many seconds.
STALL_SECONDS = 90
#: The seconds to wait for a process to reach an armed pause point, before any one is chosen.
_PAUSE_POINT_TIMEOUT = 1.5
#: Recovery from the last fault has begun within this many seconds.
_RECOVERY_SECONDS = 2
#: The most seconds for which a task worker stays frozen, if no other worker starts its task.
_TAKEOVER_TIMEOUT = 20

#: In place of a pause point: hit a random program, wherever it happens to be.
ANYWHERE = None
#: Where successive kills hit. This list and the next three repeat.
_KILL_POINTS = [COMMITTED, IN_TURN, ANYWHERE, SENT, IN_CAPPED_SEND, SCHEDULING, ANYWHERE, ANYWHERE]
#: What successive kills of the bank's workers hit.
_KILL_SCOPES = [WORKER_PROCESS, SUPERVISOR, WHOLE_TREE]
#: Where successive freezes hit, what they hit if that is in a worker, and whether each outlasts the
#: time-outs of turns and claims.
_FREEZES = [
    (SENT, WHOLE_TREE, True),
    (IN_TURN, WORKER_PROCESS, True),
    (ANYWHERE, WHOLE_TREE, False),
    (ANYWHERE, SUPERVISOR, True),
    (IN_CAPPED_SEND, WORKER_PROCESS, True),
    (SCHEDULING, WHOLE_TREE, True),
    (ANYWHERE, WORKER_PROCESS, False),
    (SENT, WORKER_PROCESS, True),
    (ANYWHERE, WHOLE_TREE, True),
]
#: What happens to a task worker while it runs a long task. Each freeze outlasts the task's claim.
_TASK_FAULTS = [
    (KILL, SUPERVISOR),
    (KILL, CHILD),
    (FREEZE, WHOLE_TREE),
    (KILL, WORKER_PROCESS),
    (FREEZE, WORKER_PROCESS),
    (FREEZE, CHILD),
    (KILL, WHOLE_TREE),
    (FREEZE, SUPERVISOR),
]


class Stalled(Exception):
    """The run cannot finish, because programs keep failing or have stopped making progress."""


class FaultInjector:
    def __init__(self, options, server, programs):
        self.options = options
        #: The run's own database server or cluster, or None on SQLite.
        self.server = server
        self.cluster_faults = cluster_faults_for(server)
        self.programs = programs
        self.random = random.Random(options.seed)
        self.resources = ResourceMonitor(options.messages)
        self.shared_commit_faults = SharedCommitFaults(options, programs, self._record)
        #: Figures for the report, by label.
        self.counts = Counter()
        self._kill_points, self._kill_scopes = cycle(_KILL_POINTS), cycle(_KILL_SCOPES)
        self._freezes, self._task_faults = cycle(_FREEZES), cycle(_TASK_FAULTS)

    def run(self):
        """Return when every program has exited, or raise `Stalled`."""
        self._wait_for("The starting workers", self._have_workers_started, every=0.1)
        steady_worker = self.programs.running[config.STEADY_WORKER]
        steady_worker.watch.look(is_stopping=False, at_once=True)
        self.resources.start(next(iter(steady_worker.watch.worker_processes)).pid)
        self.programs.start_loads()
        self._inject_faults()
        self._wind_down()

    def _have_workers_started(self):
        expected = sum(map(workers.process_count, self.programs.worker_names))
        return retrying(Worker.objects.count) >= expected

    def _inject_faults(self):
        """Cut the callers' work into equal parts, and inject a fault at the end of each part."""
        programs, progress, options = self.programs, self.programs.progress, self.options
        faults = [self._kill] * options.kills + [self._freeze] * options.freezes
        faults += [self._cut] * options.cuts + [self._crash_server] * options.server_crashes
        faults += [self._deploy] * options.deploys + [self._hit_task_worker] * options.task_faults
        self.random.shuffle(faults)
        parts = len(faults) + 2
        for number, fault in enumerate(faults, 1):
            # The callers may go one part further, so that the fault finds them at work.
            progress.allow((number + 1) / parts)
            due = options.messages * number // parts
            self._wait_for("The callers", lambda due=due: progress.sent >= due, self._sent)
            fault()
        progress.allow(1)
        self._wait_for(
            "The callers", lambda: not programs.is_any_running(*config.CALLERS), self._sent
        )
        self._wait_for("The shared commits", self.shared_commit_faults.are_done)
        self._wait_for("The frozen processes", lambda: not programs.freezes)

    def _wind_down(self):
        programs = self.programs
        self._wait_for_probes()
        coordination.start_winding_down()
        # The feature scenarios end with a re-encryption, which reads every row.
        reencryption_seconds = self.options.messages // 2000
        loads = *config.SIDE_LOADS, config.PROBER, config.TASK_PRODUCER, config.QUICK_PRODUCER
        self._wait_for(
            "The side-loads",
            lambda: not programs.is_any_running(*loads),
            stall_seconds=STALL_SECONDS + reencryption_seconds,
        )
        self._wait_for("The workers", lambda: not unfinished(), unfinished, every=0.2)
        self.resources.stop()
        journal.write(journal.FAULTS, "stop", time=time.time())
        programs.stop()
        self._wait_for("After SIGTERM, the workers", lambda: not programs.running)
        journal.write(journal.FAULTS, "exited", time=time.time())

    def _wait_for_probes(self):
        """Wait until the probes that followed the last fault have started, or are overdue.

        Winding down empties the backlogged actors. If those were starving the probes, an earlier
        wind-down would end the starvation before it had shown.
        """
        give_up = time.monotonic() + _RECOVERY_SECONDS + config.LONGEST_WAIT + 1
        for _ in range(_RECOVERY_SECONDS * 10):
            self._tick(0.1)
        sent = list(probes.waits())
        while time.monotonic() < give_up:
            waits = probes.waits()
            if all(waits[probe] is not None for probe in sent):
                return
            self._tick(0.1)

    def _kill(self):
        program, paused = self._choose_program(next(self._kill_points))
        scope = next(self._kill_scopes) if program.watch else WHOLE_TREE
        self.programs.kill(target := self._target(program, scope, paused))
        self._record("kills", target)

    def _freeze(self):
        point, scope, is_long = next(self._freezes)
        program, paused = self._choose_program(point)
        seconds = config.LONG_FREEZE if is_long else self.random.uniform(0.1, 1.2)
        self.programs.freeze(target := self._target(program, scope, paused), seconds)
        self._record("freezes", target)
        if is_long:
            self.counts["freezes past the time-outs"] += 1

    def _hit_task_worker(self):
        kind, scope = next(self._task_faults)
        program, child = self._pause_a_long_task()
        target = self._target(program, scope, child)
        # A child that is not itself the target runs on, so that it shows if nothing ends it.
        if scope not in (CHILD, WHOLE_TREE):
            process_tree.send_signal(child.pid, signal.SIGCONT)
        if kind == KILL:
            self.programs.kill(target)
        elif scope == WHOLE_TREE:
            # The overlap that must follow shows in every run that overlaps are being seen.
            self.programs.freeze(target, _TAKEOVER_TIMEOUT, lambda: overlaps.has_overlapped(child))
        else:
            self.programs.freeze(target, config.LONG_TASK_FREEZE)
        self._record("faults of task workers", target)

    def _deploy(self):
        """Send SIGTERM to a worker that runs a long task, and SIGKILL once it shows as stopping."""
        program, child = self._pause_a_long_task()
        self.programs.tell_to_stop(program)
        process_tree.send_signal(child.pid, signal.SIGCONT)
        rows = Worker.objects.filter(name__contains=f":{child.worker_process}:")
        is_stopping = rows.filter(stopping_at__isnull=False).exists
        self._wait_for(
            "The deployed worker",
            lambda: retrying(is_stopping) or not child.can_run_code(),
            every=0.1,
        )
        self._tick(self.random.uniform(0, 0.5))
        if self.programs.running.get(program.name) is program:
            self.programs.kill(Target(program, SUPERVISOR, program.pid), DEPLOY)
            self._record("deploys")

    def _cut(self):
        with fault_history.recording(CUT):
            self._wait_for("The connections", self._cut_half, every=0.1)
        self._record("cuts")

    def _cut_half(self):
        ended = retrying(lambda: queries.cut_half_of_the_connections(self.random))
        self.counts["connections cut"] += ended
        return ended

    def _crash_server(self):
        self._record("server crashes")
        with fault_history.recording(UNREACHABLE):
            if self.cluster_faults:
                self.cluster_faults.inject(self._tick)
                connection.close()
                return
            since = time.monotonic()
            self.server.crash()
            self.server.start()
            journal.write(journal.FAULTS, "outage", since=since, until=time.monotonic())

    def _target(self, program, scope, paused):
        """Return the part of a program to hit. `paused` is its paused `Member`, if any."""
        if scope == CHILD:
            return Target(program, scope, paused.pid)
        if scope == WORKER_PROCESS and paused:
            return Target(program, scope, paused.worker_process)
        if scope == WORKER_PROCESS and program.watch and program.watch.worker_processes:
            return Target(program, scope, self.random.choice([*program.watch.worker_processes]).pid)
        is_supervisor = scope == SUPERVISOR and program.watch
        return Target(program, SUPERVISOR if is_supervisor else WHOLE_TREE, program.pid)

    def _choose_program(self, point):
        """Return the next program to reach the pause point or, if none does, a random program.

        Also return the `Member` that has paused, if that belongs to a worker.
        """
        if point is not ANYWHERE and (found := self._paused_at(point)):
            self.counts["faults at a chosen moment"] += 1
            return found
        self._wait_for("The frozen processes", self._possible_targets)
        return self.random.choice(self._possible_targets()), None

    def _possible_targets(self):
        running = self.programs.running
        # The workers are listed twice, so that they are chosen twice as often.
        names = [*config.TARGET_WORKERS * 2, *config.CALLERS, *config.SIDE_LOADS]
        alive = [running[name] for name in names if name in running]
        return [
            each for each in alive if not (self.programs.is_frozen(each.name) or each.is_killed)
        ]

    def _pause_a_long_task(self):
        """Return a task worker, and the `Member` of it that has paused in a long task."""
        found = []

        def has_paused():
            if not self.programs.is_frozen(*config.TASK_WORKERS):
                found.extend(self._paused_at(IN_LONG_TASK) or ())
            return found

        self._wait_for("The long tasks", has_paused)
        return found

    def _paused_at(self, point):
        """Arm the pause point. Return what `_choose_program` does, or None if nothing pauses."""
        coordination.arm(point)
        give_up = time.monotonic() + _PAUSE_POINT_TIMEOUT
        while coordination.is_armed(point) and time.monotonic() < give_up:
            self._tick()
        if not (pid := coordination.disarm(point)):
            return None
        # The process must have stopped itself first. An earlier SIGCONT would be lost, and would
        # leave the process stopped for good.
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                self._tick()
        for program in self.programs.running.values():
            members = process_tree.members_of(program.tree)
            paused = next((each for each in members if each.pid == pid), None)
            if program.is_killed or not (paused or program.pid == pid):
                continue
            if not self.programs.is_frozen(program.name):
                return program, paused
            # Another part of this worker is frozen, and two faults at once would hide each other.
            process_tree.send_signal(pid, signal.SIGCONT)
        return None

    def _record(self, fault, target=None):
        self.counts[fault] += 1
        if target and target.program.watch:
            self.counts[f"faults that hit a {target.scope}"] += 1
        hit = target and target.for_history()
        journal.write(journal.FAULTS, fault, target=hit, sent=self._sent())

    def _sent(self):
        return self.programs.progress.sent

    def _tick(self, seconds=0.01):
        """Sleep, and then do the parent's periodic work."""
        time.sleep(seconds)
        self.programs.poll()
        self.shared_commit_faults.poll()
        self.resources.sample_if_due()
        if journal.is_status_line_due():
            labels = "kills", "freezes", "cuts", "server crashes"
            faults = ", ".join(f"{self.counts[label]:,} {label}" for label in labels)
            journal.write_status_line(f"{self._sent():,} sent, {faults}; {self.resources.status()}")
        if len(self.programs.failures) > 10:
            raise Stalled("Programs keep failing.")

    def _wait_for(self, who, is_done, measure=None, *, every=0.01, stall_seconds=STALL_SECONDS):
        """Tick until `is_done()`, or raise `Stalled` after `stall_seconds` without progress.

        Each change in the result of `measure()` counts as progress. `who` is for the error's text.
        """
        last, since = None, time.monotonic()
        while not is_done():
            self._tick(every)
            if measure and (measured := measure()) != last:
                last, since = measured, time.monotonic()
            elif time.monotonic() - since > stall_seconds:
                raise Stalled(f"{who} made no progress for {stall_seconds} s.")
