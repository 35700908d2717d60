from datetime import datetime
from decimal import Decimal
from typing import Any

from django_actors import Actor, operation
from tests.codec.shapes import Line


class Till(Actor):
    actor_type = "http.Till"
    max_mailbox_length = 2

    @operation
    def ring(self, lines: list[Line], at: datetime) -> tuple[list[Line], datetime]:
        return lines, at

    @operation
    def echo(self, value: Any = "default") -> Any:
        return value

    @operation
    def own(self, owner: int, price: Decimal) -> str:
        return f"{self.actor_id} {owner} {price!r} {self.current_message.idempotency_key}"

    @operation(internal=True)
    def empty(self) -> None: ...
