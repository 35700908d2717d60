"""The turn that the current code is running in, if any."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID

from django_actors.exceptions import CallInsideTurn, QueryMutatedState
from django_actors.identifiers import Address


@dataclass(slots=True)
class Turn:
    address: Address
    request_id: UUID
    operation: str
    is_query: bool
    #: Messages of its batch that have ended, though their rows do not say so yet.
    ended_before: int = 0
    over: bool = False
    changed_reminders: bool = False
    tried_to_write: bool = False
    #: Named in `remind(...)`, and still waiting for the call that gives their arguments.
    unset_reminders: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.address.actor_type}.{self.operation}"

    def about_to_write(self) -> None:
        if self.is_query:
            self.tried_to_write = True
            raise QueryMutatedState(f"{self} is a query, but writes. Make it an @operation.")


current: ContextVar[Turn | None] = ContextVar("django_actors_turn", default=None)


def current_turn() -> Turn | None:
    turn = current.get()
    # A task or thread that a turn started keeps a copy of its context after it has ended.
    return None if turn is None or turn.over else turn


def refuse_inside_turn(what: object) -> None:
    if turn := current_turn():
        raise CallInsideTurn(
            f"{turn} cannot wait for {what}: two actors doing so would deadlock. "
            "Use .enqueue(), with reply_to if you need the answer."
        )
