"""Make Django's message of a mail."""

from email.headerregistry import Address
from email.policy import Policy, compat32
from typing import Any

from django.core.mail import EmailMultiAlternatives
from django.core.mail.backends import console, dummy, locmem, smtp
from django.core.mail.backends.base import BaseEmailBackend

from django_actors.channels.email.payload import Mail

_TAKE_ANY_HEADER = smtp.EmailBackend, locmem.EmailBackend, console.EmailBackend, dummy.EmailBackend


class Message(EmailMultiAlternatives):
    """It has our Message-ID wherever it is written out as MIME.

    A backend for a provider's API passes on `extra_headers` instead, and some providers refuse a
    Message-ID among them. So only Django's own backends find it there.
    """

    def __init__(
        self, mail: Mail, sender: Address, message_id: str, backend: BaseEmailBackend
    ) -> None:
        self._message_id = message_id
        #: Our Message-ID, once the backend has been given it.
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
