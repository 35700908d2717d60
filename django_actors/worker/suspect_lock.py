"""A crash ends a whole process, so its databases take turns to run a send that is suspected."""

import threading
import time

from django_actors.conf import settings


class SuspectLock:
    """It is held as long as a claim is, so a loop whose database has gone does not keep it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: object = None
        self._until = 0.0

    @property
    def is_free(self) -> bool:
        return time.monotonic() >= self._until

    def hold(self, holder: object) -> bool:
        """Take it, or keep it for longer. False if another has it."""
        with self._lock:
            if self.is_free or self._holder is holder:
                self._holder, self._until = holder, time.monotonic() + settings.CLAIM_TTL
            return self._holder is holder

    def leave(self, holder: object) -> None:
        with self._lock:
            if self._holder is holder:
                self._holder, self._until = None, 0.0
