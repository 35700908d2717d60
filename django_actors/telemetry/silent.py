"""What the library reports. This one records none of it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from uuid import UUID

#: An actor type with an operation, an actor type with "", or a channel alone.
Work = tuple[str, str] | tuple[str]
Backlog = Callable[[], Iterable[tuple[Work, int]]]
#: Says that an attempt failed, and with what kind of error.
Fail = Callable[[str], None]

_NO_TRACE = nullcontext()
_NO_SPAN: AbstractContextManager[Fail] = nullcontext(lambda kind: None)


class Telemetry:
    is_on = False

    def sending(self, work: Work) -> AbstractContextManager[str | None]:
        """Around a send. Gives the trace to store."""
        return _NO_TRACE

    def processing(
        self, work: Work, id_: UUID, attempt: int, trace: str | None, links: Sequence[str | None]
    ) -> AbstractContextManager[Fail]:
        """Around an attempt. It goes on with `trace`, or starts a new one."""
        return _NO_SPAN

    def waited(self, work: Work, since: datetime | None) -> None:
        """Its first attempt is about to start."""

    def committed(self, work: Work, status: str) -> None:
        """An attempt, or an ending without one, has been committed."""

    def watch(self, backlog: Backlog) -> None:
        """From now on this process reports the backlog."""

    def flush(self) -> None:
        """The process may end without a word."""
