"""Send a `Mail` through the project's mail backend, and turn the outcome into a verdict.

A *verdict* tells the outbox what to do with the delivery: `Success`, `Retry`, `Dead` (never try
again) or `Suppressed` (deliberately not sent). `deliver` is the entry point.

Any backend works, and two kinds get more care. Django's SMTP backend is made to connect through a
`Watchdog`, which enforces one deadline for the whole send, and to record which addresses the server
refused. A django-anymail backend's errors and statuses are read to tell a permanent failure from a
temporary one.
"""

from __future__ import annotations

import smtplib
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.headerregistry import Address
from email.policy import Policy, compat32
from functools import cache
from operator import itemgetter
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core import mail as django_mail
from django.core.mail import EmailMultiAlternatives
from django.core.mail.backends import console, dummy, locmem, smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.utils import DNS_NAME
from django.utils.encoding import force_str

from django_actors.channels.email.payload import Mail, default_sender
from django_actors.channels.watchdog import Watchdog
from django_actors.logs import logger
from django_actors.records import Dead, Retry, Success, Suppressed, Verdict

#: SMTP reply codes that mean that trying again will not help.
_PERMANENT_SMTP = range(500, 600)
#: This code in that range is retried, because the fault is in the login and not in the mail.
_LOGIN_REQUIRED = 530

#: Django's own backends, which accept a Message-ID among a message's extra headers.
_TAKE_ANY_HEADER = smtp.EmailBackend, locmem.EmailBackend, console.EmailBackend, dummy.EmailBackend

#: SMTP reply codes that accept a recipient.
_ACCEPTED = (250, 251)

_PERMANENT_ANYMAIL_ERRORS = {
    "AnymailInvalidAddress",
    "AnymailRecipientsRefused",
    "AnymailSerializationError",
    "AnymailUnsupportedFeature",
}
#: HTTP statuses by which a provider's API blames the mail itself. Any other status may be due to
#: the login, the account or a temporary fault, and is retried.
_PERMANENT_HTTP = (400, 413, 422)
#: Anymail's statuses for a recipient who was refused for good, and who was refused at all.
_PERMANENT_STATUSES = ("invalid", "rejected")
_REFUSALS = (*_PERMANENT_STATUSES, "failed")
#: The most characters of a provider's response that go into the stored error.
_MAX_ANSWER_LENGTH = 1_000


@dataclass(slots=True)
class _Conversation:
    """What one send shares with its SMTP sessions. It stays empty with any other backend."""

    watchdog: Watchdog
    #: Each address that was offered to the server, with the server's reply code.
    answers: list[tuple[str, int]] = field(default_factory=list)
    sessions: list[smtplib.SMTP] = field(default_factory=list)

    def refused(self) -> dict[str, int]:
        return {address: code for address, code in self.answers if code not in _ACCEPTED}


def deliver(mail: Mail, identity: UUID, channel: str) -> Verdict:
    """Send the mail within the channel's time-out, and return the verdict.

    `identity` is the id of the delivery or digest. The Message-ID is made from it, so every attempt
    has the same Message-ID.
    """
    sender = mail.sender or default_sender(str(settings.DEFAULT_FROM_EMAIL))
    with Watchdog(channel) as watchdog:
        backend, conversation = _backend(), _Conversation(watchdog)
        # The Message-ID uses the sender's domain, since the host's name could differ on a retry.
        message = _Message(mail, sender, f"<{identity}@{sender.domain or 'localhost'}>", backend)
        try:
            sent = _send(backend, message, conversation)
        except Exception as error:
            if _is_permanent_anymail_error(error):
                return Dead(error)
            if isinstance(error, OSError):
                return _smtp_failure(error, watchdog)
            raise
    status = getattr(message, "anymail_status", None)
    if sent == 0:
        if status and not backend.fail_silently:
            return Suppressed("A receiver of Anymail's pre_send signal cancelled the mail.")
        return Retry("The mail backend reported that it sent nothing.")
    verdict = (
        _anymail_verdict(status, mail.to.addr_spec) if status else _success(message, conversation)
    )
    if isinstance(verdict, Success) and (refused := verdict.result.get("refused")):
        logger.warning("The server refused %d of the copies of mail %s.", len(refused), identity)
    return verdict


def _success(message: _Message, conversation: _Conversation) -> Success:
    result, refused = {"message_id": message.known_as}, conversation.refused()
    return Success({**result, "refused": refused} if refused else result)


def _backend() -> BaseEmailBackend:
    """Return a new mail backend. Django 6.1's `mailers` also honours the older settings."""
    mailers = getattr(django_mail, "mailers", None)
    backend: BaseEmailBackend = django_mail.get_connection() if mailers is None else mailers.default
    return backend


def _send(backend: BaseEmailBackend, message: _Message, conversation: _Conversation) -> int:
    """Open the backend, send the message, close the backend, and return the number sent."""
    if isinstance(backend, smtp.EmailBackend):
        _use_own_session(backend, conversation)
    try:
        backend.open()
        return backend.send_messages([message])
    finally:
        # A failure to close must not hide the real error, or cause an accepted mail to be retried.
        with suppress(Exception):
            backend.close()
        for session in conversation.sessions:
            with suppress(OSError):
                session.close()


def _smtp_failure(error: OSError, watchdog: Watchdog) -> Verdict:
    """Return the verdict for an SMTP or network error. Only a permanent refusal is `Dead`."""
    text: bytes | str
    if isinstance(error, smtplib.SMTPRecipientsRefused) and error.recipients:
        # A 421 ends the session, and smtplib then lists it along with the Cc and Bcc addresses
        # refused so far. The lowest code is taken, so that a refused copy does not end the
        # delivery.
        about, (code, text) = "the recipient", min(error.recipients.values(), key=itemgetter(0))
    elif isinstance(error, smtplib.SMTPSenderRefused):
        about, code, text = "the sender", error.smtp_code, error.smtp_error
    elif isinstance(error, smtplib.SMTPDataError):
        about, code, text = "the message", error.smtp_code, error.smtp_error
    elif isinstance(error, smtplib.SMTPAuthenticationError):
        # The server's text is left out, since it could repeat the password.
        return Retry(f"The mail server refused the login with {error.smtp_code}.")
    else:
        return Retry(_timeout_text(watchdog) if watchdog.expired else error)
    if watchdog.expired and code not in _PERMANENT_SMTP:
        return Retry(_timeout_text(watchdog))
    reason = f"The mail server refused {about}: {code} {force_str(text, errors='replace')}"
    return Dead(reason) if code in _PERMANENT_SMTP and code != _LOGIN_REQUIRED else Retry(reason)


def _timeout_text(watchdog: Watchdog) -> str:
    return f"The mail server had not taken the mail within {watchdog.deadline.seconds:g} s."


# Building Django's message


class _Message(EmailMultiAlternatives):
    """Django's message for a `Mail`, with a Message-ID that this library chose.

    A backend for a provider's API passes `extra_headers` on, and some providers refuse a Message-ID
    among them. So only Django's own backends get the id there. Any other backend gets the id only
    if it calls `message()` to write the mail as MIME.
    """

    def __init__(
        self, mail: Mail, sender: Address, message_id: str, backend: BaseEmailBackend
    ) -> None:
        self._message_id = message_id
        #: The Message-ID if the backend has been given it, or else None. It goes in the result.
        self.known_as = message_id if isinstance(backend, _TAKE_ANY_HEADER) else None
        headers = {**mail.headers, "Message-ID": message_id} if self.known_as else mail.headers
        super().__init__(
            subject=mail.subject,
            body=mail.body,
            from_email=str(sender),
            to=[str(mail.to)],
            cc=[str(each) for each in mail.cc],
            bcc=[str(each) for each in mail.bcc],
            reply_to=[str(each) for each in mail.reply_to],
            headers={name: _header(name, value) for name, value in headers.items()},
        )
        if mail.html:
            self.attach_alternative(mail.html, "text/html")
        for attachment in mail.attachments:
            self.attach(*attachment)

    def message(self, **options: Any) -> Any:
        mime = super().message(**options)
        if "Message-ID" not in self.extra_headers:
            mime.replace_header("Message-ID", _header("Message-ID", self._message_id))
            self.known_as = self._message_id
        return mime


class _VerbatimHeader(str):
    """An ASCII header value that is folded only at spaces, and never encoded.

    Django 6 would encode a long word by RFC 2047, which breaks the URL in a List-Unsubscribe
    header. Python's email package lets a value fold itself if the value has `name` and `fold`.
    """

    name: str

    def fold(self, *, policy: Policy) -> str:
        return compat32.clone(linesep=policy.linesep).fold(self.name, str(self))


def _header(name: str, value: str) -> str:
    if not value.isascii():
        return value
    header = _VerbatimHeader(value)
    header.name = name
    return header


# Controlling the SMTP session


class _Session(smtplib.SMTP):
    """An SMTP client that connects through the watchdog, and records each recipient's reply."""

    conversation: _Conversation

    def _get_socket(self, host: str, port: int, timeout: object) -> socket.socket:
        watchdog = self.conversation.watchdog
        step = timeout if isinstance(timeout, int | float) else None
        return watchdog.connect(watchdog.resolve(host, port), step)

    def rcpt(self, recip: str, options: Sequence[str] = ()) -> tuple[int, bytes]:
        code, text = super().rcpt(recip, options)
        if code not in _ACCEPTED and not self.conversation.answers:
            # The first address is the delivery's recipient. Without this, smtplib would send to the
            # Cc and Bcc addresses alone, and report success.
            raise smtplib.SMTPRecipientsRefused({recip: (code, text)})
        self.conversation.answers.append((smtplib.quoteaddr(recip)[1:-1], code))
        return code, text


def _use_own_session(backend: smtp.EmailBackend, conversation: _Conversation) -> None:
    """Patch one SMTP backend instance, which no other code holds, to connect with a `_Session`."""
    # Django looks up this host's name on its first connection, with no time-out, and caches it.
    # Looking the name up here puts that under the deadline.
    conversation.watchdog.wait_for(DNS_NAME.get_fqdn)
    backend_class: type = type(backend)
    own_class: type = backend.connection_class
    session_class = _session_class(own_class)

    def connect(*args: Any, **kwargs: Any) -> smtplib.SMTP:
        # The constructor connects, so `conversation` must be set before the constructor runs.
        session = session_class.__new__(session_class)
        session.conversation = conversation
        conversation.sessions.append(session)
        session_class.__init__(session, *args, **kwargs)
        return session

    backend.__class__ = _with_settable_connection_class(backend_class)
    vars(backend).update(connection_class=connect, fail_silently=False)


@cache
def _session_class(own: type) -> type[_Session]:
    """Return a class that combines the backend's own connection class with `_Session`.

    The backend's class comes first, so that `SMTP_SSL` wraps the socket that `_Session` opens.
    """
    return _Session if own is smtplib.SMTP else type(own.__name__, (own, _Session), {})


@cache
def _with_settable_connection_class(backend: type) -> type:
    """Return a subclass of the backend in which `connection_class` is not a read-only property."""
    return type(backend.__name__, (backend,), {"connection_class": None})


# Reading django-anymail's results. The package is optional, so it is never imported.


def _is_permanent_anymail_error(error: Exception) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "AnymailAPIError" in kinds:
        return getattr(error, "status_code", None) in _PERMANENT_HTTP
    return not kinds.isdisjoint(_PERMANENT_ANYMAIL_ERRORS)


def _anymail_verdict(status: Any, recipient: str) -> Verdict:
    """Return the verdict for an `AnymailStatus`.

    Anymail counts a mail as sent even if every address failed, so each address is checked.
    """
    answers = status.recipients.items()
    # A provider may answer in lower case. Anymail then also lists the original spelling, as failed,
    # so addresses are compared in lower case.
    accepted = {to.lower(): each.message_id for to, each in answers if each.status not in _REFUSALS}
    refused = {to: each.status for to, each in answers if to.lower() not in accepted}
    # A receiver of Anymail's `pre_send` signal may have replaced the recipient. So the send also
    # fails if no address at all was accepted.
    for to, refusal in refused.items():
        if to.lower() == recipient.lower() or not accepted:
            return _anymail_failure(refusal, status.esp_response)
    message_id = accepted.get(recipient.lower(), next(iter(accepted.values()), None))
    result = {"message_id": None if message_id is None else str(message_id)}
    return Success({**result, "refused": refused} if refused else result)


def _anymail_failure(refusal: str, response: object) -> Verdict:
    answer = getattr(response, "text", "")[:_MAX_ANSWER_LENGTH]
    reason = f"The provider gave the recipient the status {refusal!r}. {answer}".strip()
    permanent = getattr(response, "status_code", None) in _PERMANENT_HTTP
    return Dead(reason) if permanent or refusal in _PERMANENT_STATUSES else Retry(reason)
