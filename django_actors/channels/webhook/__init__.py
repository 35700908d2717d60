"""The `webhook` channel: a signed POST to the endpoint that the project looks up."""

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
    if settings.WEBHOOK_ENDPOINT is None:
        raise InvalidPayload(_NOT_SET)


def send(delivery: ClaimedDelivery) -> Verdict:
    # Imported here, so that a process which sends no webhook never loads urllib3.
    from django_actors.channels.webhook.exchange import post

    with Watchdog(delivery.channel) as watchdog:
        endpoint = _look_up(delivery)
        if endpoint is None:
            return Suppressed(f"{_SETTING} gave no endpoint.")
        if not isinstance(endpoint, Endpoint):
            kind = type(endpoint).__name__
            return Retry(f"{_SETTING} returned {kind}, expected an outbox.Endpoint or None.")
        verdict = post(delivery, endpoint, watchdog)
    if isinstance(verdict, Retry) and verdict.after is not None:
        # A receiver that keeps asking for a second would otherwise use up a day's attempts at once.
        asked = clock.duration(verdict.after, "Retry-After")
        return Retry(
            verdict.error, after=max(asked, backoff_of(delivery.channel, delivery.attempts + 1))
        )
    return verdict


def _look_up(delivery: ClaimedDelivery) -> object:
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
    # Raised out here, it has no __context__ for an error tracker to follow.
    raise failure
