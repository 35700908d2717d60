"""The main loop of the chaos run: spread the faults over the callers' work, and then wind down.

This runs in the parent process. Whenever it waits, it goes through `FaultInjector._tick`, so that
frozen children are resumed and killed children are restarted on time. `coordination.py` explains
the pause points, at which some kills and freezes hit.
"""

import random
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import psutil
from django.db import Error, connection

from django_actors.models import Delivery, Message
from tests.chaos import config, coordination, journal, probes
from tests.chaos.cluster_faults import cluster_faults_for
from tests.chaos.coordination import COMMITTED, IN_CAPPED_SEND, IN_TURN, SCHEDULING, SENT
from tests.chaos.message_scenarios import CRON_OPERATION
from tests.chaos.processes import ResourceMonitor

#: The run is given up when nothing has moved for this many seconds.
STALL_SECONDS = 90
#: The seconds to wait for a child to reach an armed pause point, before any child is chosen.
_PAUSE_POINT_TIMEOUT = 1.5
#: Recovery from the last fault has begun within this many seconds.
_RECOVERY_SECONDS = 2
_QUERY_RETRIES = 100

#: In place of a pause point: hit a random child, wherever it happens to be.
ANYWHERE = None
#: Where successive kills hit. The list repeats.
_KILL_POINTS = [COMMITTED, IN_TURN, ANYWHERE, SENT, IN_CAPPED_SEND, SCHEDULING, ANYWHERE, ANYWHERE]
#: Where successive freezes hit, and whether each outlasts the time-outs of turns and claims.
_FREEZES = [
    (SENT, True),
    (IN_TURN, True),
    (ANYWHERE, False),
    (ANYWHERE, True),
    (IN_CAPPED_SEND, True),
    (SCHEDULING, True),
    (ANYWHERE, False),
]

#: For each vendor: the SQL to list the other connections to the run's database, and to end one.
_CONNECTION_SQL = {
    "postgresql": (
        (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        ),
        "SELECT pg_terminate_backend(%s)",
    ),
    "mysql": (
        (
            "SELECT id FROM information_schema.processlist "
            "WHERE db = DATABASE() AND id <> CONNECTION_ID()"
        ),
        "KILL CONNECTION %s",
    ),
}


class Stalled(Exception):
    """The run cannot finish, because children keep failing or have stopped making progress."""


class FaultInjector:
    def __init__(self, options, server, supervisor):
        self.options = options
        #: The run's own database server or cluster, or None on SQLite.
        self.server = server
        self.cluster_faults = cluster_faults_for(server)
        self.supervisor = supervisor
        self.random = random.Random(options.seed)
        steady_worker = supervisor.children[config.STEADY_WORKER]
        self.resources = ResourceMonitor(steady_worker.pid, options.messages)
        #: Figures for the report, by label.
        self.counts = Counter()
        self._kill_points = cycle(_KILL_POINTS)
        self._freezes = cycle(_FREEZES)

    def run(self):
        """Return when every child has exited, or raise `Stalled`."""
        self._inject_faults()
        self._wind_down()

    def _inject_faults(self):
        """Cut the callers' work into equal parts, and inject a fault at the end of each part."""
        supervisor, progress, options = self.supervisor, self.supervisor.progress, self.options
        faults = [self._kill] * options.kills + [self._freeze] * options.freezes
        faults += [self._cut] * options.cuts + [self._crash_server] * options.server_crashes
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
            "The callers", lambda: not supervisor.is_any_running(*config.CALLERS), self._sent
        )
        self._wait_for("The frozen children", lambda: not supervisor.frozen)

    def _wind_down(self):
        supervisor = self.supervisor
        self._wait_for_probes()
        coordination.start_winding_down()
        # The feature scenarios end with a re-encryption, which reads every row.
        reencryption_seconds = self.options.messages // 2000
        self._wait_for(
            "The side-loads",
            lambda: not supervisor.is_any_running(*config.SIDE_LOADS, config.PROBER),
            stall_seconds=STALL_SECONDS + reencryption_seconds,
        )
        self._wait_for("The workers", lambda: not _unfinished(), _unfinished, every=0.2)
        self.resources.stop()
        journal.write(journal.FAULTS, "stop", time=time.time())
        supervisor.stop()
        self._wait_for("After SIGTERM, the workers", lambda: not supervisor.children)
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
        child = self._choose_child(next(self._kill_points))
        self.supervisor.kill(child)
        self._record("kills", child.name)
        if child.name in config.TARGET_WORKERS:
            self.counts["kills of workers"] += 1

    def _freeze(self):
        point, is_long = next(self._freezes)
        child = self._choose_child(point)
        seconds = config.LONG_FREEZE if is_long else self.random.uniform(0.1, 1.2)
        self.supervisor.freeze(child, seconds)
        if not self.server:
            # The frozen child may hold SQLite's one write lock, and then nothing can commit.
            now = time.monotonic()
            journal.write(journal.FAULTS, "outage", since=now, until=child.frozen_until)
        self._record("freezes", child.name)
        if is_long:
            self.counts["freezes past the time-outs"] += 1

    def _cut(self):
        self._wait_for("The connections", lambda: _retrying(self._cut_half), every=0.1)
        self._record("cuts")

    def _cut_half(self):
        """End half of the other connections to the database. Return whether there were any."""
        list_sql, end_sql = _CONNECTION_SQL[connection.vendor]
        with connection.cursor() as cursor:
            cursor.execute(list_sql)
            ids = [id_ for (id_,) in cursor.fetchall()]
            for id_ in self.random.sample(ids, (len(ids) + 1) // 2):
                # The connection may have closed since it was listed.
                with suppress(Error):
                    cursor.execute(end_sql, [id_])
                    self.counts["connections cut"] += 1
        connection.close()
        return bool(ids)

    def _crash_server(self):
        if self.cluster_faults:
            self._record("server crashes")
            self.cluster_faults.inject(self._tick)
            connection.close()
            return
        since = time.monotonic()
        self.server.crash()
        self._record("server crashes")
        self.server.start()
        journal.write(journal.FAULTS, "outage", since=since, until=time.monotonic())

    def _choose_child(self, point):
        """Return the next child to reach the pause point or, if none does, a random child."""
        if point is not ANYWHERE and (child := self._child_paused_at(point)):
            self.counts["faults at a chosen moment"] += 1
            return child
        self._wait_for("The frozen children", self._possible_targets)
        return self.random.choice(self._possible_targets())

    def _possible_targets(self):
        children = self.supervisor.children
        # The workers are listed twice, so that they are chosen twice as often.
        names = [*config.TARGET_WORKERS * 2, *config.CALLERS, *config.SIDE_LOADS]
        alive = [children[name] for name in names if name in children]
        return [child for child in alive if not child.frozen_until and not child.killed]

    def _child_paused_at(self, point):
        """Arm the pause point, and return the child that stops there, or None."""
        coordination.arm(point)
        give_up = time.monotonic() + _PAUSE_POINT_TIMEOUT
        while coordination.is_armed(point) and time.monotonic() < give_up:
            self._tick()
        pid = coordination.disarm(point)
        # The child must have stopped itself first. An earlier SIGCONT would be lost, and would
        # leave the child stopped for good.
        while child := next((c for c in self.supervisor.children.values() if c.pid == pid), None):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                return child
            self._tick()
        return None

    def _record(self, fault, child_name=None):
        self.counts[fault] += 1
        journal.write(journal.FAULTS, fault, victim=child_name, sent=self._sent())

    def _sent(self):
        return self.supervisor.progress.sent

    def _tick(self, seconds=0.01):
        """Sleep, and then do the parent's periodic work."""
        time.sleep(seconds)
        self.supervisor.poll()
        self.resources.sample_if_due()
        if journal.is_status_line_due():
            labels = "kills", "freezes", "cuts", "server crashes"
            faults = ", ".join(f"{self.counts[label]:,} {label}" for label in labels)
            journal.write_status_line(f"{self._sent():,} sent, {faults}; {self.resources.status()}")
        if len(self.supervisor.failures) > 10:
            raise Stalled("Children keep failing.")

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


def _retrying(query):
    """Return `query()`, trying again after errors: a cluster refuses queries while it regroups."""
    for _ in range(_QUERY_RETRIES):
        try:
            return query()
        except Error:
            connection.close()
            time.sleep(0.1)
    return query()


def _unfinished():
    """Return the number of messages and deliveries that the workers have yet to finish."""

    def count():
        # One statement reads both tables, because work passes from each table to the other.
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT (SELECT COUNT(*) FROM {Message._meta.db_table} "
                f"WHERE status IN ('pending', 'scheduled') AND operation <> '{CRON_OPERATION}') + "
                f"(SELECT COUNT(*) FROM {Delivery._meta.db_table} "
                "WHERE status IN ('pending', 'in_flight'))"
            )
            return cursor.fetchone()[0]

    return _retrying(count)
