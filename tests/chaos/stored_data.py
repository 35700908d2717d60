"""The chaos run's scenarios and checks for what stays in the database: secrets, erasure and expiry.

`feature_scenarios.py` runs the scenarios. Each of the three parts below has its actors and
channels, its scenario, and its checks.
"""

import io
import os
import random
import re
import time
from contextlib import contextmanager
from datetime import timedelta

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from pydantic import SecretStr

from django_actors import Actor, operation, outbox
from django_actors.models import Instance, Message
from tests.chaos import config, coordination, journal
from tests.chaos.models import Note


def _search_tables(text):
    """Yield a description and the whole value of each of the library's cells that has the text."""
    for model in apps.get_app_config("django_actors").get_models():
        table, fields = model._meta.db_table, model._meta.concrete_fields
        names = [field.column for field in fields if _holds_text(field)]
        columns = [connection.ops.quote_name(name) for name in names]
        where = " OR ".join(f"{column} LIKE %s" for column in columns) or "1 = 0"
        with connection.cursor() as cursor:
            sql = f"SELECT {', '.join(['id', *columns])} FROM {table} WHERE {where}"
            cursor.execute(sql, [f"%{text}%"] * len(columns))
            for id_, *values in cursor.fetchall():
                for name, value in zip(names, values, strict=True):
                    if text in str(value):
                        yield f"{table}.{name}, in row {id_},", str(value)


def _holds_text(field):
    return any(kind in field.db_type(connection).lower() for kind in ("char", "text"))


# Secrets: they are written under the old key, and re-encrypted while workers use them.

#: The name of the secrets' channel, and of the journal of each secret that was decrypted.
SECRET_CHANNEL = "chaos.secret"
#: The journal of the finished re-encryptions.
REENCRYPTIONS = "reencryptions"
#: Every secret starts with this text, so that a search finds a secret that is not encrypted.
PLAIN_TEXT = "open.sesame"
#: In stored JSON, this text comes just before an encrypted secret.
_ENCRYPTED_PREFIX = "u0024secret:"
#: A re-encryption reads every table, so the next waits this many times as long as the last took.
_REENCRYPTION_PAUSE_FACTOR = 30


def _secret_named(name):
    return SecretStr(f"{PLAIN_TEXT} {name}")


def _journal_decrypted(secret, name, place):
    is_right = secret == _secret_named(name)
    journal.write(SECRET_CHANNEL, "opened", place=f"{place} {name}", is_right=is_right)


class SecretHolder(Actor):
    actor_type = "chaos.SecretHolder"

    name: str = ""
    secret: SecretStr = SecretStr("")
    turns: int = 0

    @operation
    def store(self, name: str, secret: SecretStr) -> None:
        """Copy a secret from a message's arguments into the state and into a delivery."""
        if self.name:
            _journal_decrypted(self.secret, self.name, "The state")
        _journal_decrypted(secret, name, "The argument")
        self.name, self.secret, self.turns = name, secret, self.turns + 1
        Note.objects.create(kind="secret stored", key=name, at=0)
        send_secret.enqueue(recipient=name, payload=secret, run_after=config.DELAY)
        coordination.pause_point(coordination.IN_TURN)


@outbox.channel(SECRET_CHANNEL, concurrency=1)
def send_secret(delivery: outbox.ClaimedDelivery[SecretStr]) -> None:
    _journal_decrypted(delivery.payload, delivery.recipient, "The payload")


@contextmanager
def _old_key_first():
    """Encrypt with the old key, like a process that a rotation's second deploy has yet to reach."""
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = config.ENCRYPTION_KEYS[::-1]
    try:
        yield
    finally:
        settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = config.ENCRYPTION_KEYS


def rotate_keys(key):
    """Store two secrets under the old key, by a call and by an enqueue, and perhaps re-encrypt."""
    store = SecretHolder.ref("holder").store
    called, enqueued = os.urandom(8).hex(), os.urandom(8).hex()
    with _old_key_first():
        store(called, _secret_named(called))
        store.enqueue(enqueued, _secret_named(enqueued))
    last = next(journal.read_backwards(REENCRYPTIONS), None)
    if not last or time.monotonic() - last["at"] > _REENCRYPTION_PAUSE_FACTOR * last["took"]:
        reencrypt()


def reencrypt():
    began = time.monotonic()
    call_command("actors_migrate", "--reencrypt", stdout=io.StringIO())
    journal.write(REENCRYPTIONS, "ended", took=time.monotonic() - began)


def secrets_always_open(evidence):
    """Check that each secret decrypted to its own text, and that no write of state was undone."""
    opened = set()
    for record in journal.read(SECRET_CHANNEL):
        if record["is_right"]:
            opened.add(record["place"])
        else:
            yield f"{record['place']} was another secret."
    names = list(Note.objects.filter(kind="secret stored").values_list("key", flat=True))
    yield from (f"{name} was never sent." for name in names if f"The payload {name}" not in opened)
    state = SecretHolder.ref("holder").snapshot()
    if state.turns != len(names) or state.secret != _secret_named(state.name):
        yield f"The holder's state is that of turn {state.turns}, and it took {len(names)}."
    # A re-encryption may reach a secret only after its last use, so the stored ones are read too.
    keys = MultiFernet([Fernet(key) for key in config.ENCRYPTION_KEYS])
    for place, token in _stored_tokens():
        if PLAIN_TEXT.encode() not in keys.decrypt(token):
            yield f"{place} has another secret."


def _stored_tokens():
    """Yield a description of the place, and the token, of each encrypted secret in the tables."""
    for place, text in _search_tables(_ENCRYPTED_PREFIX):
        for token in re.findall(rf"{_ENCRYPTED_PREFIX}([\w=-]+)", text):
            yield place, token


def no_secret_is_in_plain_text(evidence):
    for place, _ in _search_tables(PLAIN_TEXT):
        yield f"{place} has a secret in plain text."
    for log in journal.folder().glob("*.log"):
        if PLAIN_TEXT.encode() in log.read_bytes():
            yield f"{log.name} has a secret in plain text."


def the_old_key_can_be_retired(evidence):
    new_key, tokens = Fernet(config.ENCRYPTION_KEYS[0]), 0
    for place, token in _stored_tokens():
        tokens += 1
        try:
            new_key.decrypt(token)
        except InvalidToken:
            yield f"{place} has a secret that the new key does not open."
    if not tokens:
        yield "No secret is stored."


# Erasure: an actor is purged and a recipient is erased, about when their deliveries come due.

#: The name of the channel whose deliveries are erased, and of the journal of its sends.
ERASURE_CHANNEL = "chaos.erasure"
#: The personal data, which no table may hold at the end of the run.
PERSONAL_DATA = "forget.me"


class Person(Actor):
    actor_type = "chaos.Person"

    address: str = ""

    @operation
    def set_address(self, address: str) -> str:
        """Put the address into the state, a result, a keyed message and some deliveries."""
        self.address = address
        accept = Bystander.ref("bystander").accept
        accept.using(idempotency_key=os.urandom(8).hex()).enqueue(address)
        _enqueue_personal_deliveries(f"purged {self.actor_id}")
        return address


class Bystander(Actor):
    """Receives personal data and keeps none, but the library stores its messages and their keys."""

    actor_type = "chaos.Bystander"

    @operation
    def accept(self, address: str) -> None:
        pass

    @operation
    def accept_report(self, report: outbox.DeliveryReport) -> None:
        pass


def _enqueue_personal_deliveries(recipient):
    """Enqueue deliveries that come due before, during and after the erasure."""
    reply_to = Bystander.ref("bystander").accept_report
    for delay in None, config.DELAY, 5 * config.DELAY:
        send_personal.enqueue(
            recipient=recipient, payload=PERSONAL_DATA, run_after=delay, reply_to=reply_to
        )


@outbox.channel(ERASURE_CHANNEL, concurrency=1)
def send_personal(delivery):
    claimed_at = delivery.claimed_at.timestamp()
    journal.write(ERASURE_CHANNEL, "began", recipient=delivery.recipient, claimed_at=claimed_at)
    coordination.pause_point(coordination.SENT)


def purge_and_erase(key):
    """Purge an actor and erase a recipient, and return the time at which each was complete."""
    Person.ref(key).set_address(PERSONAL_DATA)
    _enqueue_personal_deliveries(f"erased {key}")
    # A purge leaves the arguments of an unfinished message until it has run. This call runs the
    # bystander's pending messages first.
    Bystander.ref("bystander").accept("")
    time.sleep(random.uniform(0, 2 * config.DELAY))
    Person.ref(key).destroy(purge=True)
    purged_at = time.time()
    outbox.erase(f"erased {key}")
    return {"purged": purged_at, "erased": time.time()}


def the_forgotten_leave_no_trace(evidence):
    for place, _ in _search_tables(PERSONAL_DATA):
        yield f"{place} has personal data."


def what_is_erased_is_never_sent(evidence):
    """Check that no delivery was claimed after its purge or its erasure was complete.

    The time of the send would not do, because a worker can be frozen just before it sends.
    """
    done = {run.key: run.done for run in evidence.feature_scenarios}
    for start in journal.read(ERASURE_CHANNEL):
        # The recipient is "purged KEY" or "erased KEY".
        how, key = start["recipient"].split()
        if how in done[key] and (late := start["claimed_at"] - done[key][how]) > 0:
            yield f"A delivery of {key} was claimed {late:.2f} s after it was {how}."


# Expiry: three actors are idle for longer than their limit, but two still wait for something.

#: The seconds for which those two actors wait.
_WAIT_SECONDS = 5 * config.DELAY


class Expiring(Actor):
    actor_type = "chaos.Expiring"
    actor_expires_after = timedelta(seconds=config.DELAY)

    #: This is false again if the actor has expired, and a later message has created it afresh.
    has_started: bool = False

    @operation
    def start(self, waits_for: str) -> None:
        self.has_started = True
        if waits_for == "reminder":
            self.remind(self.reminded, after=_WAIT_SECONDS)()
        elif waits_for == "report":
            send_nothing.enqueue(run_after=_WAIT_SECONDS, reply_to=self.reported)

    @operation(internal=True)
    def reminded(self) -> None:
        self._note_whether_state_survived()

    @operation
    def reported(self, report: outbox.DeliveryReport) -> None:
        self._note_whether_state_survived()

    def _note_whether_state_survived(self):
        kind = "state kept" if self.has_started else "state lost"
        Note.objects.create(kind=kind, key=self.actor_id, at=0)


@outbox.channel("chaos.nothing", concurrency=1)
def send_nothing(delivery):
    pass


def let_actors_expire(key):
    for waits_for in "reminder", "report", "nothing":
        Expiring.ref(f"{key} {waits_for}").start(waits_for)
    # A stored message keeps its actor from expiring, so this stands in for the end of retention.
    Message.objects.filter(actor_type=Expiring.actor_type, status="completed").delete()
    time.sleep(1.1 * config.DELAY)
    expire_idle_actors()


def expire_idle_actors():
    # The command also prunes, but no row is this old. That matters, because the `prune` scenario
    # of `message_scenarios.py` must be the only one to delete the rows that it has backdated.
    call_command("actors_prune", "--older-than=365d", stdout=io.StringIO())


def only_the_idle_expire(evidence):
    kept = set(Note.objects.filter(kind="state kept").values_list("key", flat=True))
    lost = set(Note.objects.filter(kind="state lost").values_list("key", flat=True))
    stored = Instance.objects.filter(actor_type=Expiring.actor_type)
    remaining = set(stored.values_list("actor_id", flat=True))
    for key in evidence.keys_of_feature_scenario(let_actors_expire):
        for actor_id in f"{key} reminder", f"{key} report":
            if actor_id in lost or actor_id not in kept:
                yield f"The actor {actor_id!r} expired while it waited."
        if (actor_id := f"{key} nothing") in remaining:
            yield f"The actor {actor_id!r} never expired."


CHECKS = [
    secrets_always_open,
    no_secret_is_in_plain_text,
    the_old_key_can_be_retired,
    the_forgotten_leave_no_trace,
    what_is_erased_is_never_sent,
    only_the_idle_expire,
]
