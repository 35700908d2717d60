"""What all the threads of one worker process share, whichever database they serve."""

import itertools
import math
from collections.abc import Callable, Sequence

from django_actors.conf import settings
from django_actors.registry import Channel
from django_actors.worker.child_pool import ChildPool
from django_actors.worker.children import Launcher
from django_actors.worker.hard_timeout import HardTimeout

#: The most child processes for each channel with the thread executor. They rerun its *suspects*:
#: the sends that may have crashed a worker.
MAX_SUSPECT_CHILDREN = 8
#: Seconds after which an idle child ends: one of the process executor, and one for suspects.
_EXECUTOR_IDLE_SECONDS, _SUSPECT_IDLE_SECONDS = 300.0, 5.0
#: Seconds for which claims last in a worker that has been told to stop. A deploy may kill the
#: worker at any moment, and its deliveries should then start elsewhere soon.
_CLAIM_TTL_WHILE_STOPPING = 3.0


class ProcessState:
    """Whether the process is stopping, its pools of child processes, and its hard time-out."""

    def __init__(self, burst: bool) -> None:
        #: Whether the worker exits once nothing is due (`--burst`).
        self.burst = burst
        #: Changes whenever work ends on any database. Such work may have enqueued more, also on
        #: another database, so a poll that found nothing holds only while this count is unchanged.
        self.ended_work_count = 0
        #: The source of that count. Unlike `+= 1`, `next()` gives no two threads the same number.
        self.counter = itertools.count(1)
        self.hard_timeout = HardTimeout()
        #: True once a signal or the supervisor has asked for a stop, as in a deploy.
        self.is_told_to_stop = False
        #: Set by `retire`.
        self.retirement_reason: str | None = None
        #: Returns when a stop signal last reached this process and not only its supervisor.
        self.signalled_at: Callable[[], float] = lambda: -math.inf
        #: The child processes for sends, by channel name, and for suspect messages. A worker with
        #: no supervisor has none, and runs everything itself.
        self.children_by_channel: dict[str, ChildPool] = {}
        self.children_for_messages: ChildPool | None = None

    def allow_children(
        self, launcher: Launcher, channels: Sequence[Channel], threads: int, databases: int
    ) -> None:
        """Create the pools of child processes, which start no process until one is needed."""
        for channel in channels:
            if channel.executor == "process":
                size, idle_seconds = channel.concurrency * databases, _EXECUTOR_IDLE_SECONDS
            else:
                size, idle_seconds = MAX_SUSPECT_CHILDREN, _SUSPECT_IDLE_SECONDS
            self.children_by_channel[channel.name] = ChildPool(launcher, size, idle_seconds)
        self.children_for_messages = ChildPool(launcher, threads * databases, _SUSPECT_IDLE_SECONDS)

    @property
    def child_pools(self) -> list[ChildPool]:
        pools = [*self.children_by_channel.values(), self.children_for_messages]
        return [pool for pool in pools if pool is not None]

    def retire(self, reason: str) -> None:
        """Have the process take no new work, and exit once its other work has ended.

        The supervisor starts a replacement at once. `reason` is a sentence.
        """
        self.retirement_reason = self.retirement_reason or reason

    @property
    def claim_ttl(self) -> float:
        """The seconds by which this process extends its claims on deliveries."""
        shortened = _CLAIM_TTL_WHILE_STOPPING if self.is_told_to_stop else math.inf
        return min(settings.CLAIM_TTL, shortened)

    @property
    def claim_extension_interval(self) -> float:
        """The seconds between two extensions. Short claims are extended early, for safety."""
        return self.claim_ttl / (10 if self.is_told_to_stop else 3)
