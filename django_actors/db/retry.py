"""Trying work again after a lock, a deadlock or a lost connection."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.db import Error

from django_actors.exceptions import ActorBusy
from django_actors.timing.backoff import Deadline

if TYPE_CHECKING:
    from django_actors.db.database import Database

P = ParamSpec("P")
T = TypeVar("T")

_RECONNECT_PAUSE = 0.25


class Busy(Exception):
    """A lock is held elsewhere. Raising it rolls back the try, which can be repeated."""


class Retrier(Deadline):
    """All the tries at one piece of work, until its time is up.

    A try that loses its connection may have committed unheard. From then on the work is in doubt:
    nobody may be told that nothing was stored, and a try must ask `has_committed`.
    """

    def __init__(self, db: Database, seconds: float) -> None:
        super().__init__(seconds)
        self.db = db
        self._lost: BaseException | None = None
        self._began_in_transaction = db.in_transaction

    @property
    def in_callers_transaction(self) -> bool:
        """If so, a deadlock or a lost connection takes the caller's work, and ends the tries."""
        return self._began_in_transaction or self.db.connection.in_atomic_block

    @property
    def in_doubt(self) -> bool:
        return self._lost is not None

    def has_committed(self, model: Any, **traces: Any) -> bool:
        """Whether an earlier try committed. `traces` find a row that only it would leave."""
        return self.in_doubt and model.objects.on(self.db).filter(**traces).exists()

    def wait_for_replica_if_in_doubt(self) -> None:
        """For each try's transaction. It may find all done, by a commit that is not yet safe."""
        if self.in_doubt:
            self.db.wait_for_replica()

    def keeping_result(self, change: Callable[P, T]) -> Callable[P, T]:
        """For a change that says what it did: a later try may find that an earlier has done it."""
        earlier: list[T] = []

        def once(*args: P.args, **kwargs: P.kwargs) -> T:
            done = change(*args, **kwargs)
            if done or not (self.in_doubt and earlier):
                earlier[:] = [done]
            return earlier[0]

        return once

    def with_at_least(self, seconds: float) -> Retrier:
        longer = Retrier(self.db, max(self.remaining, seconds))
        longer._lost = self._lost
        return longer

    def recover(self, error: BaseException) -> bool:
        """Make ready for another try, if there can be one after this error."""
        if isinstance(error, Busy):
            return True
        if self.in_callers_transaction or not self.db.recover(error):
            return False
        if self.db.is_lost_connection(error):
            self._lost = error
        return True

    def run(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (Busy, Error) as error:
                if not self.recover(error):
                    raise
                if self.pause(_RECONNECT_PAUSE if error is self._lost else self.db.longest_pause):
                    continue
                if self._lost:
                    raise self._lost from self._lost.__cause__
                why = error if isinstance(error, Busy) else f"The database stayed busy ({error})."
                raise ActorBusy(f"{why} Nothing was stored.") from error

    def commit(self, work: Callable[[], T]) -> T:
        """Run each try in a transaction."""

        def in_transaction() -> T:
            with self.db.transaction(self.remaining):
                self.wait_for_replica_if_in_doubt()
                return work()

        return self.run(in_transaction)

    @contextmanager
    def ignoring_transient_errors(self) -> Iterator[None]:
        """For a loop that does its own waiting: leave the block on what `run` would try again."""
        try:
            yield
        except (Busy, Error) as error:
            if not self.recover(error):
                raise
