"""The built-in `email` channel, which sends each delivery through Django's mail backend.

`channels/__init__.py` registers the three functions below. `payload.py` validates a delivery's
payload as a `Mail`, `digest.py` combines several mails into one, and `transport.py` sends a mail.
Those modules are imported on first use, so that a process which sends no mail never loads smtplib.

A send returns a *verdict*, which tells the outbox what to do with the delivery: `Success`, `Retry`,
`Dead` or `Suppressed`.
"""

from typing import Any

from django_actors.records import ClaimedDelivery, Digest, Success, Verdict


def check(recipient: str, payload: Any) -> None:
    """Raise `InvalidPayload` at enqueue time if the mail could not be sent."""
    from django_actors.channels.email.payload import read_mail

    read_mail(recipient, payload)


def send(delivery: ClaimedDelivery) -> Verdict:
    from django_actors.channels.email.payload import read_mail
    from django_actors.channels.email.transport import deliver

    mail = read_mail(delivery.recipient, delivery.payload)
    return deliver(mail, delivery.delivery_id, delivery.channel)


def send_digest(digest: Digest) -> Verdict:
    """Send several deliveries for one recipient as a single mail."""
    from django_actors.channels.email.digest import combine
    from django_actors.channels.email.transport import deliver

    mail, omitted = combine(digest)
    verdict = deliver(mail, digest.digest_id, digest.deliveries[0].channel)
    if omitted and isinstance(verdict, Success):
        return Success({**verdict.result, "omitted": omitted})
    return verdict
