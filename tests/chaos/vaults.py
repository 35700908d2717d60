"""Secrets: written under an old key, and re-encrypted while workers use them."""

import io
import os
import re
import time
from contextlib import contextmanager

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.core.management import call_command
from pydantic import SecretStr

from django_actors import Actor, operation, outbox
from tests.chaos import journal, residue, rules, traps
from tests.chaos.models import Note

CHANNEL = "chaos.secret"
PLAIN = "open.sesame"
_STORED = "u0024secret:"
#: A sweep reads every table, so it rests for this many times as long as it took.
_REST = 30


def _secret(name):
    return SecretStr(f"{PLAIN} {name}")


def _open(secret, name, place):
    journal.write(CHANNEL, "opened", place=f"{place} {name}", right=secret == _secret(name))


class Vault(Actor):
    actor_type = "chaos.Vault"

    name: str = ""
    secret: SecretStr = SecretStr("")
    turns: int = 0

    @operation
    def store(self, name: str, secret: SecretStr) -> None:
        if self.name:
            _open(self.secret, self.name, "The state")
        _open(secret, name, "The argument")
        self.name, self.secret, self.turns = name, secret, self.turns + 1
        Note.objects.create(kind="stored", key=name, at=0)
        send.enqueue(recipient=name, payload=secret, run_after=rules.DELAY)
        traps.reach(traps.IN_TURN)


@outbox.channel(CHANNEL, concurrency=1)
def send(delivery: outbox.ClaimedDelivery[SecretStr]) -> None:
    _open(delivery.payload, delivery.recipient, "The payload")


@contextmanager
def _old_key_first():
    """As in a process that a rotation's second deploy has yet to reach."""
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = rules.KEYS[::-1]
    try:
        yield
    finally:
        settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = rules.KEYS


def rotate(_, key):
    store, names = Vault.ref("vault").store, [os.urandom(8).hex() for _ in range(2)]
    with _old_key_first():
        store(names[0], _secret(names[0]))
        store.enqueue(names[1], _secret(names[1]))
    last = next(journal.read_backwards("sweeps"), None)
    if not last or time.monotonic() - last["at"] > _REST * last["took"]:
        reencrypt()


def reencrypt():
    began = time.monotonic()
    call_command("actors_migrate", "--reencrypt", stdout=io.StringIO())
    journal.write("sweeps", "ended", took=time.monotonic() - began)


def secrets_always_open(evidence):
    opened = {record["place"] for record in journal.read(CHANNEL) if record["right"]}
    yield from (
        f"{r['place']} was another secret." for r in journal.read(CHANNEL) if not r["right"]
    )
    names = list(Note.objects.filter(kind="stored").values_list("key", flat=True))
    yield from (f"{name} was never sent." for name in names if f"The payload {name}" not in opened)
    vault = Vault.ref("vault").snapshot()
    if vault.turns != len(names) or vault.secret != _secret(vault.name):
        yield f"The vault's state is that of turn {vault.turns}, and it took {len(names)}."


def no_secret_is_in_plain_text(evidence):
    yield from (f"{place} has one." for place, _ in residue.in_tables(PLAIN))
    yield from (f"{name} has one." for name in residue.in_logs(PLAIN))


def the_old_key_can_be_retired(evidence):
    new, tokens = Fernet(rules.KEYS[0]), 0
    for place, text in residue.in_tables(_STORED):
        for token in re.findall(rf"{_STORED}([\w=-]+)", text):
            tokens += 1
            try:
                new.decrypt(token)
            except InvalidToken:
                yield f"{place} has a secret that the new key does not open."
    if not tokens:
        yield "No secret is stored."


PROPERTIES = [secrets_always_open, no_secret_is_in_plain_text, the_old_key_can_be_retired]
