"""Make a verdict of what django-anymail says a provider answered.

A project need not have that package, so nothing here imports it.
"""

from typing import Any

from django_actors.records import Dead, Retry, Success, Verdict

_PERMANENT_ERRORS = {
    "AnymailInvalidAddress",
    "AnymailRecipientsRefused",
    "AnymailSerializationError",
    "AnymailUnsupportedFeature",
}
#: These are about the mail. Any other may be about the login, the account or the moment.
_PERMANENT_HTTP = (400, 413, 422)
_PERMANENT_STATUSES = ("invalid", "rejected")
_REFUSALS = (*_PERMANENT_STATUSES, "failed")
_MAX_ANSWER_LENGTH = 1_000


def is_permanent(error: Exception) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "AnymailAPIError" in kinds:
        return getattr(error, "status_code", None) in _PERMANENT_HTTP
    return not kinds.isdisjoint(_PERMANENT_ERRORS)


def verdict(status: Any, recipient: str) -> Verdict:
    """Judge an `AnymailStatus`. Anymail counts a mail as sent even if every address failed."""
    answers = status.recipients.items()
    # A provider may answer in lower case, and Anymail then lists our spelling too, as failed.
    taken = {to.lower(): each.message_id for to, each in answers if each.status not in _REFUSALS}
    refused = {to: each.status for to, each in answers if to.lower() not in taken}
    # A `pre_send` receiver may have changed the addresses.
    for to, refusal in refused.items():
        if to.lower() == recipient.lower() or not taken:
            return _failure(refusal, status.esp_response)
    message_id = taken.get(recipient.lower(), next(iter(taken.values()), None))
    result = {"message_id": None if message_id is None else str(message_id)}
    return Success({**result, "refused": refused} if refused else result)


def _failure(refusal: str, response: object) -> Verdict:
    answer = getattr(response, "text", "")[:_MAX_ANSWER_LENGTH]
    reason = f"The provider gave the recipient the status {refusal!r}. {answer}".strip()
    permanent = getattr(response, "status_code", None) in _PERMANENT_HTTP
    return Dead(reason) if permanent or refusal in _PERMANENT_STATUSES else Retry(reason)
