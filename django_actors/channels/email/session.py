"""Make Django's SMTP backend keep to a deadline, and tell which addresses the server refused."""

import smtplib
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from django.core.mail.backends.smtp import EmailBackend
from django.core.mail.utils import DNS_NAME

from django_actors.channels.watchdog import Watchdog

_ACCEPTED = (250, 251)


@dataclass(slots=True)
class Conversation:
    watchdog: Watchdog
    answers: list[tuple[str, int]] = field(default_factory=list)
    sessions: list[smtplib.SMTP] = field(default_factory=list)

    def refused(self) -> dict[str, int]:
        return {address: code for address, code in self.answers if code not in _ACCEPTED}


class _Session(smtplib.SMTP):
    conversation: Conversation

    def _get_socket(self, host: str, port: int, timeout: object) -> socket.socket:
        watchdog = self.conversation.watchdog
        step = timeout if isinstance(timeout, int | float) else None
        return watchdog.connect(watchdog.resolve(host, port), step)

    def rcpt(self, recip: str, options: Sequence[str] = ()) -> tuple[int, bytes]:
        code, text = super().rcpt(recip, options)
        if code not in _ACCEPTED and not self.conversation.answers:
            # The first is the recipient. smtplib would go on, send the copies and report success.
            raise smtplib.SMTPRecipientsRefused({recip: (code, text)})
        self.conversation.answers.append((smtplib.quoteaddr(recip)[1:-1], code))
        return code, text


def supervise(backend: EmailBackend, conversation: Conversation) -> None:
    """Have this one instance, which no other code holds, talk through a `_Session`."""
    # Django looks this name up on its first connection, and keeps it.
    conversation.watchdog.wait_for(DNS_NAME.get_fqdn)
    backend_class: type = type(backend)
    own_class: type = backend.connection_class
    session_class = _session_class(own_class)

    def connect(*args: Any, **kwargs: Any) -> smtplib.SMTP:
        # The constructor connects, so the conversation has to be there before it runs.
        session = session_class.__new__(session_class)
        session.conversation = conversation
        conversation.sessions.append(session)
        session_class.__init__(session, *args, **kwargs)
        return session

    backend.__class__ = _with_settable_connection_class(backend_class)
    vars(backend).update(connection_class=connect, fail_silently=False)


@cache
def _session_class(own: type) -> type[_Session]:
    """`SMTP_SSL` comes first, so that it wraps the socket that `_Session` opens."""
    return _Session if own is smtplib.SMTP else type(own.__name__, (own, _Session), {})


@cache
def _with_settable_connection_class(backend: type) -> type:
    """A subclass, so that a project's own subclass of the backend keeps its behaviour."""
    return type(backend.__name__, (backend,), {"connection_class": None})
