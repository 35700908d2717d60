"""`actors_prune`."""

import io
import re
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.lookup.till import ENDINGS, Till, finish

pytestmark = pytest.mark.django_db

DEAD = {"message dead", "delivery dead"}
UNFINISHED = {"message pending", "message scheduled", "delivery pending", "delivery in_flight"}
MESSAGES = {"message completed", "message rejected", "message cancelled"}
DELIVERIES = {"delivery success", "delivery suppressed"}
EVERYTHING = DEAD | UNFINISHED | MESSAGES | DELIVERIES


def prune(*arguments):
    """The numbers of messages and of deliveries that it reports."""
    out = io.StringIO()
    call_command("actors_prune", *arguments, stdout=out)
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", out.getvalue())]


def left():
    return {
        f"{model.__name__.lower()} {status}"
        for model in [Message, Delivery]
        for status in model.objects.values_list("status", flat=True)
    }


def age(**how_long):
    then = timezone.now() - timedelta(**how_long)
    for model in [Message, Delivery]:
        model.objects.update(created_at=then - timedelta(days=1000))
        model.objects.exclude(finished_at=None).update(finished_at=then)


@pytest.fixture
def _one_of_each():
    till = Till.ref("t")
    for ending in ENDINGS:
        finish(till, ending, ending=ending)
    till.pay.enqueue().cancel()
    till.pay.enqueue()
    till.pay.using(run_after=timedelta(hours=1)).enqueue()
    for verdict in [outbox.Success(), outbox.Suppressed("no"), outbox.Dead("no"), None]:
        outbox.enqueue("echo")
        [claimed] = Delivery.objects.claim(node_id="a")
        if verdict:
            outbox.ack(claimed, verdict)
    outbox.enqueue("echo")
    assert left() == EVERYTHING


@pytest.mark.usefixtures("_one_of_each")
class TestWhatGoes:
    def test_finished_rows_go_after_30_days_and_dead_ones_after_180(self):
        for days, counts, kept in [
            (29.9, [0, 0], EVERYTHING),
            (30.1, [3, 2], UNFINISHED | DEAD),
            (179.9, [0, 0], UNFINISHED | DEAD),
            (180.1, [1, 1], UNFINISHED),
        ]:
            age(days=days)
            assert (prune(), left()) == (counts, kept), days

    @pytest.mark.parametrize(
        ("name", "gone"),
        [
            ("MESSAGE_RETENTION", MESSAGES),
            ("DELIVERY_RETENTION", DELIVERIES),
            ("DEAD_RETENTION", DEAD),
        ],
    )
    def test_each_setting_governs_its_own_rows(self, actors_settings, name, gone):
        actors_settings(**{name: timedelta(days=1)})
        age(days=2)
        prune()
        assert left() == EVERYTHING - gone

    def test_older_than_reaches_dead_rows_only_with_include_dead(self):
        age(days=8)
        assert prune("--older-than", "9d", "--include-dead") == [0, 0]
        prune("--older-than", "7d")
        assert left() == UNFINISHED | DEAD
        prune("--older-than", "7d", "--include-dead")
        assert left() == UNFINISHED

    def test_older_than_can_keep_rows_that_the_settings_would_not(self):
        age(days=40)
        prune("--older-than=60d")
        assert left() == EVERYTHING

    def test_a_dry_run_counts_what_would_go_and_deletes_nothing(self):
        arguments = ["--older-than=0s", "--include-dead"]
        assert (prune(*arguments, "--dry-run"), left()) == ([4, 3], EVERYTHING)
        assert (prune(*arguments), left()) == ([4, 3], UNFINISHED)

    def test_state_keys_and_the_mailbox_are_untouched(self):
        before = list(Instance.objects.values())
        prune("--older-than=0s", "--include-dead")
        assert list(Instance.objects.values()) == before
        drain(deliveries=False)
        assert Till.ref("t").snapshot().payments == 2

    def test_a_dead_message_that_was_retried_stays(self):
        age(days=200)
        dead = Till.ref("t").find_by(idempotency_key="dead")
        dead.retry()
        prune()
        assert dead.outcome().status == "pending"

    @pytest.mark.parametrize("text", ["7D", " 7 days ", "1w", "168h", "6d 24h", "P7D"])
    def test_an_age_is_read_as_people_type_it(self, text):
        age(days=6.9)
        assert prune("--older-than", text) == [0, 0]
        age(days=7.1)
        assert prune("--older-than", text) == [3, 2]

    @pytest.mark.parametrize("text", ["7", "", "-7d", "soon", "1mo", "1M", "999999999d"])
    def test_an_age_that_is_unclear_is_refused_by_name(self, text):
        age(days=1)
        with pytest.raises(CommandError, match="--older-than"):
            prune(f"--older-than={text}")
        assert left() == EVERYTHING


def test_a_large_backlog_goes_in_batches():
    finish(Till.ref("t"), None)
    row = Message.objects.values().get()
    del row["id"]
    Message.objects.bulk_create(
        [Message(**row | {"request_id": f"{number:032x}"}) for number in range(1200)], 200
    )
    with CaptureQueriesContext(connection) as captured:
        assert prune("--older-than=0s") == [1201, 0]
    assert 1 < sum(query["sql"].startswith("DELETE") for query in captured) < 20
    assert not Message.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_two_prunes_at_once_delete_each_row_once(race):
    for _ in range(20):
        finish(Till.ref("t"), None)
    first, second = race(*[lambda: prune("--older-than=0s")] * 2)
    assert first[0] + second[0] == 20
    assert not Message.objects.exists()
