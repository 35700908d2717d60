"""Starts a team for each database, and watches them. It uses no database, so it cannot hang."""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from django.db import Error

from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.telemetry import Work, telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline, backoff
from django_actors.worker import forks, isolated_reruns, signals
from django_actors.worker.database_worker import DatabaseWorker, Duties
from django_actors.worker.maintenance import backlog
from django_actors.worker.thread_group import Shared, ThreadGroup, new_name

#: After a failure, how long the work that is not stuck gets to finish.
GRACE = 5.0
LONGEST_RELIEF_WAIT = 30.0
#: Once this many teams have left threads waiting for one database, the process ends.
MOST_ABANDONED = 100


class Post:
    """One database's team, and those that it has relieved."""

    def __init__(self, team: DatabaseWorker) -> None:
        self.team = team
        self.abandoned: list[ThreadGroup] = []
        self.failures = 0
        #: Set once the team has failed.
        self.grace: Deadline | None = None
        self.relief: Deadline | None = None

    def note_failure(self) -> None:
        has_served = time.monotonic() - self.team.began > 2 * LONGEST_RELIEF_WAIT
        self.failures = 1 if has_served else self.failures + 1
        self.grace = Deadline(GRACE)
        self.relief = Deadline(backoff(self.failures, 1, LONGEST_RELIEF_WAIT))

    @property
    def is_at_work(self) -> bool:
        return self.team.is_running and not (self.grace and not self.grace.remaining)

    @property
    def is_silent(self) -> bool:
        """Until a new team gets an answer, the word of the last one holds."""
        earlier = [] if self.team.has_started else self.abandoned[-1:]
        return any(group.is_silent for group in (self.team.group, *earlier))

    @property
    def needs_relief(self) -> bool:
        return not (self.relief is None or self.relief.remaining or self.is_at_work)

    def relieve(self, team: DatabaseWorker) -> None:
        self.abandoned = [
            group for group in (*self.abandoned, self.team.group) if group.has_threads
        ]
        self.team, self.grace, self.relief = team, None, None
        team.start_once_admitted()


class WorkerProcess:
    """With one database, any failure ends it, for its supervisor to start another. With several,
    only a stuck job does. Otherwise just the team that failed is replaced.
    """

    def __init__(self, aliases: Sequence[str], duties: Duties, *, burst: bool) -> None:
        self.aliases, self.duties = aliases, duties
        self.name, self.shared = new_name(), Shared(burst)
        self.posts: list[Post] = []
        self.forks: forks.Forks | None = None
        self.signalled = self.stopping = False

    def stop(self) -> None:
        self.stopping = True

    def run(self, on_start: Callable[[], None]) -> str | None:
        """Work until told to stop, or in a burst until nothing is due. Gives what went wrong."""
        with clock.in_worker(), ExitStack() as stack:
            if self.duties.actor_types and forks.can_fork(self.aliases):
                # Before there is any thread.
                self.forks = stack.enter_context(closing(forks.Forks(isolated_reruns.serve)))
            # Or each full collection would go through all that the project has imported.
            gc.freeze()
            stack.callback(gc.unfreeze)
            stack.enter_context(signals.handling(self._on_signal))
            stack.enter_context(self.shared.hard_timeout.armed(GRACE))
            self.posts = [Post(self._team(alias, self.name)) for alias in self.aliases]
            on_start()
            telemetry().watch(self._backlog)
            for post in self.posts:
                (post.team.start_once_admitted if self._has_several else post.team.start)()
            while self._watch():
                time.sleep(0.01 if self.shared.burst or self.stopping else 0.1)
        return " ".join(self._failures()) or None

    @property
    def _has_several(self) -> bool:
        return len(self.aliases) > 1

    def _team(self, alias: str, name: str) -> DatabaseWorker:
        return DatabaseWorker(ThreadGroup(alias, name, self.shared), self.duties, self.forks)

    def _watch(self) -> bool:
        """False once there is nothing left to wait for."""
        self.shared.hard_timeout.postpone()
        self.stopping |= self.signalled or (self.shared.burst and self._all_idle())
        for post in self.posts:
            self._watch_over(post)
        return not self.stopping or any(post.is_at_work for post in self.posts)

    def _watch_over(self, post: Post) -> None:
        group = post.team.group
        post.team.watch()
        if group.failure and not post.grace:
            post.note_failure()
            if self._is_fatal(post):
                logger.critical("The worker is winding down. %s", group.failure)
                self.stopping = True
            else:
                logger.critical(
                    "Work on the database %r has stopped. %s", group.alias, group.failure
                )
        if self.stopping and not group.stopping:
            group.stop()
        if post.needs_relief and not (self.stopping or self.shared.burst):
            # Under a new name, so that what the last team had marked counts as another's.
            post.relieve(self._team(group.alias, new_name()))

    def _is_fatal(self, post: Post) -> bool:
        # A job that reaches across may only be waiting for another database.
        is_excused = any(other.is_silent for other in self.posts if other is not post)
        is_stuck = post.team.group.has_stuck_job and not is_excused
        return is_stuck or not self._has_several or len(post.abandoned) >= MOST_ABANDONED

    def _all_idle(self) -> bool:
        endings = self.shared.endings
        is_idle = all(post.team.is_idle or post.grace for post in self.posts)
        return is_idle and endings == self.shared.endings

    def _failures(self) -> Iterator[str]:
        for post in self.posts:
            post.team.watch()
            if (group := post.team.group).failure:
                yield f"On {group.alias!r}: {group.failure}" if self._has_several else group.failure

    def _backlog(self) -> list[tuple[Work, int]]:
        """Over the databases that answer."""
        total: Counter[Work] = Counter()
        for group in (post.team.group for post in self.posts):
            with suppress(Error, ActorBusy):
                total.update({} if group.is_silent or group.failure else backlog(group.alias))
        return list(total.items())

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled:
            os._exit(128 + number)
        self.signalled = True
