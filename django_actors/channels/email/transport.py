"""Hand a mail to the project's backend, and make a verdict of what the server says."""

import smtplib
from contextlib import suppress
from operator import itemgetter
from uuid import UUID

from django.conf import settings
from django.core import mail as django_mail
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import force_str

from django_actors.channels.email import providers
from django_actors.channels.email.headers import default_sender
from django_actors.channels.email.message import Message
from django_actors.channels.email.payload import Mail
from django_actors.channels.email.session import Conversation, supervise
from django_actors.channels.watchdog import Watchdog
from django_actors.logs import logger
from django_actors.records import Dead, Retry, Success, Suppressed, Verdict

_PERMANENT = range(500, 600)
#: It is the answer to the message, but it is about the login.
_LOGIN_REQUIRED = 530


def deliver(mail: Mail, identity: UUID, channel: str) -> Verdict:
    sender = mail.sender or default_sender(settings.DEFAULT_FROM_EMAIL)
    with Watchdog(channel) as watchdog:
        backend, conversation = _backend(), Conversation(watchdog)
        # The sender's domain is the same on every host, as the host's own name is not.
        message = Message(mail, sender, f"<{identity}@{sender.domain or 'localhost'}>", backend)
        try:
            sent = _send(backend, message, conversation)
        except Exception as error:
            if providers.is_permanent(error):
                return Dead(error)
            if isinstance(error, OSError):
                return _failure(error, watchdog)
            raise
    status = getattr(message, "anymail_status", None)
    if sent == 0:
        if status and not backend.fail_silently:
            return Suppressed("A receiver of Anymail's pre_send signal cancelled the mail.")
        return Retry("The mail backend reported that it sent nothing.")
    verdict = (
        providers.verdict(status, mail.to.addr_spec) if status else _taken(message, conversation)
    )
    if isinstance(verdict, Success) and (refused := verdict.result.get("refused")):
        logger.warning("The server refused %d of the copies of mail %s.", len(refused), identity)
    return verdict


def _taken(message: Message, conversation: Conversation) -> Success:
    result, refused = {"message_id": message.known_as}, conversation.refused()
    return Success({**result, "refused": refused} if refused else result)


def _backend() -> BaseEmailBackend:
    """A new instance. Django 6.1 has `mailers`, which also serves the older settings."""
    mailers = getattr(django_mail, "mailers", None)
    backend: BaseEmailBackend = django_mail.get_connection() if mailers is None else mailers.default
    return backend


def _send(backend: BaseEmailBackend, message: Message, conversation: Conversation) -> int:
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
