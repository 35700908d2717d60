"""The savepoints of one transaction's turns. A turn is one run of an actor's operation."""

from django_actors.db.database import Database
from django_actors.db.statements import Statement

_SPARE_NAME = "django_actors_turn"


class Savepoints:
    """Creates and releases the savepoints of one transaction's turns, in few round trips.

    With `lazy`, on a connection that can send several statements at once, SAVEPOINT and RELEASE can
    travel with other statements. The code that commits must then send `release_statements()` first.
    """

    def __init__(self, db: Database, *, lazy: bool = False) -> None:
        self.db, self.lazy = db, lazy and db.sends_together
        #: Whether any turn has asked for a savepoint.
        self.were_used = False
        #: The name of a savepoint that was created in advance, and that no write has followed.
        self._spare: str | None = None
        #: The oldest savepoint that is still to be released. Its release covers all later ones.
        self._outermost: str | None = None

    def making_ahead(self) -> list[Statement]:
        """Return statements that create a spare savepoint, for the first turn to use.

        Send them together with the statement that locks the actor. If anything is written before
        that turn begins, call `discard_spare`.
        """
        if not self.lazy:
            return []
        self._spare = self._outermost = _SPARE_NAME
        return [(f"SAVEPOINT {_SPARE_NAME}", ())]

    def spoil(self) -> None:
        """Forget the spare savepoint, because a rollback to it would undo more than one turn."""
        self._spare = None

    def create(self) -> str:
        """Return the name of a savepoint for a turn: the spare savepoint, or else a new one."""
        spare, self._spare, self.were_used = self._spare, None, True
        if spare:
            self._outermost = None
        return spare or self.db.connection.savepoint()

    def release(self, name: str) -> None:
        """Release the savepoint of a turn that succeeded: now or, if `lazy`, before the commit."""
        if self.lazy:
            self._outermost = self._outermost or name
        else:
            self.db.connection.savepoint_commit(name)

    def releasing(self) -> list[Statement]:
        """Return the statements that release the remaining savepoints, to send before the commit.

        COMMIT alone would release them. But RELEASE fails if a turn has ended the transaction with
        SQL of its own, which would otherwise go unnoticed.
        """
        name = self._outermost
        if not name:
            return []
        return [(f"RELEASE SAVEPOINT {self.db.connection.ops.quote_name(name)}", ())]
