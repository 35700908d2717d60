"""Make one mail of many."""

from email.headerregistry import Address
from functools import cache
from pathlib import Path
from typing import Any

from django.template import Context, Engine, Template, TemplateDoesNotExist, loader

import django_actors
from django_actors.channels.email.payload import Mail, read_mail
from django_actors.logs import logger
from django_actors.records import Digest


def combine(digest: Digest) -> tuple[Mail, list[str]]:
    """The mail, and the payload keys from which something had to be left out.

    It has only the addresses and headers that all of its rows share. Otherwise someone copied on
    one row would read the others.
    """
    mails = [read_mail(digest.recipient, row.payload) for row in digest.deliveries]
    context = {"digest": digest, "recipient": digest.recipient, "mails": mails}
    first = mails[0]
    cc = _shared([mail.cc for mail in mails])
    copied = _shared([mail.cc + mail.bcc for mail in mails])
    combined = Mail(
        to=first.to,
        subject=" ".join(_render("digest_subject.txt", context).split()),
        body=_render("digest.txt", context),
        html=_render("digest.html", context) if any(mail.html for mail in mails) else "",
        sender=first.sender if all(mail.sender == first.sender for mail in mails) else None,
        cc=cc,
        # Whoever any row hid stays hidden.
        bcc=[each for each in copied if not _among([each], cc)],
        reply_to=_shared([mail.reply_to for mail in mails]),
        headers={
            name: value
            for name, value in first.headers.items()
            if all(mail.headers.get(name) == value for mail in mails)
        },
        attachments=list(dict.fromkeys(each for mail in mails for each in mail.attachments)),
    )
    omitted = sorted({key for mail in mails for key in _omitted(mail, combined)})
    if omitted:
        logger.warning(
            "The rows of digest %s differ in %s. Its mail has only what they all share.",
            digest.digest_id,
            ", ".join(omitted),
        )
    return combined, omitted


def _among(some: list[Address], others: list[Address]) -> bool:
    return {_mailbox(each) for each in some} <= {_mailbox(each) for each in others}


def _mailbox(address: Address) -> tuple[str, str]:
    return address.username, address.domain.lower()


def _shared(lists: list[list[Address]]) -> list[Address]:
    common = set.intersection(*({_mailbox(each) for each in others} for others in lists))
    return [each for each in lists[0] if _mailbox(each) in common]


def _omitted(mail: Mail, combined: Mail) -> list[str]:
    kept = {
        "from": mail.sender == combined.sender,
        "cc": _among(mail.cc, combined.cc + combined.bcc),
        "bcc": _among(mail.bcc, combined.cc + combined.bcc),
        "reply_to": _among(mail.reply_to, combined.reply_to),
        "headers": mail.headers == combined.headers,
    }
    return [key for key, whole in kept.items() if not whole]


def _render(file: str, context: dict[str, Any]) -> str:
    name = f"django_actors/email/{file}"
    try:
        found = loader.get_template(name)
    except TemplateDoesNotExist:
        template = _own_engine().get_template(name)
    else:
        inner = getattr(found, "template", None)
        if not isinstance(inner, Template):
            return found.render(context)
        template = inner
    # Django escapes for HTML whatever the file's extension, which would put &amp; into plain text.
    return template.render(Context(context, autoescape=file.endswith(".html")))


@cache
def _own_engine() -> Engine:
    """For a project whose TEMPLATES do not reach the templates of its apps."""
    folder = Path(django_actors.__file__).parent / "templates"
    return Engine(dirs=[str(folder)], libraries={"i18n": "django.templatetags.i18n"})
