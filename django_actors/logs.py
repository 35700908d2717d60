"""The library's loggers. A project's filter or handler that raises never disturbs the work."""

import logging
import traceback
from typing import Any


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)
        except Exception:
            traceback.print_exc()


logger = _Logger(logging.getLogger("django_actors"))
worker_logger = _Logger(logging.getLogger("django_actors.worker"))
