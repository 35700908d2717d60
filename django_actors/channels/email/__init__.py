"""The `email` channel, on Django's mail.

Its parts are imported on first use, so that a process which sends no mail never loads smtplib.
"""

from typing import Any

from django_actors.records import ClaimedDelivery, Digest, Success, Verdict


def check(recipient: str, payload: Any) -> None:
    from django_actors.channels.email.payload import read_mail

    read_mail(recipient, payload)


def send(delivery: ClaimedDelivery) -> Verdict:
    from django_actors.channels.email.payload import read_mail
    from django_actors.channels.email.transport import deliver

    mail = read_mail(delivery.recipient, delivery.payload)
    return deliver(mail, delivery.delivery_id, delivery.channel)


def send_digest(digest: Digest) -> Verdict:
    from django_actors.channels.email.digest import combine
    from django_actors.channels.email.transport import deliver

    mail, omitted = combine(digest)
    verdict = deliver(mail, digest.digest_id, digest.deliveries[0].channel)
    if omitted and isinstance(verdict, Success):
        return Success({**verdict.result, "omitted": omitted})
    return verdict
