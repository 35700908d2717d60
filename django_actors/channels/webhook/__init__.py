"""The built-in `webhook` channel, which sends each delivery as a signed HTTP POST.

`channels/__init__.py` registers `check` and `send`. The URL and the signing secrets are not stored
with a delivery: the project's `WEBHOOK_ENDPOINT` function returns them for each attempt.
`request.py` builds the request, and `exchange.py` sends it and reads the reply.
"""

import traceback
from pathlib import Path
from typing import Any

from django_actors.channels.watchdog import Watchdog
from django_actors.conf import settings
from django_actors.exceptions import ActorError, InvalidPayload, NonRetryableError
from django_actors.records import ClaimedDelivery, Endpoint, Retry, Suppressed, Verdict
from django_actors.registry.channels import backoff_of
from django_actors.timing import clock

_SETTING = 'DJANGO_ACTORS["WEBHOOK_ENDPOINT"]'
_NOT_SET = (
    f"Channel 'webhook' needs {_SETTING}, which is not set. Point it at a function that takes "
    "the delivery and returns an outbox.Endpoint, or None to send nothing."
)


def check(recipient: str, payload: Any) -> None:
    """Raise `InvalidPayload` at enqueue time if `WEBHOOK_ENDPOINT` is not set."""
    if settings.WEBHOOK_ENDPOINT is None:
        raise InvalidPayload(_NOT_SET)


def send(delivery: ClaimedDelivery) -> Verdict:
    """Look up the delivery's endpoint, POST the payload to it, and return the outcome."""
    # Imported here, so that a process which sends no webhook never loads urllib3.
    from django_actors.channels.webhook.exchange import post

    with Watchdog(delivery.channel) as watchdog:
        endpoint = _look_up_endpoint(delivery)
        if endpoint is None:
            return Suppressed(f"{_SETTING} gave no endpoint.")
        if not isinstance(endpoint, Endpoint):
            kind = type(endpoint).__name__
            return Retry(f"{_SETTING} returned {kind}, expected an outbox.Endpoint or None.")
        verdict = post(delivery, endpoint, watchdog)
    if isinstance(verdict, Retry) and verdict.after is not None:
        # Retry-After may lengthen the channel's backoff but not shorten it. A receiver that always
        # asks for one second would otherwise use up all the attempts within moments.
        asked = clock.duration(verdict.after, "Retry-After")
        return Retry(
            verdict.error, after=max(asked, backoff_of(delivery.channel, delivery.attempts + 1))
        )
    return verdict


def _look_up_endpoint(delivery: ClaimedDelivery) -> object:
    """Call `WEBHOOK_ENDPOINT`. If it raises, report where, but not the exception's text."""
    function = settings.WEBHOOK_ENDPOINT
    if function is None:
        raise ActorError(_NOT_SET)
    try:
        return function(delivery)
    except Exception as error:
        kind = NonRetryableError if isinstance(error, NonRetryableError) else ActorError
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        failure = kind(
            f"{_SETTING} raised {type(error).__name__} at {' > '.join(places[:8])}. "
            "Its text is left out, since it may hold a secret."
        )
    # Raised outside the `except` block, the error has no `__context__` through which an error
    # tracker could record the original exception.
    raise failure
