"""The turn that the current code is running in, if any."""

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
    db: Database
    address: Address
    request_id: UUID
    operation: Operation
    #: Messages of its batch that have ended, though their rows do not say so yet.
    ended_before: int = 0
    over: bool = False
    changed_reminders: bool = False
    tried_to_write: bool = False
    #: Named in `remind(...)`, and still waiting for the call that gives their arguments.
    unset_reminders: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.operation.label

    def __enter__(self) -> None:
        self._tokens = _current.set(self), current_route.set(Route(self.db.alias))

    def __exit__(self, *exception: object) -> None:
        self.over = True
        _current.reset(self._tokens[0])
        current_route.reset(self._tokens[1])

    def require_reminders_set(self) -> None:
        if self.unset_reminders:
            raise NonRetryableError(
                f"{self} never set the reminder {self.unset_reminders[0]!r}. Call what remind() "
                "gives with the operation's arguments, as in self.remind(self.report, after=60)()."
            )

    def about_to_write(self, alias: str | None = None) -> None:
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
    turn = _current.get()
    # A task or thread that a turn started keeps a copy of its context after it has ended.
    return None if turn is None or turn.over else turn


def refuse_inside_turn(what: object) -> None:
    if turn := current_turn():
        raise CallInsideTurn(
            f"{turn} cannot wait for {what}: two actors doing so would deadlock. "
            "Use .enqueue(), with reply_to if you need the answer."
        )
