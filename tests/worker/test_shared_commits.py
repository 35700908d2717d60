"""Actors whose quick turns share a commit, and what keeps them from harming each other."""

import threading
import time
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError
from django.db import connection, connections, transaction

from django_actors import Actor, MessageReport, bulk, carriers, operation, outbox, query
from django_actors.exceptions import Rejected
from django_actors.mailbox import batch_size, sharing
from django_actors.models import Delivery, Instance, Message
from tests.testapp.models import Note
from tests.worker.chores import burst

pytestmark = pytest.mark.django_db(transaction=True)

#: How often each turn has started, and the transaction of its last start, by actor id and step.
starts, transactions = Counter(), {}
tenant = ContextVar("tenant")


class Neighbour(Actor):
    actor_type = "sharing.Neighbour"

    steps: list[int] = []
    heard: int = 0

    @operation(max_attempts=1)
    def act(self, does: str = "nothing", step: int = 0) -> str:
        starts[self.actor_id, step] += 1
        # Django starts a new list of callbacks for each transaction.
        transactions[self.actor_id, step] = connection.run_on_commit
        self.steps.append(step)
        for action in does.split():
            getattr(self, f"_{action}")()
        return self.actor_id

    @operation
    def hear(self, report: MessageReport) -> None:
        self.heard += 1

    @operation(turn_timeout=0.5)
    def hurry(self, does: str = "nothing") -> None:
        self.act(does)

    @query
    def count_notes(self) -> int:
        return Note.objects.count()

    def _nothing(self):
        pass

    def _send(self):
        outbox.enqueue("sharing.later", payload=self.actor_id, run_after="1h")

    def _read_pk(self):
        self.heard = outbox.enqueue("sharing.later", payload=self.actor_id, run_after="1h").pk

    @async_to_sync
    async def _read_pk_in_async_code(self):
        sent = await outbox.aenqueue("sharing.later", payload=self.actor_id, run_after="1h")
        self.heard = sent.pk

    def _remind(self):
        self.remind(self.act, after="1h")()

    def _write(self):
        Note.objects.create(text=self.actor_id)

    def _write_quietly(self):
        with suppress(BaseException):
            self._write()

    def _read_under_a_blocker(self):
        def block(*args):
            raise RuntimeError("No queries here.")

        with suppress(RuntimeError), connection.execute_wrapper(block):
            Note.objects.count()

    def _count_sent(self):
        self.heard = Delivery.objects.filter(payload=self.actor_id).count()

    def _send_and_undo(self):
        with transaction.atomic():
            self._send()
            transaction.set_rollback(True)

    def _send_in_bulk(self):
        with bulk():
            self._send()

    def _erase(self):
        outbox.enqueue("sharing.later", recipient="gone", run_after="1h")
        outbox.erase("gone")

    def _call_next_after_commit(self):
        transaction.on_commit(lambda: Neighbour.ref("n021").act.using(timeout=3)(step=1))

    def _overrun_among_others(self):
        if len(companions(self.actor_id)) == 5 and not starts["overruns"]:
            starts["overruns"] += 1
            time.sleep(0.6)

    def _sleep(self):
        time.sleep(0.1)

    def _fail(self):
        raise ValueError

    def _reject(self):
        raise Rejected("no", "No.")


@outbox.channel("sharing.later")
def later(delivery):
    raise AssertionError("Not due yet.")


@pytest.fixture(autouse=True)
def an_operation_that_has_proved_quick(monkeypatch):
    """A pause of a busy machine must not end a commit, or make the operation count as slow."""
    monkeypatch.setattr(batch_size, "MAX_SECONDS", 2)
    for name in "act", "hurry":
        proved = sharing._OperationRecord(turns_to_prove=0, share=0)
        monkeypatch.setitem(sharing._records, (Neighbour.actor_type, name), proved)
    starts.clear()
    transactions.clear()


def run(actions):
    """Send each actor one message, and run a worker until all have ended."""
    with bulk():
        for actor_id, does in actions.items():
            Neighbour.ref(actor_id).act.enqueue(does)
    burst()


def crowd(does="nothing", size=60, **exceptions):
    """Return actions for many actors. The exceptions' ids, such as "n30x", sort among them."""
    return {f"n{n:03}": does for n in range(size)} | exceptions


def companions(actor_id):
    own = transactions[actor_id, 0]
    return {other for (other, _), each in transactions.items() if each is own} - {actor_id}


def commits():
    return len({id(each) for each in transactions.values()})


def states():
    rows = Instance.objects.filter(actor_id__startswith="n")
    return dict(rows.values_list("actor_id", "state"))


def outcomes():
    rows = Message.objects.filter(actor_id__startswith="n", finished_at__isnull=False)
    return Counter(rows.values_list("status", "attempts"))


def sent():
    return sorted(Delivery.objects.values_list("payload", flat=True))


def test_each_actor_of_a_shared_commit_gets_its_own_state_result_and_key():
    with transaction.atomic():
        references = {
            n: [
                Neighbour.ref(f"n{n}").act.using(idempotency_key=f"{n}/{step}").enqueue(step=step)
                for step in range(n, n + 1 + n % 3)
            ]
            for n in range(40)
        }
    burst()
    assert commits() < 20
    for n, sent_to_one in references.items():
        steps, row = list(range(n, n + 1 + n % 3)), Instance.objects.get(actor_id=f"n{n}")
        assert (row.state["steps"], row.started_by) == (steps, None)
        assert [entry["key"] for entry in row.remembered_keys] == [f"{n}/{s}" for s in steps]
        assert {reference.wait(timeout=1) for reference in sent_to_one} == {f"n{n}"}


def test_an_operation_runs_alone_until_it_has_proved_quick():
    del sharing._records[Neighbour.actor_type, "act"]
    run(crowd())
    alone = [actor_id for actor_id in crowd() if not companions(actor_id)]
    assert alone[: sharing.TURNS_TO_PROVE] == list(crowd())[: sharing.TURNS_TO_PROVE]
    assert len(alone) < 30


@pytest.mark.parametrize(
    ("does", "status"), [("send fail", "dead"), ("send remind reject", "rejected")]
)
def test_a_failed_turn_leaves_nothing_and_costs_its_companions_nothing(does, status):
    run(crowd("send", n040x=does))
    assert companions("n040x")
    assert set(starts.values()) == {1}
    assert outcomes() == {("completed", 1): 60, (status, 1): 1}
    assert sent() == list(crowd())
    assert not Message.objects.filter(status="scheduled").exists()
    assert states()["n040x"] is None


@pytest.mark.parametrize("does", ["write_quietly", "remind write"])
def test_a_turn_that_begins_to_run_sql_starts_again_alone_and_spends_no_attempt(does):
    run(crowd("send", n040x=f"send {does}"))
    assert companions("n039") or companions("n040")
    assert not companions("n040x")
    assert [turn for turn, count in starts.items() if count > 1] == [("n040x", 0)]
    assert outcomes() == {("completed", 1): 61}
    assert list(Note.objects.values_list("text", flat=True)) == ["n040x"]
    assert sent() == sorted([*crowd(), "n040x"])
    assert Message.objects.filter(status="scheduled").count() == ("remind" in does)
    assert states()["n040x"]["steps"] == [0]
    # The operation's later turns are not stopped, because they run alone from the start.
    assert not companions("n059")


def test_a_failed_turn_that_ran_sql_keeps_what_an_earlier_turn_of_its_batch_enqueued():
    run({"m": "write"})
    with bulk():
        for step, does in enumerate(["send", "send write fail", "write send"]):
            Neighbour.ref("n").act.enqueue(does, step)
    burst()
    assert transactions["n", 0] is transactions["n", 1]
    assert sent() == ["n", "n"]
    assert Note.objects.filter(text="n").count() == 1


def run_in_one_batch(*actions):
    """Run these turns of the actor "n" together. None stands for a query that runs SQL."""
    run({"m": "write"})
    with bulk():
        for step, does in enumerate(actions):
            actor = Neighbour.ref("n")
            actor.act.enqueue(does, step) if does else actor.count_notes.enqueue()
    burst()


def test_a_query_that_runs_sql_keeps_what_an_earlier_turn_of_its_batch_enqueued():
    run_in_one_batch("send", None)
    assert sent() == ["n"]
    assert outcomes() == {("completed", 1): 2}
    assert starts["n", 0] == 1


def test_a_turn_that_blocks_queries_loses_nothing_that_an_earlier_turn_enqueued():
    run_in_one_batch("send", "read_under_a_blocker")
    assert sent() == ["n"]


def test_a_turn_that_blocks_queries_cannot_complete_without_what_it_has_enqueued():
    run({"n": "send read_under_a_blocker"})
    assert len(sent()) == outcomes()["completed", 1]


@pytest.mark.parametrize("first", ["send", "send remind send"])
def test_a_turns_queries_and_savepoints_see_its_enqueues_as_if_none_had_waited(first):
    last = f"{first} send_and_undo send_in_bulk erase count_sent"
    run_in_one_batch("send", "send remind send reject", last)
    expected = 2 + first.count("send")
    assert sent() == ["n"] * expected
    assert states()["n"]["heard"] == expected


@pytest.mark.parametrize("does", ["read_pk", "read_pk_in_async_code"])
def test_a_turn_can_read_the_primary_key_of_a_delivery_that_it_enqueued(does):
    run(crowd("send", n040x=does))
    assert states()["n040x"]["heard"] == Delivery.objects.get(payload="n040x").pk


def test_turns_that_set_reminders_share_a_commit():
    run(crowd("send remind send"))
    assert commits() < 30
    assert set(starts.values()) == {1}
    assert sent() == sorted(2 * list(crowd()))
    reminded = Message.objects.filter(status="scheduled").values_list("actor_id", flat=True)
    assert sorted(reminded) == list(crowd())


def test_a_slow_turn_ends_its_commit_and_its_operation_then_runs_alone(monkeypatch):
    monkeypatch.setattr(batch_size, "MAX_SECONDS", 0.05)
    run(crowd(n020x="sleep"))
    assert not any(companions(actor_id) for actor_id in crowd() if actor_id > "n020x")
    assert set(starts.values()) == {1}
    assert outcomes() == {("completed", 1): 61}


def test_a_turn_that_is_slow_and_then_begins_to_run_sql_ends_its_commit(monkeypatch):
    monkeypatch.setattr(batch_size, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(sharing, "TURNS_AFTER_SQL", 0)
    first_commit = []

    def sleep_once(self):
        if not first_commit:
            first_commit.append(connection.run_on_commit)
            time.sleep(0.1)

    monkeypatch.setattr(Neighbour, "_sleep", sleep_once)
    run(crowd(n020x="sleep write"))
    assert transactions["n021", 0] is not first_commit[0]


def test_a_callback_can_call_an_actor_that_its_commit_had_no_time_for(monkeypatch, caplog):
    monkeypatch.setattr(batch_size, "MAX_SECONDS", 0.05)
    run(crowd(n020x="sleep call_next_after_commit"))
    assert not [record for record in caplog.records if record.exc_info]
    assert states()["n021"]["steps"] == [0, 1]


def test_only_turns_of_one_tenant_share_a_commit(actors_settings):
    actors_settings(CARRY=[carriers.variable(tenant, isolates=True)])
    owners = {actor_id: ("a", "b", None)[n % 3] for n, actor_id in enumerate(crowd())}
    with bulk():
        for actor_id, owner in [*owners.items(), ("n040", "a")]:
            token = tenant.set(owner)
            Neighbour.ref(actor_id).act.enqueue()
            tenant.reset(token)
    burst()
    assert commits() < 30
    assert all(owners[other] == owners[one] for one in owners for other in companions(one))
    stored = dict(Instance.objects.values_list("actor_id", "tenant"))
    assert stored == {actor_id: owner and {"tenant": owner} for actor_id, owner in owners.items()}
    assert outcomes() == {("completed", 1): 60, ("dead", 1): 1}


def test_turns_share_commits_with_those_that_have_the_same_time_out():
    hurried = set(list(crowd())[::2])
    with bulk():
        for actor_id in crowd():
            actor = Neighbour.ref(actor_id)
            (actor.hurry if actor_id in hurried else actor.act).enqueue()
    burst()
    assert commits() < 20
    assert all(companions(actor_id) <= hurried for actor_id in hurried)
    assert outcomes() == {("completed", 1): 60}


def test_a_turn_that_overruns_leaves_only_its_own_actor_marked():
    with bulk():
        for actor_id in crowd():
            Neighbour.ref(actor_id).hurry.enqueue("overrun_among_others")
    with pytest.raises(CommandError, match="overran") as stopped:
        burst()
    marked = Instance.objects.get(started_by__isnull=False)
    assert marked.actor_id in str(stopped.value)
    assert len(companions(marked.actor_id)) == 5
    waiting = Message.objects.filter(status="pending")
    assert set(waiting.values_list("attempts", "conflicts", "crashes")) == {(0, 0, None)}


def test_a_long_mailbox_among_short_ones_runs_in_order():
    with bulk():
        for step in range(600):
            Neighbour.ref("n030x").act.enqueue(step=step)
    run(crowd())
    assert states()["n030x"]["steps"] == list(range(600))
    assert outcomes() == {("completed", 1): 660}


def test_reports_follow_the_messages_of_a_shared_commit():
    listener = Neighbour.ref("n-listener")
    with bulk():
        for actor_id in crowd():
            Neighbour.ref(actor_id).act.using(reply_to=listener.hear).enqueue()
    burst()
    assert companions("n040")
    assert states()["n-listener"]["heard"] == 60


def test_after_a_failed_commit_only_the_message_at_fault_spends_an_attempt(monkeypatch):
    def refuse_one_delivery(execute, sql, params, many, context):
        is_refused = "INSERT INTO django_actors_delivery" in sql and "n040x" in str(params)
        return execute(
            sql.replace("recipient", "no_column") if is_refused else sql, params, many, context
        )

    def act_under_the_wrapper(self):
        if refuse_one_delivery not in connection.execute_wrappers:
            connection.execute_wrappers.append(refuse_one_delivery)

    monkeypatch.setattr(Neighbour, "_nothing", act_under_the_wrapper)
    run(crowd("nothing send", n040x="send"))
    assert max(count for (actor_id, _), count in starts.items() if actor_id != "n040x") == 2
    assert outcomes() == {("completed", 1): 60, ("dead", 1): 1}
    assert sent() == list(crowd())
    assert all(state["steps"] == [0] for state in states().values() if state)


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_message_that_is_locked_elsewhere_holds_up_no_other_actor():
    with bulk():
        for actor_id in crowd():
            Neighbour.ref(actor_id).act.enqueue()
    locked_id = Message.objects.get(actor_id="n040").pk
    worker = threading.Thread(target=lambda: (burst(threads=2), connections.close_all()))
    with transaction.atomic():
        Message.objects.select_for_update().get(pk=locked_id)
        worker.start()
        deadline = time.monotonic() + 20
        while outcomes().total() < 59 and time.monotonic() < deadline:
            time.sleep(0.02)
        assert outcomes() == {("completed", 1): 59}
    worker.join()
    assert outcomes() == {("completed", 1): 60}
