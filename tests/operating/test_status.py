import json
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_actors import outbox, testing
from django_actors.db import database
from django_actors.exceptions import MessageFailed
from django_actors.mailbox import timers
from django_actors.models import Delivery, Instance
from django_actors.operating.status import Count, status, throughput
from tests.operating import rows
from tests.testapp.actors import Cart, Journal

pytestmark = pytest.mark.django_db

HOUR, MINUTE = timedelta(hours=1), timedelta(minutes=1)


@pytest.fixture
def frozen():
    with time_machine.travel(datetime(2030, 1, 1, 12, 1, tzinfo=UTC), tick=False) as traveller:
        yield traveller


def queue(name, **options):
    found = status(database(), **options)
    [match] = [q for q in (*found.actor_types, *found.channels) if q.name == name]
    return match


def die():
    with pytest.raises(MessageFailed) as failure:
        Journal.ref("j").give_up()
    return failure.value.reference


class TestFigures:
    def test_each_type_and_channel_has_its_own_backlog_and_oldest_wait(self, frozen):
        Cart.ref("done").add("tea")
        Cart.ref("a").add.enqueue("tea")
        outbox.enqueue("echo", payload={}, digest_key="d")
        frozen.shift(MINUTE)
        Cart.ref("b").add.enqueue("tea")
        Journal.ref("j").write.enqueue("x")
        outbox.enqueue("echo", payload={})
        frozen.shift(MINUTE)
        found = {n: (queue(n).backlog, queue(n).oldest_wait) for n in ("Cart", "Journal", "echo")}
        assert found == {
            "Cart": (Count(2), 2 * MINUTE),
            "Journal": (Count(1), MINUTE),
            "echo": (Count(2), 2 * MINUTE),
        }
        assert (queue("email").backlog, queue("email").oldest_wait) == (Count(0), None)

    @pytest.mark.parametrize("name", ["Cart", "echo"])
    def test_a_wait_counts_from_when_scheduled_work_fell_due(self, frozen, name):
        Cart.ref("a").add.using(run_after=HOUR).enqueue("tea")
        outbox.enqueue("echo", payload={}, run_after=HOUR)

        def figures():
            found = queue(name)
            return found.backlog, found.scheduled, found.oldest_wait

        assert figures() == (Count(0), Count(1), None)
        frozen.shift(HOUR + MINUTE)
        assert figures() == (Count(1), Count(0), MINUTE)
        assert timers.wake_due(database()) == 1
        assert figures() == (Count(1), Count(0), MINUTE)

    def test_a_wait_counts_from_when_dead_work_was_retried(self, frozen):
        dead = die()
        assert (queue("Journal").dead, status(database()).dead_messages) == (Count(1), Count(1))
        frozen.shift(HOUR)
        dead.retry()
        frozen.shift(MINUTE)
        assert (queue("Journal").dead, queue("Journal").oldest_wait) == (Count(0), MINUTE)

    def test_a_claimed_delivery_is_backlog_again_once_its_claim_expires(self):
        outbox.enqueue("echo", payload={})
        Delivery.objects.claim(node_id="a")
        assert (queue("echo").backlog, queue("echo").in_flight) == (Count(0), Count(1))
        Delivery.objects.update(claim_expires_at=rows.ago(minutes=1))
        assert (queue("echo").backlog, queue("echo").in_flight) == (Count(1), Count(0))

    def test_a_count_stops_at_its_cap_and_a_flood_hides_no_other_type(self):
        for _ in range(5):
            rows.message()
        rows.message(actor_type="Journal")
        assert str(queue("Cart", cap=3).backlog) == "3+"
        assert str(queue("Journal", cap=3).backlog) == "1"

    def test_only_workers_with_a_recent_heartbeat_are_live_whatever_this_clock_says(self, frozen):
        rows.worker("live", silent=10, channels=["echo"])
        rows.worker("gone", silent=60)
        [live] = status(database()).workers
        assert (live.name, live.channels) == ("live", ("echo",))
        assert 10 <= live.heartbeat_age.total_seconds() < 30

    def test_throughput_puts_each_ending_in_the_bucket_of_its_time(self, frozen):
        Cart.ref("too old").add("tea")
        frozen.shift(10 * MINUTE)
        Cart.ref("a").add("tea")
        die()
        frozen.shift(4 * MINUTE)
        outbox.enqueue("echo", payload={})
        testing.drain()
        found = [
            (b.start.minute, b.messages.value, b.deliveries.value, b.dead.value)
            for b in throughput(database(), intervals=3)
        ]
        assert found == [(5, 0, 0, 0), (10, 1, 0, 1), (15, 0, 1, 0)]

    def test_a_bucket_past_the_cap_is_estimated_from_its_pace(self, frozen):
        frozen.move_to(throughput(database())[-1].end)
        for _ in range(9):
            frozen.shift(MINUTE / 2)
            Cart.ref("a").add("tea")
        capped, whole = (throughput(database(), cap=cap)[-1].messages for cap in (3, 10))
        assert (str(capped), capped.value + capped.estimated_rest) == ("3+", 9)
        assert (str(whole), whole.estimated_rest) == ("9", 0)

    def test_more_rows_types_and_channels_need_no_more_queries(self):
        def queries():
            with CaptureQueriesContext(connection) as captured:
                status(database()), throughput(database())
            return len(captured)

        rows.message()
        few = queries()
        for _ in range(5):
            rows.message(actor_type="Journal")
            rows.delivery()
            rows.delivery(channel="email")
        assert queries() == few


class TestUnrunnable:
    @pytest.mark.parametrize(
        ("columns", "reason"),
        [
            ({"actor_type": "Gone"}, "no such actor type"),
            ({"actor_type": "Gone", "status": "scheduled"}, "no such actor type"),
            ({"operation": "gone"}, "no such operation"),
            ({"arguments": {"sku": "tea", "colour": "red"}}, "arguments do not fit"),
            ({"arguments": {}}, "arguments do not fit"),
        ],
    )
    def test_a_message_whose_code_is_gone_is_listed(self, columns, reason):
        rows.message(**columns)
        [unrunnable] = status(database()).unrunnable
        assert reason in unrunnable.reason
        assert unrunnable.count == Count(1)

    def test_so_is_one_whose_state_is_from_newer_code(self):
        Cart.ref("c").add("tea")
        rows.message(arguments={"sku": "tea"})
        Journal.ref("j").post("x")
        outbox.cancel(Delivery.objects.get().delivery_id)
        assert status(database()).unrunnable == ()
        Instance.objects.filter(actor_type="Cart").update(state_version=7)
        assert "version 7" in status(database()).unrunnable[0].reason

    def test_unknown_names_are_found_on_every_side_of_the_known_ones(self):
        names = ["!first", "Cars", "Cart2", "Cart3", "cart", "~last"]
        for name in names:
            rows.message(actor_type=name)
            rows.delivery(channel=name)
        found = status(database())
        assert [q.name for q in found.actor_types if not q.defined] == names
        assert [q.name for q in found.channels if not q.defined] == names


class TestCommand:
    def test_json_has_numbers_and_seconds(self, command, frozen):
        rows.message()
        frozen.shift(MINUTE)
        found = json.loads(command("actors_status", "--json").output)
        [cart] = [q for q in found["actor_types"] if q["name"] == "Cart"]
        assert (cart["backlog"], cart["oldest_wait"], cart["capped"]) == (1, 60, [])
        assert len(found["throughput"]) == 12

    def test_stored_names_cannot_drive_the_terminal(self, command):
        rows.message(operation="\x1b[2J")
        rows.worker("w\x1b[2J")
        run = command("actors_status")
        assert run.code == 0
        assert run.output.count("\\x1b[2J") == 2
        assert "\x1b" not in run.output

    def test_a_check_passes_when_all_is_well(self, command):
        rows.message()
        assert command("actors_status", "--check").code == 0

    @pytest.mark.parametrize(
        ("tight", "loose", "named"),
        [
            ("--max-wait=89 minutes", "--max-wait=1h30m", "Cart: the oldest wait is 1h 30m"),
            ("--max-backlog=1", "--max-backlog=2", "Actor type Cart: the backlog is 2"),
            ("--max-backlog=0", "--max-backlog=20,000", "Channel echo: the backlog is 1"),
            ("--max-dead=0", "--max-dead=1", "1 ended dead in the last 1d"),
            ("--max-unrunnable=0", "--max-unrunnable=1", "1 message(s) cannot run here"),
            ("--min-workers=2", "--min-workers=1", "1 live worker(s), under --min-workers 2"),
        ],
    )
    def test_a_check_names_what_is_over(self, command, frozen, tight, loose, named):
        rows.message()
        rows.message(operation="gone")
        rows.delivery()
        rows.worker()
        die()
        frozen.shift(90 * MINUTE)
        lenient = ["actors_status", "--max-wait=1d", "--max-dead=9", "--max-unrunnable=9"]
        assert command(*lenient, loose).code == 0
        run = command(*lenient, tight, "--json")
        assert run.code == 1
        assert named in run.error
        assert json.loads(run.output)["over"] == run.error.splitlines()

    def test_an_unrunnable_count_that_is_only_a_lower_bound_fails_the_check(self, command):
        rows.message(arguments={})
        assert command("actors_status", "--max-unrunnable=1").code == 0
        rows.message(arguments={})
        assert "1+ message(s) cannot run" in command("actors_status", "--max-unrunnable=1").error

    def test_old_dead_work_stops_failing_the_check(self, command, frozen):
        die()
        assert command("actors_status", "--check").code == 1
        frozen.shift(25 * HOUR)
        assert command("actors_status", "--check").code == 0
        assert command("actors_status", "--dead-within=1w").code == 1

    @pytest.mark.parametrize(
        "option", ["--max-wait=soon", "--max-dead=-1", "--max-backlog=1,5", "--min-workers=1.5"]
    )
    def test_a_bad_threshold_is_refused_by_name(self, command, option):
        name, value = option.split("=")
        error = command("actors_status", option).error
        assert name in error
        assert value in error
