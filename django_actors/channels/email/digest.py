"""Combine the deliveries of a digest into one mail, for the `email` channel.

A *digest* is a group of deliveries for one recipient that are sent together. The subject and body
come from the templates `django_actors/email/digest*`, which a project may override.
"""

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
    """Return the combined mail, and the payload keys (such as "cc") that lost something.

    The mail has only the addresses and headers that all of the deliveries share. Otherwise someone
    who was copied on one delivery could read the other deliveries.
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
        # An address that any delivery had only in Bcc stays in Bcc.
        bcc=[each for each in copied if not _all_in([each], cc)],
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


def _all_in(some: list[Address], others: list[Address]) -> bool:
    return {_comparable(each) for each in some} <= {_comparable(each) for each in others}


def _comparable(address: Address) -> tuple[str, str]:
    """Return what identifies an address, ignoring its display name and its domain's case."""
    return address.username, address.domain.lower()


def _shared(lists: list[list[Address]]) -> list[Address]:
    """Return the addresses that are in every list, in the order of the first list."""
    common = set.intersection(*({_comparable(each) for each in others} for others in lists))
    return [each for each in lists[0] if _comparable(each) in common]


def _omitted(mail: Mail, combined: Mail) -> list[str]:
    """Return the payload keys of `mail` whose content is not all in the combined mail."""
    kept = {
        "from": mail.sender == combined.sender,
        "cc": _all_in(mail.cc, combined.cc + combined.bcc),
        "bcc": _all_in(mail.bcc, combined.cc + combined.bcc),
        "reply_to": _all_in(mail.reply_to, combined.reply_to),
        "headers": mail.headers == combined.headers,
    }
    return [key for key, whole in kept.items() if not whole]


def _render(file: str, context: dict[str, Any]) -> str:
    """Render a digest template, preferring the project's own version of it."""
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
    """Return a template engine for projects whose `TEMPLATES` do not load apps' templates."""
    folder = Path(django_actors.__file__).parent / "templates"
    return Engine(dirs=[str(folder)], libraries={"i18n": "django.templatetags.i18n"})
