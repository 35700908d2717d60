"""Count the processor cores that this process may use, for `--processes auto`.

`os.cpu_count()` gives the host's cores, even inside a container that may use only two of them.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Return the lowest of the process's CPU affinity and its cgroups' quotas, rounded up.

    `root` is where the file systems `proc` and `sys` are found.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each cgroup that has one and contains this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers:
            # In version 2 of cgroups, one file has the quota and its period.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(path).relative_to("/")
        for group in own, *own.parents:
            # A container sees only some of the groups. No quota is written "max", or as -1.
            with suppress(OSError, ValueError):
                text = " ".join((mount / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
