"""Faults of a cluster. Each takes the place of a server's crash.

They run beside the conductor's loop, which must go on thawing and restarting children. Probes are
excused only for as long as the cluster as a whole could commit nothing.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle

from django.db import Error, connection

from tests.chaos import journal
from tests.harness.galera import Galera
from tests.harness.standby import StandbyPair

#: How long a node stays away once the others have gone on without it.
_AWAY = 2
_TRIES = 100


@contextmanager
def _outage():
    since = time.monotonic()
    yield
    journal.write("faults", "outage", since=since, until=time.monotonic())


class ClusterFaults:
    def __init__(self, cluster):
        self.cluster = cluster
        self.counts = Counter()
        for node in cluster.nodes:
            # For --keep, if its folder is on the same disk.
            with suppress(OSError):
                (journal.folder() / f"server{node.port}.log").hardlink_to(node.log)

    def strike(self, tick):
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(self._strike)
            while not fault.done():
                tick()
        self.counts[fault.result()] += 1

    def figures(self):
        return dict(self.counts)

    def findings(self):
        return []


class Failovers(ClusterFaults):
    """Before every other one, commits are left visible on the primary that the standby lacks."""

    def _strike(self):
        with _outage():
            if self.counts["failovers with promotion"] % 2:
                self._strand_commits()
            self.cluster.fail_over()
        return "failovers with promotion"

    def _strand_commits(self):
        self.cluster.standby.crash()
        for _ in range(3):
            time.sleep(0.3)
            self.counts["commits left unreplicated"] += self.cluster.end_waiting_commits()
        # Time for their retries to find the rows.
        time.sleep(0.5)


class NodeFaults(ClusterFaults):
    """Each node in turn is killed or cut off, and comes back before the next goes."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._plan = zip(cycle(cluster.nodes), cycle([True, False]))
        self._earlier_commits = Counter()

    def _strike(self):
        node, kills = next(self._plan)
        with _outage():
            if kills:
                self._earlier_commits[node] = self._commits(node)
                node.crash()
            else:
                node.cut_off()
            self.cluster.await_members([other for other in self.cluster.nodes if other is not node])
        time.sleep(_AWAY)
        node.rejoin() if kills else node.reconnect()
        self.cluster.await_members(self.cluster.nodes)
        return "nodes killed" if kills else "nodes cut off"

    def _commits(self, node):
        return self._earlier_commits[node] + int(node.status("wsrep_local_commits"))

    def figures(self):
        commits = " ".join(str(self._commits(node)) for node in self.cluster.nodes)
        return {**self.counts, "commits, by node": commits}

    def findings(self):
        return ["A node took no writes." for node in self.cluster.nodes if not self._commits(node)]


def patiently(ask):
    """For the conductor's own queries: a node that regroups refuses them for a moment."""

    def asking():
        for _ in range(_TRIES):
            try:
                return ask()
            except Error:
                connection.close()
                time.sleep(0.1)
        return ask()

    return asking


def faults_of(server):
    """None unless it is a cluster."""
    kind = {StandbyPair: Failovers, Galera: NodeFaults}.get(type(server))
    return kind and kind(server)
