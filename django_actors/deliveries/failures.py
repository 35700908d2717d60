"""The last failures of a delivery, which its row keeps."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from django_actors.codec import clean_text, dumps
from django_actors.codec.redaction import OpenedSecrets
from django_actors.records import MAX_ERROR_LENGTH, Dead, ErrorInfo, Retry, Suppressed, Verdict
from django_actors.timing import clock

KEPT = 10
MAX_TRACEBACK_LENGTH = 8_000


def error_text(error: object) -> str:
    if isinstance(error, BaseException):
        return str(ErrorInfo.of(error))
    try:
        return clean_text(str(error), MAX_ERROR_LENGTH)
    except Exception:
        return f"({type(error).__name__}, whose __str__ failed)"


def masked(verdict: Verdict, secrets: OpenedSecrets) -> Verdict:
    """Return the verdict with none of the `secrets` in its error or reason."""
    if secrets and isinstance(verdict, Retry | Dead):
        if isinstance(verdict.error, BaseException):
            return replace(verdict, error=secrets.masked_error(verdict.error))
        return replace(verdict, error=secrets.masked_text(error_text(verdict.error)))
    if secrets and isinstance(verdict, Suppressed):
        return replace(verdict, reason=secrets.masked_text(error_text(verdict.reason)))
    return verdict


def with_another(
    earlier: Sequence[Mapping[str, Any]], cause: object, by: str, started: datetime, now: datetime
) -> str:
    """The stored list."""
    failure = {
        "at": now.isoformat(),
        "started_at": clock.utc(started).isoformat(),
        "by": by,
        "error": error_text(cause),
        "exception": None,
        "traceback": None,
    }
    if isinstance(cause, BaseException):
        parts = (clean_text(part, MAX_ERROR_LENGTH) for part in traceback.format_exception(cause))
        name = clean_text(f"{type(cause).__module__}.{type(cause).__qualname__}", 500)
        failure.update(exception=name, traceback="".join(parts)[-MAX_TRACEBACK_LENGTH:])
    return dumps([*earlier, failure][-KEPT:])
