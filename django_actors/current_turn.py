"""The turn that the current code is running in, if any.

A *turn* is one run of an actor's operation or query. An operation's turn is part of a transaction
that holds the actor's lock. The mailbox engine enters a `Turn` around the project's method. Other
code asks `current_turn()`, because a turn has rules of its own: its sends are trusted, they must
commit with it, and it may not wait for other work.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING
from uuid import UUID

from django.db import connections

from django_actors.exceptions import CallInsideTurn, NonRetryableError, QueryMutatedState
from django_actors.identifiers import Address
from django_actors.routing import Route, current_route

if TYPE_CHECKING:
    from django_actors.db import Database
    from django_actors.registry import Operation


@dataclass
class Turn:
    """One running turn. As a context manager it becomes the current turn, on its own database."""

    db: Database
    address: Address
    request_id: UUID
    operation: Operation
    #: How many earlier turns of this actor will commit together with this one. Their messages are
    #: still pending in the database, but must not count towards `max_mailbox_length`.
    earlier_turns: int = 0
    has_ended: bool = False
    #: Whether it has cancelled or moved a reminder that was already among the pending messages.
    changed_reminders: bool = False
    #: Whether a query has tried to write. That fails the query even if it caught the exception.
    tried_to_write: bool = False
    #: The names given to `remind(...)` whose result has not yet been called with the arguments.
    incomplete_reminders: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.operation.label

    def __enter__(self) -> None:
        self._turn_token = _current.set(self)
        self._route_token = current_route.set(Route(self.db.alias))

    def __exit__(self, *exception: object) -> None:
        self.has_ended = True
        _current.reset(self._turn_token)
        current_route.reset(self._route_token)

    def require_reminders_set(self) -> None:
        """Fail a turn that called `remind(...)`, but never called its result."""
        if self.incomplete_reminders:
            name = self.incomplete_reminders[0]
            raise NonRetryableError(
                f"{self} never set the reminder {name!r}. Call what remind() "
                "gives with the operation's arguments, as in self.remind(self.report, after=60)()."
            )

    def about_to_write(self, alias: str | None = None) -> None:
        """Raise unless this turn may write, and a write on `alias` would commit with the turn."""
        if self.operation.is_query:
            self.tried_to_write = True
            raise QueryMutatedState(f"{self} is a query, but writes. Make it an @operation.")
        if alias not in (None, self.db.alias):
            raise NonRetryableError(
                f"{self} runs on the database {self.db.alias!r}, so what it sent to {alias!r} "
                "would not commit with it. Enqueue a delivery, and have its channel send there."
            )
        if connections[self.db.alias] is not self.db.connection:
            raise NonRetryableError(
                f"{self} sends from another thread, whose connection would commit even if the "
                "turn did not. Send from the turn's own code, or run async code with "
                "asgiref.sync.async_to_sync instead of asyncio.run."
            )


_current: ContextVar[Turn | None] = ContextVar("django_actors_turn", default=None)


def current_turn() -> Turn | None:
    """Return the turn that the calling code runs in, or None."""
    turn = _current.get()
    # An asyncio task or a thread that a turn started may have a copy of the turn's context
    # variables, and may outlive the turn.
    return None if turn is None or turn.has_ended else turn


def refuse_inside_turn(what: object) -> None:
    """Raise `CallInsideTurn` if a turn is running. `what` names what the caller would wait for."""
    if turn := current_turn():
        raise CallInsideTurn(
            f"{turn} cannot wait for {what}: two actors doing so would deadlock. "
            "Use .enqueue(), with reply_to if you need the answer."
        )
