"""The chaos run's faults for a database cluster. `faults.py` uses them for its server crashes.

An *outage* is a time in which the cluster as a whole could commit nothing. Outages are journalled,
and are the only time that does not count towards a probe's wait in `probes.py`.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle

from tests.chaos import journal
from tests.harness.galera import Galera
from tests.harness.standby import StandbyPair

#: The seconds for which a Galera node stays away, once the other nodes have gone on without it.
_SECONDS_AWAY = 2


@contextmanager
def _outage():
    since = time.monotonic()
    yield
    journal.write(journal.FAULTS, "outage", since=since, until=time.monotonic())


class ClusterFaults:
    """A subclass defines `_inject`, which causes one fault and returns its label for the report."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.counts = Counter()
        for node in cluster.nodes:
            # The link lets `--keep` keep the node's log. It fails across disks.
            with suppress(OSError):
                (journal.folder() / f"server{node.port}.log").hardlink_to(node.log)

    def inject(self, tick):
        """Cause one fault, and return when the cluster is whole again.

        The fault runs in a thread, so that `tick` can go on resuming and restarting programs.
        """
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(self._inject)
            while not fault.done():
                tick()
        self.counts[fault.result()] += 1

    def figures(self):
        return dict(self.counts)

    def unused_nodes(self):
        """Return a sentence for each node that should have taken writes, and took none."""
        return []


class Failovers(ClusterFaults):
    """Kills a PostgreSQL primary, and promotes its synchronous standby."""

    def _inject(self):
        with _outage():
            if self.counts["failovers with promotion"] % 2:
                self._leave_commits_unreplicated()
            self.cluster.fail_over()
        return "failovers with promotion"

    def _leave_commits_unreplicated(self):
        """Make commits visible on the primary that the standby lacks, for the failover to lose."""
        self.cluster.standby.crash()
        for _ in range(3):
            time.sleep(0.3)
            self.counts["commits left unreplicated"] += self.cluster.end_waiting_commits()
        # This gives the clients time to retry, and to find the rows of those commits.
        time.sleep(0.5)


class NodeFaults(ClusterFaults):
    """Kills or cuts off each Galera node in turn, and brings it back before the next fault."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._plan = zip(cycle(cluster.nodes), cycle([True, False]))
        #: A node's own count of commits starts again from zero when the node is restarted.
        self._commits_before_restart = Counter()

    def _inject(self):
        node, is_kill = next(self._plan)
        with _outage():
            if is_kill:
                self._commits_before_restart[node] = self._commits(node)
                node.crash()
            else:
                node.cut_off()
            self.cluster.await_members([other for other in self.cluster.nodes if other is not node])
        time.sleep(_SECONDS_AWAY)
        if is_kill:
            node.rejoin()
        else:
            node.reconnect()
        self.cluster.await_members(self.cluster.nodes)
        return "nodes killed" if is_kill else "nodes cut off"

    def _commits(self, node):
        return self._commits_before_restart[node] + int(node.status("wsrep_local_commits"))

    def figures(self):
        commits = " ".join(str(self._commits(node)) for node in self.cluster.nodes)
        return {**self.counts, "commits, by node": commits}

    def unused_nodes(self):
        return ["A node took no writes." for node in self.cluster.nodes if not self._commits(node)]


def cluster_faults_for(server):
    """Return the faults for the run's server if that is a cluster, or else None."""
    faults_class = {StandbyPair: Failovers, Galera: NodeFaults}.get(type(server))
    return faults_class(server) if faults_class else None
