"""Repeats database work after a busy lock, a deadlock or a lost connection.

Get a `Retrier` from `Database.retrier()`. Errors after which a retry may succeed are "transient".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.db import Error

from django_actors.exceptions import ActorBusy
from django_actors.timing.backoff import Deadline

if TYPE_CHECKING:
    from django_actors.db.database import Database

P = ParamSpec("P")
T = TypeVar("T")

#: The longest pause before the next attempt after a lost connection, in seconds.
_LONGEST_RECONNECT_PAUSE = 0.25


def failed_to_connect(error: BaseException, alias: str) -> bool:
    """Return True if Django raised the error, or its cause, while it connected to this database."""
    for candidate in error, error.__cause__:
        frames = walk_tb(candidate.__traceback__) if isinstance(candidate, Error) else ()
        for frame, _ in frames:
            is_connecting = frame.f_code.co_name == "ensure_connection"
            if is_connecting and getattr(frame.f_locals.get("self"), "alias", None) == alias:
                return True
    return False


class Busy(Exception):
    """A lock is held elsewhere. Raise this to roll the attempt back and have it retried."""


class Retrier(Deadline):
    """Makes attempts at one piece of work, until one succeeds or the time-out has passed.

    An attempt that loses its connection may have committed without hearing the answer. From then on
    the work is "in doubt": nobody may be told that nothing was stored, and an attempt that must not
    be done twice has to ask `has_committed` first.
    """

    def __init__(self, db: Database, seconds: float) -> None:
        super().__init__(seconds)
        self.db = db
        self._connection_error: BaseException | None = None
        self._began_in_transaction = db.in_transaction

    @property
    def in_callers_transaction(self) -> bool:
        """Whether the work runs in a transaction that the retrier did not begin.

        A deadlock or a lost connection then undoes the caller's work too, so only `Busy` is
        retried.
        """
        return self._began_in_transaction or self.db.connection.in_atomic_block

    @property
    def in_doubt(self) -> bool:
        """Whether an earlier attempt lost its connection, and so may have committed."""
        return self._connection_error is not None

    def has_committed(self, model: Any, **traces: Any) -> bool:
        """Whether an earlier attempt committed before it lost its connection.

        `traces` are filters for a row of the model that only such an attempt could have written.
        """
        return self.in_doubt and model.objects.on(self.db).filter(**traces).exists()

    def wait_for_replica_if_in_doubt(self) -> None:
        """After a lost connection, wait for the standby. Call this in each attempt's transaction.

        The attempt may find the work done by an earlier commit that is not replicated yet.
        """
        if self.in_doubt:
            self.db.wait_for_replica()

    def keeping_result(self, change: Callable[P, T]) -> Callable[P, T]:
        """Wrap a function that returns what it changed, so that a retry does not lose the result.

        If an attempt commits and then loses its connection, the next attempt finds nothing left to
        change and returns a false value. The wrapper then returns the earlier attempt's result.
        """
        earlier: list[T] = []

        def change_or_recall(*args: P.args, **kwargs: P.kwargs) -> T:
            result = change(*args, **kwargs)
            if result or not (self.in_doubt and earlier):
                earlier[:] = [result]
            return earlier[0]

        return change_or_recall

    def with_at_least(self, seconds: float) -> Retrier:
        """Return a retrier for the same work that has at least this many seconds left."""
        longer = Retrier(self.db, max(self.remaining, seconds))
        longer._connection_error = self._connection_error
        return longer

    def recover(self, error: BaseException) -> bool:
        """Return whether another attempt may follow this error, and prepare the connection."""
        if isinstance(error, Busy):
            return True
        if self.in_callers_transaction or not self.db.recover(error):
            return False
        if self.db.is_lost_connection(error):
            self._connection_error = error
        return True

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` until it ends without a transient error, and return its result.

        At the time-out, raise the connection's error if the work is in doubt, and `ActorBusy` if it
        is certain that nothing was stored.
        """
        while True:
            try:
                return work()
            except (Busy, Error) as error:
                if not self.recover(error):
                    raise
                is_lost = error is self._connection_error
                if self.pause(_LONGEST_RECONNECT_PAUSE if is_lost else self.db.longest_retry_pause):
                    continue
                if self._connection_error:
                    raise self._connection_error from self._connection_error.__cause__
                why = error if isinstance(error, Busy) else f"The database stayed busy ({error})."
                raise ActorBusy(f"{why} Nothing was stored.") from error

    def commit(self, work: Callable[[], T]) -> T:
        """Like `run`, with each attempt in a transaction of its own."""

        def in_transaction() -> T:
            with self.db.transaction(self.remaining):
                self.wait_for_replica_if_in_doubt()
                return work()

        return self.run(in_transaction)

    @contextmanager
    def ignoring_transient_errors(self) -> Iterator[None]:
        """Suppress the errors that `run` would retry. This is for a loop that pauses by itself."""
        try:
            yield
        except (Busy, Error) as error:
            if not self.recover(error):
                raise
