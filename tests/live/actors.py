"""An actor with live queries. Spawned processes know it once `tests.live` is installed."""

import time
from contextvars import ContextVar
from decimal import Decimal

from django.utils import translation

from django_actors import Actor, operation, query
from django_actors.exceptions import Rejected
from tests.testapp.models import Note

viewer = ContextVar("viewer", default=None)


class Board(Actor):
    actor_type = "live.Board"

    text: str = ""
    count: int = 0

    @operation
    def write(self, text: str, seconds: float = 0) -> int:
        time.sleep(seconds)
        self.text, self.count = text, self.count + 1
        return self.count

    @operation
    def refuse(self, text: str) -> None:
        self.text = text
        raise Rejected("no", "No.")

    @operation
    def note(self, text: str) -> None:
        Note.objects.create(text=text)

    @operation
    def copy(self, other: str) -> None:
        self.text = Board.ref(other).read.peek()

    @query(live=True)
    def read(self, prefix: str = "") -> str:
        if self.text == "broken":
            raise ValueError("a secret of the server's")
        if self.text == "closed":
            raise Rejected("closed", "The board is closed.")
        return prefix + self.text

    @query(live=True)
    def counted(self, scale: Decimal = Decimal(1)) -> Decimal:
        return self.count * scale

    @query(live=True)
    def notes(self) -> int:
        return Note.objects.count()

    @query(live=True)
    def execution_context(self) -> list[int | str | None]:
        return [self.count, viewer.get(), translation.get_language()]

    @query
    def plain(self) -> str:
        return self.text
