"""The library's two loggers, `django_actors` and `django_actors.worker`."""

import logging
import traceback
from typing import Any


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """Prints any exception from a project's log filter or handler, so logging cannot fail work."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)
        except Exception:
            traceback.print_exc()


logger = _Logger(logging.getLogger("django_actors"))
worker_logger = _Logger(logging.getLogger("django_actors.worker"))
