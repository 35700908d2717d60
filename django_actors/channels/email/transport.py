"""Hand a mail to the project's backend, and make a verdict of what the server says."""

import smtplib
from contextlib import suppress
from email.headerregistry import Address
from email.policy import Policy, compat32
from operator import itemgetter
from uuid import UUID

from django.conf import settings
from django.core import mail as django_mail
from django.core.mail import EmailMultiAlternatives
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import force_str

from django_actors.channels.email.headers import default_sender
from django_actors.channels.email.payload import Mail
from django_actors.channels.email.session import Conversation, supervise
from django_actors.channels.watchdog import Watchdog
from django_actors.logs import logger
from django_actors.records import Dead, Retry, Success, Verdict

_PERMANENT = range(500, 600)
#: It is the answer to the message, but it is about the login.
_LOGIN_REQUIRED = 530


class _Verbatim(str):
    """An ASCII header that is folded only at spaces.

    Django 6 would turn a long word into RFC 2047, which breaks the URL in a List-Unsubscribe. The
    email package leaves the folding to any value that has `name` and `fold`.
    """

    name: str

    def fold(self, *, policy: Policy) -> str:
        return compat32.clone(linesep=policy.linesep).fold(self.name, str(self))


def _header(name: str, value: str) -> str:
    if not value.isascii():
        return value
    header = _Verbatim(value)
    header.name = name
    return header


def deliver(mail: Mail, identity: UUID, channel: str) -> Verdict:
    sender = mail.sender or default_sender(settings.DEFAULT_FROM_EMAIL)
    # The sender's domain is the same on every host, as the host's own name is not.
    message_id = f"<{identity}@{sender.domain or 'localhost'}>"
    message = _message(mail, sender, message_id)
    with Watchdog(channel) as watchdog:
        conversation = Conversation(watchdog)
        try:
            sent = _send(message, conversation)
        except OSError as error:
            return _failure(error, watchdog)
    if sent == 0:
        return Retry("The mail backend reported that it sent nothing.")
    if refused := conversation.refused():
        logger.warning("The server refused %d of the copies of mail %s.", len(refused), identity)
        return Success({"message_id": message_id, "refused": refused})
    return Success({"message_id": message_id})


def _message(mail: Mail, sender: Address, message_id: str) -> EmailMultiAlternatives:
    headers = {**mail.headers, "Message-ID": message_id}
    message = EmailMultiAlternatives(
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
        message.attach_alternative(mail.html, "text/html")
    return message


def _backend() -> BaseEmailBackend:
    """A new instance. Django 6.1 has `mailers`, which also serves the older settings."""
    mailers = getattr(django_mail, "mailers", None)
    backend: BaseEmailBackend = django_mail.get_connection() if mailers is None else mailers.default
    return backend


def _send(message: EmailMultiAlternatives, conversation: Conversation) -> int:
    backend = _backend()
    if isinstance(backend, smtp.EmailBackend):
        supervise(backend, conversation)
    try:
        backend.open()
        return backend.send_messages([message])
    finally:
        # A failed goodbye must neither hide the real error nor have an accepted mail sent again.
        with suppress(Exception):
            backend.close()
        for session in conversation.sessions:
            with suppress(OSError):
                session.close()


def _failure(error: OSError, watchdog: Watchdog) -> Verdict:
    text: bytes | str
    if isinstance(error, smtplib.SMTPRecipientsRefused) and error.recipients:
        # A 421 ends the session, and smtplib then lists it after the copies refused so far.
        about, (code, text) = "the recipient", min(error.recipients.values(), key=itemgetter(0))
    elif isinstance(error, smtplib.SMTPSenderRefused):
        about, code, text = "the sender", error.smtp_code, error.smtp_error
    elif isinstance(error, smtplib.SMTPDataError):
        about, code, text = "the message", error.smtp_code, error.smtp_error
    elif isinstance(error, smtplib.SMTPAuthenticationError):
        # The server's words could repeat the password.
        return Retry(f"The mail server refused the login with {error.smtp_code}.")
    else:
        return Retry(_late(watchdog) if watchdog.expired else error)
    if watchdog.expired and code not in _PERMANENT:
        return Retry(_late(watchdog))
    reason = f"The mail server refused {about}: {code} {force_str(text, errors='replace')}"
    return Dead(reason) if code in _PERMANENT and code != _LOGIN_REQUIRED else Retry(reason)


def _late(watchdog: Watchdog) -> str:
    return f"The mail server had not taken the mail within {watchdog.deadline.seconds:g} s."
