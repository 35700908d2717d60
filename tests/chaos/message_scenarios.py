"""The chaos run's scenarios for delays, reminders, cancel, retry, destroy, digests and pruning.

One process runs these scenarios in a loop, and is killed and frozen like the callers.
`scenarios.py` says what a scenario is. This file has the actor that the scenarios use, then the
scenarios, and then their checks. Each turn writes a `Note` under its scenario's key, and the checks
count those notes.
"""

import io
import random
import time
from collections import Counter, defaultdict
from datetime import timedelta

from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

from django_actors import Actor, operation, outbox
from django_actors.exceptions import MessagePruned
from django_actors.models import Delivery, Instance, Message
from tests.chaos import config, coordination, journal, scenarios
from tests.chaos.models import Note

#: The name of the digests' channel, and of the journal of their sends.
DIGEST_CHANNEL = "chaos.digest"
#: The operation of the cron reminder. The reminder never ends, so one message always stays stored.
CRON_OPERATION = "every_minute"
#: The number of times that a repeating reminder runs before it cancels itself.
REPEATS = 3

_PAUSE_SECONDS = 0.1
#: Pruning only looks this far back for deliveries, so as not to read all of the bank's each time.
_RECENT = timedelta(seconds=20)
_ROWS_PER_UPDATE = 50


def _minute():
    return int(time.time() // 60)


class ScenarioActor(Actor):
    actor_type = config.SCENARIO_TYPE

    #: The number of runs that each repeating reminder has left, by key.
    repeats_left: dict[str, int] = {}

    @operation
    def note(self, key: str) -> None:
        self._write_note("ran", key)
        coordination.pause_point(coordination.IN_TURN)

    @operation
    def note_once_fixed(self, key: str) -> None:
        if not Note.objects.filter(kind="fixed", key=key).exists():
            raise RuntimeError("This fails until it is fixed.")
        self._write_note("ran", key)

    @operation
    def set_reminder(self, key: str) -> None:
        self.remind(self.note, name=key, after=config.DELAY)(key)

    @operation
    def drop_reminder(self, key: str) -> None:
        if self.cancel_reminder(key):
            self._write_note("reminder dropped", key)

    @operation
    def start_repeating(self, key: str, times: int) -> None:
        self.repeats_left[key] = times
        self.remind(self.repeated, name=key, every=0.1)(key)

    @operation(internal=True)
    def repeated(self, key: str) -> None:
        self._write_note("ran", key)
        self.repeats_left[key] = self.repeats_left.get(key, 1) - 1
        if not self.repeats_left[key]:
            del self.repeats_left[key]
            self.cancel_reminder(key)

    @operation
    def start_cron(self) -> None:
        # A new minute may begin during remind(), so the minutes before and after it are noted.
        before = _minute()
        self.remind(self.every_minute, cron="* * * * *")()
        self._write_note("cron set", f"{before} {_minute()}")

    @operation(internal=True)
    def every_minute(self) -> None:
        self._write_note("cron ran", str(_minute()))

    def _write_note(self, kind, key):
        Note.objects.create(kind=kind, key=key, at=time.monotonic())


@outbox.channel(DIGEST_CHANNEL, concurrency=1)
def send_single(delivery):
    raise AssertionError("Every delivery of this channel has a digest key.")


@send_single.digest
def send_digest(digest):
    rows = [delivery.payload for delivery in digest.deliveries]
    journal.write(DIGEST_CHANNEL, "sent", digest_id=str(digest.digest_id), rows=rows)
    coordination.pause_point(coordination.SENT)


# The scenarios


def _actor_for(key):
    """Return one of the four actors that the scenarios share."""
    return ScenarioActor.ref(f"d{scenarios.number_of(key) % 4}")


def _sleep_until_about_due():
    """Sleep for roughly the delay, so that the next step races with the delayed work."""
    time.sleep(random.uniform(0.7, 1.3) * config.DELAY)


def _digest_rows(key):
    return [f"{key}.{number}" for number in range(3)]


def _enqueue_delayed(key):
    return _actor_for(key).note.using(idempotency_key=key, run_after=config.DELAY).enqueue(key)


def delay(key):
    _enqueue_delayed(key)


def cancel(key):
    message = _enqueue_delayed(key)
    _sleep_until_about_due()
    return {"answer": message.cancel(), "status": str(message.outcome().status)}


def retry(key):
    """Let a message die, remove the cause, and retry the message."""
    handle = _actor_for(key).note_once_fixed.using(idempotency_key=key, max_attempts=1)
    message = handle.enqueue(key)
    while message.outcome().status == "pending":
        time.sleep(_PAUSE_SECONDS)
    Note.objects.get_or_create(kind="fixed", key=key, at=0)
    return {"answer": message.retry()}


def remind(key):
    _actor_for(key).set_reminder.using(idempotency_key=key)(key)


def remind_and_drop(key):
    remind(key)
    _sleep_until_about_due()
    _actor_for(key).drop_reminder.using(idempotency_key=f"drop {key}")(key)


def repeat(key):
    _actor_for(key).start_repeating.using(idempotency_key=key)(key, REPEATS)


def cron(key):
    _actor_for(key).start_cron.using(idempotency_key=key)()


def destroy(key):
    """Destroy a new actor while it has pending messages and a repeating reminder."""
    actor = ScenarioActor.ref(key)
    actor.start_repeating(key, 10**6)
    for _ in range(5):
        actor.note.enqueue(key)
    time.sleep(random.uniform(0, config.DELAY))
    return {"answer": actor.destroy()}


def digest(key):
    with transaction.atomic():
        for row in _digest_rows(key):
            outbox.enqueue(
                DIGEST_CHANNEL,
                recipient=_actor_for(key).actor_id,
                payload=row,
                idempotency_key=row,
                digest_key="all",
                run_after=config.DELAY,
            )


def prune(key):
    """Call with a key, prune the message, and call again. The answer is whether that is refused."""
    call = _actor_for(key).note.using(idempotency_key=key)
    try:
        # If this scenario is being repeated, the first call may already be refused.
        call(key)
    except MessagePruned:
        return {"answer": True}
    _backdate_rows_that_no_check_reads()
    call_command("actors_prune", "--older-than=1d", stdout=io.StringIO())
    try:
        call(key)
    except MessagePruned:
        return {"answer": True}
    return {"answer": False}


def _backdate_rows_that_no_check_reads():
    now = timezone.now()
    actor_types = config.SCENARIO_TYPE, config.BACKLOGGED_TYPE, config.PROBE_TYPE
    messages = Message.objects.filter(actor_type__in=actor_types, status="completed")
    deliveries = Delivery.objects.filter(
        channel__in=[config.PROBE_CHANNEL, DIGEST_CHANNEL],
        status="success",
        finished_at__gt=now - _RECENT,
    )
    for rows in messages, deliveries:
        ids = list(rows.values_list("pk", flat=True))
        for start in range(0, len(ids), _ROWS_PER_UPDATE):
            some = rows.model.objects.filter(pk__in=ids[start : start + _ROWS_PER_UPDATE])
            some.update(finished_at=now - timedelta(days=2))


SCENARIOS = [delay, cancel, retry, remind, remind_and_drop, repeat, destroy, digest, prune]


def run():
    """Set the cron reminder, and then run the other scenarios in a loop."""
    scenarios.run_until_wind_down(
        config.MESSAGE_SCENARIOS,
        lambda number: SCENARIOS[number % len(SCENARIOS)] if number else cron,
        at_least=len(SCENARIOS) + 1,
        pause_before=lambda number: _PAUSE_SECONDS,
    )


# The checks


class MessageScenarioEvidence:
    """The scenarios that were run, and the notes that their committed turns wrote."""

    def __init__(self):
        self.runs = scenarios.read_runs(config.MESSAGE_SCENARIOS)
        #: When each turn that wrote a "ran" note did so, by key.
        self.turn_times = {run.key: [] for run in self.runs}
        for key, at in Note.objects.filter(kind="ran").values_list("key", "at"):
            self.turn_times[key].append(at)
        dropped = Note.objects.filter(kind="reminder dropped")
        self.reminders_dropped = Counter(dropped.values_list("key", flat=True))

    def finished(self, *functions):
        names = [function.__name__ for function in functions]
        return [run for run in self.runs if run.name in names and run.done]

    def expect_turns(self, run, expected):
        if (turns := len(self.turn_times[run.key])) != expected:
            yield f"{run.key} ({run.name}) ran {turns} times, not {expected}."


def _expect_answer(run, expected):
    """Yield a violation if the library gave the scenario another answer than the expected one.

    A repeated scenario may get False in place of True, because its first try did the work.
    """
    if run.done["answer"] != expected and (run.done["first_try"] or not expected):
        yield f"{run.key}: {run.name} gave {run.done['answer']}, not {expected}."


def what_is_due_runs_once_and_not_early(evidence):
    found = evidence.message_scenarios
    for run in found.finished(delay, remind, remind_and_drop):
        yield from found.expect_turns(run, 1 - found.reminders_dropped[run.key])
        if any(at < run.began_at + config.DELAY for at in found.turn_times[run.key]):
            yield f"{run.key} ({run.name}) ran before it was due."
    for run in found.finished(repeat):
        yield from found.expect_turns(run, REPEATS)
    yield from _cron_runs_each_minute(evidence)


def _cron_runs_each_minute(evidence):
    """Check that the cron reminder ran once in each minute after the one in which it was set."""
    ran = sorted(map(int, Note.objects.filter(kind="cron ran").values_list("key", flat=True)))
    stop_minute = int(evidence.stopped_at.timestamp() // 60)
    exit_minute = int(evidence.exited_at.timestamp() // 60)
    for minutes in Note.objects.filter(kind="cron set").values_list("key", flat=True):
        before, after = map(int, minutes.split())
        # The minute of the stop may have begun too late for a worker to see. A worker may also
        # see a minute begin between the stop and the worker's exit.
        allowed = [
            list(range(first, last + 1))
            for first in range(before + 1, after + 2)
            for last in range(stop_minute - 1, exit_minute + 1)
        ]
        if ran not in allowed:
            expected = list(range(after + 1, stop_minute + 1))
            yield f"The cron reminder ran in the minutes {ran}, not {expected}."


def cancel_and_retry_do_what_they_say(evidence):
    found = evidence.message_scenarios
    for run in found.finished(cancel):
        was_cancelled = run.done["status"] == "cancelled"
        yield from found.expect_turns(run, 0 if was_cancelled else 1)
        yield from _expect_answer(run, was_cancelled)
    for run in found.finished(retry):
        yield from found.expect_turns(run, 1)
        yield from _expect_answer(run, True)


def the_destroyed_stay_gone(evidence):
    found = evidence.message_scenarios
    for run in found.finished(destroy):
        yield from _expect_answer(run, True)
        if any(at > run.done["at"] for at in found.turn_times[run.key]):
            yield f"{run.key} took a turn after it was destroyed."
        for model in Instance, Message:
            if model.objects.filter(actor_type=config.SCENARIO_TYPE, actor_id=run.key).exists():
                yield f"{run.key} was destroyed, and has a row in {model._meta.db_table}."


def each_digest_keeps_its_rows(evidence):
    """Check that each delivery went out in exactly one digest, however often that was sent."""
    rows_of, digests_of = {}, defaultdict(set)
    for send in journal.read(DIGEST_CHANNEL):
        if rows_of.setdefault(send["digest_id"], send["rows"]) != send["rows"]:
            yield f"Digest {send['digest_id']} was sent again with other rows."
        for row in send["rows"]:
            digests_of[row].add(send["digest_id"])
    for run in evidence.message_scenarios.finished(digest):
        for row in _digest_rows(run.key):
            if len(digests_of[row]) != 1:
                yield f"{row} went out in {len(digests_of[row])} digests."


def a_pruned_key_does_not_run_again(evidence):
    found = evidence.message_scenarios
    for run in found.finished(prune):
        yield from found.expect_turns(run, 1)
        yield from _expect_answer(run, True)


CHECKS = [
    what_is_due_runs_once_and_not_early,
    cancel_and_retry_do_what_they_say,
    the_destroyed_stay_gone,
    each_digest_keeps_its_rows,
    a_pruned_key_does_not_run_again,
]
