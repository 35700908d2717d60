"""The views' error responses, which are JSON "problem documents" as RFC 9457 defines them.

An exception's own text reaches the client only if it is about what the client sent. Any other
exception gets a fixed text, so that no detail of the server leaks.
"""

from http import HTTPStatus
from typing import Any

from django.core.exceptions import BadRequest, TooManyFieldsSent
from django.core.signals import got_request_exception
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.utils.log import log_response

from django_actors import exceptions

#: The `Retry-After` header of every 503.
RETRY_AFTER_SECONDS = 1


def problem(status: int, reason: str, detail: str, **members: Any) -> HttpResponse:
    """Return a problem document, with `members` as its extra fields.

    `reason` is a fixed word for a client's code to test, and `detail` is a sentence for people. The
    document has no `type`, so the RFC wants its title to be the standard phrase of the status.
    """
    document = {"title": HTTPStatus(status).phrase, "status": status, "reason": reason}
    return JsonResponse(
        {**document, "detail": detail, **members},
        status=status,
        content_type="application/problem+json",
        headers={"Retry-After": RETRY_AFTER_SECONDS} if status == 503 else None,
    )


def refused() -> HttpResponse:
    return problem(403, "refused", "You may not do this.")


def not_found() -> HttpResponse:
    return problem(404, "not_found", "There is nothing here that you may see.")


def problem_for(request: HttpRequest, error: Exception) -> HttpResponse:
    """Return the response for an exception that a view raised."""
    match error:
        case exceptions.InvalidPayload() | BadRequest():
            return problem(400, "bad_input", str(error))
        case TooManyFieldsSent():
            return problem(400, "bad_input", "The request has too many parameters.")
        case exceptions.PayloadTooLarge():
            return problem(413, "too_large", str(error))
        case Http404():
            return not_found()
        case exceptions.IdempotencyConflict():
            detail = "This Idempotency-Key stands for another request. Use a new key for each."
            return problem(422, "key_reused", detail)
        case exceptions.MessagePruned():
            return problem(410, "pruned", str(error))
        case exceptions.MessageGone():
            detail = "The message is gone: its actor was destroyed, or it was pruned."
            return problem(410, "gone", detail)
        case exceptions.MailboxFull():
            return problem(503, "full", "Too many messages are waiting. Nothing was stored.")
        case exceptions.ActorBusy():
            return problem(503, "busy", "The actor or its database is busy. Nothing was stored.")
    return _unexpected(request, error)


def _unexpected(request: HttpRequest, error: Exception) -> HttpResponse:
    """Return a 500, and report the error as Django would, to error trackers and to ADMINS."""
    got_request_exception.send(sender=None, request=request)
    detail = "The request may or may not have been stored. Send it again with the same key."
    response = problem(500, "error", detail)
    log_response(
        "Internal Server Error: %s",
        request.path,
        response=response,
        request=request,
        exception=error,
    )
    return response
