import time
from collections import deque

from django_actors.identifiers import Address

FIRST_PATIENCE = 2.0


class Suspects:
    """Actors whose next message must run alone, while the worker waits for its sends to end.

    No send starts during that wait. So behind a slow one the worker gives up, sends as usual for a
    while, and then waits twice as long: neither the suspects nor the other channels wait for good.
    """

    def __init__(self) -> None:
        self.queue: deque[Address] = deque()
        self._patience = FIRST_PATIENCE
        self._since: float | None = None

    def want_solitude(self) -> bool:
        if not self.queue:
            return False
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since > self._patience:
            self._since = now + self._patience
            self._patience *= 2
        return now >= self._since

    def take(self) -> Address:
        self._patience, self._since = FIRST_PATIENCE, None
        return self.queue.popleft()
