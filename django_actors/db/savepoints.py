"""The savepoints of one transaction's turns, in as few round trips as can be."""

from django_actors.db.database import Database
from django_actors.db.statements import Statement

_AHEAD = "django_actors_turn"


class Savepoints:
    """With `lazy`, their owner must send `releasing()` before it commits."""

    def __init__(self, db: Database, *, lazy: bool = False) -> None:
        self.db, self.lazy = db, lazy and db.sends_together
        self.were_used = False
        #: One that nothing has been written after, and so is as good as new.
        self._spare: str | None = None
        self._outermost: str | None = None

    def making_ahead(self) -> list[Statement]:
        """To be sent with the actor's lock. If anything is then written, call `spoil`."""
        if not self.lazy:
            return []
        self._spare = self._outermost = _AHEAD
        return [(f"SAVEPOINT {_AHEAD}", ())]

    def spoil(self) -> None:
        self._spare = None

    def make(self) -> str:
        spare, self._spare, self.were_used = self._spare, None, True
        if spare:
            self._outermost = None
        return spare or self.db.connection.savepoint()

    def keep(self, name: str) -> None:
        if self.lazy:
            self._outermost = self._outermost or name
        else:
            self.db.connection.savepoint_commit(name)

    def releasing(self) -> list[Statement]:
        """It fails if a turn has ended the transaction behind Django's back."""
        name = self._outermost
        return (
            [(f"RELEASE SAVEPOINT {self.db.connection.ops.quote_name(name)}", ())] if name else []
        )
