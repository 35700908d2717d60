"""Deliberately broken builds. Each patches a forked child, and names the check that must fail."""

import random
import threading

BREAKS = {}
_leaked = []


def caught_by(check, *, messages=600, kills=0, freezes=0):
    """The sizes are those of a run that gives the fault enough chances to show."""

    def register(patch):
        patch.check = check
        patch.run = [f"--messages={messages}", f"--kills={kills}", f"--freezes={freezes}"]
        BREAKS[patch.__name__.replace("_", "-")] = patch
        return patch

    return register


def _around(owner, name):
    """Replace `owner.name` by a function that takes the original first. It has to exist."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


@caught_by("each message committed once", messages=3000)
def no_row_lock():
    from django_actors.db import Database
    from django_actors.mailbox.store import instances
    from django_actors.mailbox.store.instances import Only

    Database.SKIP_LOCKED = ""
    _around(instances, "locking")(lambda locking, db, actor, _: locking(db, actor, Only.FREE))


@caught_by("each message committed once", messages=150)
def key_ignored():
    from django_actors.mailbox import call, enqueue

    def forget_key(find_original, db, message):
        if find_original(db, message):
            message.idempotency_key = None

    _around(call, "find_original")(forget_key)
    _around(enqueue, "find_original")(forget_key)


@caught_by("money is conserved")
def enqueue_lost():
    from django_actors.mailbox.store.messages import MessageStore

    @_around(MessageStore, "add")
    def drop_some(add, mailboxes, message, *now):
        if message.operation != "receive" or random.random() > 0.25:
            add(mailboxes, message, *now)


@caught_by("messages ran in order")
def mail_swapped():
    from django_actors.mailbox.store import pending as reading

    @_around(reading, "in_order")
    def swap(in_order, *args):
        mail = in_order(*args)
        if [message.operation for message in mail[:2]] == ["adjust", "adjust"]:
            mail[:2] = mail[1], mail[0]
        return mail


@caught_by("find by agrees with callers")
def result_not_stored():
    from django_actors.mailbox.store import messages as mailboxes

    _around(mailboxes, "_after")(lambda columns, *args: {**columns(*args), "result": None})


@caught_by("each delivery sent and acked once", messages=3000, freezes=7)
def ack_without_credential():
    from django_actors.deliveries.store import changes as outbox

    _around(outbox, "_credential")(lambda credential, claim: ("1 = 1", []))


@caught_by("each delivery sent and acked once")
def acked_unsent():
    from django_actors.deliveries.send import Send
    from django_actors.outbox import Success

    @_around(Send, "run")
    def skip_some(run, send):
        if send.records[0].id % 10:
            run(send)
        else:
            send.verdict = Success("unsent")


@caught_by("each report arrived once")
def report_twice():
    from django_actors.deliveries import outcomes

    _around(outcomes, "enqueue_report")(lambda enqueue, *args: [enqueue(*args), enqueue(*args)])


@caught_by("nothing dead or unfinished")
def never_retried():
    from django_actors.mailbox import outcomes

    _around(outcomes, "failed")(lambda failed, *args, **_: failed(*args, final=True))


@caught_by("other work starts in time", messages=3000, freezes=3)
def one_type_at_a_time():
    from django_actors.mailbox import scheduler as rotation

    @_around(rotation._Index, "types")
    def no_probes_while_mills_wait(types, *args):
        names = list(types(*args))
        return names[: names.index("chaos.Mill") + 1] if "chaos.Mill" in names else names


@caught_by("what is due runs once and not early")
def woken_early():
    from django_actors.timing import clock

    _around(clock, "duration")(
        lambda duration, value, *args, **kwargs: (
            duration(value, *args, **kwargs) / (100 if value == 0.2 else 1)
        )
    )


@caught_by("cancel and retry do what they say")
def retry_ignored():
    from django_actors.mailbox.store.messages import MessageStore

    _around(MessageStore, "revive")(lambda revive, *args: True)


@caught_by("the destroyed stay gone")
def destroy_keeps_messages():
    from django_actors.mailbox.store.messages import MessageStore

    _around(MessageStore, "delete")(lambda delete, mailboxes, ids: delete(mailboxes, ids[1:]))


@caught_by("a pruned key does not run again")
def keys_not_remembered():
    from django_actors.mailbox import idempotency as keys

    _around(keys, "remember")(lambda remember, remembered, messages: remembered)


@caught_by("each order key goes in order")
def snooze_lets_the_next_go():
    _let_the_next_go_after("snooze")


@caught_by("each order key goes in order")
def failure_lets_the_next_go():
    _let_the_next_go_after("postpone")


def _let_the_next_go_after(change):
    from django_actors.db.tables import DELIVERY
    from django_actors.deliveries.store import order_groups
    from django_actors.deliveries.store.changes import DeliveryStore

    @_around(DeliveryStore, change)
    def leave_the_convoy(wait, outbox, records, *args):
        held = wait(outbox, records, *args)
        for record in records if held else ():
            if record.order_key:
                outbox.db.update(DELIVERY, [record.id], {"convoy": None})
                convoy = order_groups.of(record.channel, record.order_key)
                outbox._pass_on({convoy: record.channel}, led=True)
        return held


@caught_by("each order key goes in order")
def retry_forgets_the_order_key():
    from django_actors.deliveries.store.changes import DeliveryStore

    @_around(DeliveryStore, "revive")
    def forget(revive, outbox, like, *args):
        like.order_key = None
        revive(outbox, like, *args)


@caught_by("live claims keep to the cap")
def cap_for_each_claim():
    from django_actors.deliveries import limits

    _around(limits, "sends_in_flight")(lambda count, *args: (0, 0))


@caught_by("no slot leaks", messages=1500, kills=13)
def lost_claim_keeps_its_slot():
    from django_actors.deliveries import limits
    from django_actors.deliveries.store.changes import DeliveryStore
    from tests.chaos import journal

    leak = journal.folder() / "leak"
    _around(DeliveryStore, "lose_claim")(lambda lose, *args: [lose(*args), leak.touch()])
    _around(limits, "sends_in_flight")(
        lambda count, *args: [sends + leak.exists() for sends in count(*args)]
    )


@caught_by("each occurrence is enqueued once")
def every_worker_enqueues():
    from django_actors.schedules.scheduler import Scheduler

    @_around(Scheduler, "enqueue")
    def even_if_another_has(enqueue, scheduler, db, name, now):
        if not enqueue(scheduler, db, name, now):
            db.retrier().commit(scheduler.declared[name].occurrence.enqueue)
        return True


@caught_by("each occurrence is enqueued once")
def occurrence_dropped():
    from django_actors.schedules import scheduler as schedules

    @_around(schedules, "_described")
    def skip_one(described, declared, created_at, now):
        return described(declared, created_at, now + declared.timing.interval)


@caught_by("work finds what its sender carried", messages=150)
def carried_value_stays():
    from contextlib import nullcontext

    from django_actors.carriers import _Variable

    @_around(_Variable, "restore")
    def keep_the_first(restore, carrier, value):
        _leaked.extend([value] if value and not _leaked else [])
        return restore(carrier, _leaked[0]) if _leaked else nullcontext()


@caught_by("work stays in its trace", messages=150)
def trace_dropped():
    from django_actors.telemetry import otel

    _around(otel, "_context")(lambda context, stored: context(None))


@caught_by("watchers follow what committed")
def watcher_goes_back():
    from django_actors.actors.watching import Watch

    @_around(Watch, "look")
    def repeat_the_first(look, watch, db):
        news = look(watch, db)
        return [*news, *vars(watch).setdefault("first", news)]


@caught_by("a batch is stored once and whole", messages=150)
def buffered_row_lost():
    from django_actors.db.buffer import Buffer

    @_around(Buffer, "add")
    def drop_one(add, buffer, model, columns):
        if columns.get("fairness_key") != "small":
            add(buffer, model, columns)


@caught_by("the urgent go first", messages=150)
def priority_ignored():
    from django_actors.deliveries.store import positions

    _around(positions, "of")(lambda track, priority, key: track(0, key))


@caught_by("fairness keys take turns", messages=150)
def fairness_key_ignored():
    from django_actors.deliveries.store import positions

    _around(positions, "of")(lambda track, priority, key: track(priority, ""))


@caught_by("starts keep to the rates", messages=150)
def rate_ignored():
    from django_actors.timing.rates import Rate

    _around(Rate, "starts_due")(lambda due, *args: 100)


@caught_by("secrets always open", messages=150)
def secret_spoiled_by_renewal():
    from django_actors.keyring import Keyring

    @_around(Keyring, "renewed")
    def spoil(renewed, keys, token):
        is_old = renewed(keys, token) != token
        return keys.encrypt(keys.decrypt(token).replace(b"sesame", b"barley")) if is_old else token


@caught_by("no secret is in plain text", messages=150)
def secret_logged():
    from django_actors.keyring import Keyring
    from django_actors.logs import logger

    @_around(Keyring, "encrypt")
    def log(encrypt, keys, data):
        logger.warning("Encrypting %s", data)
        return encrypt(keys, data)


@caught_by("the old key can be retired", messages=150)
def messages_not_renewed():
    from django_actors.models import Message
    from django_actors.operating import reencrypt

    del reencrypt.COLUMNS[Message]


@caught_by("the forgotten leave no trace", messages=150)
def purge_keeps_remembered_arguments():
    from django_actors.erasure import sent_messages

    _around(sent_messages, "_forget_keys")(lambda drop, *args: None)


@caught_by("what is erased is never sent", messages=150)
def purge_keeps_deliveries():
    from django_actors.erasure import purge

    _around(purge, "erase")(lambda erase, *args: 0)


@caught_by("only the idle expire", messages=150)
def expiry_takes_the_waiting():
    from django_actors.operating.expiry import Idle

    @_around(Idle, "_due")
    def by_age_alone(due, idle, ids, cutoff):
        return list(idle._rows(ids).filter(updated_at__lte=cutoff))


@caught_by("steady worker stays flat", messages=3000)
def memory_leak():
    from django_actors.mailbox.worker_batch import WorkerRunner

    @_around(WorkerRunner, "_run")
    def keep(run, *args):
        _leaked.append(b"x" * 100_000)
        return run(*args)


@caught_by("steady worker stays flat")
def connection_leak():
    from django.db import connections

    from django_actors.mailbox.worker_batch import WorkerRunner

    lock = threading.Lock()

    @_around(WorkerRunner, "run_mailbox")
    def connect(run_mailbox, *args):
        with lock:
            if len(_leaked) < 12:
                _leaked.append(connections.create_connection("default"))
                _leaked[-1].ensure_connection()
        return run_mailbox(*args)
