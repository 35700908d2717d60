"""During a deploy, the latest release's web processes go on writing to the migrated tables."""

import pytest
from django.db import DatabaseError, connection, migrations, models
from django.db.migrations.loader import MigrationLoader

from django_actors.models import Delivery, Instance, PausedChannel
from django_actors.testing import drain
from tests.compatibility import expected, releases
from tests.compatibility.actors import Logbook

pytestmark = pytest.mark.databases(*releases.DATABASES)


@pytest.fixture
def recording(request, django_db_blocker):
    with django_db_blocker.unblock():
        yield releases.Recording(releases.latest(), request.config.getoption("database"))


@pytest.fixture
def upgraded(recording, clock):
    with recording.upgraded():
        yield


def add_column(model, field):
    """As a migration would."""
    before = MigrationLoader(connection).project_state()
    migration = migrations.Migration("later", "django_actors")
    migration.operations = [migrations.AddField(model, "novelty", field)]
    with connection.schema_editor() as editor:
        migration.apply(before, editor)


def test_their_statements_succeed_and_what_they_leave_gets_done(recording, upgraded, clock):
    recording.replay_writes()
    resent = {"idempotency_key": "call", "reply_to": Logbook.ref("web told").heard}
    assert Logbook.ref("web").note.using(**resent)("keyed call") == 3
    assert [row.channel for row in PausedChannel.objects.all()] == ["webhook"]

    clock.move_to(expected.NEXT_MORNING)
    drain(raise_errors=True)
    lines = {name: each for name, each in expected.LINES.items() if name != "owed"}
    assert expected.lines() == lines | {
        "web": [
            *["first call", "call", "keyed call", "earlier message", "call behind it", "atomic"],
            *["enqueued", "reminder", "scheduled"],
        ],
        "web forwarding": ["completed: 1"],
        "web posting": ["from a turn success: sent"],
        "web other": ["forwarded"],
        "web told": ["completed: 3", "acked success: by hand"],
        "finished": ["called", "completed", "dead"],
        "told": [*lines["told"], "dead success: sent"],
    }
    deliveries = expected.deliveries()
    assert deliveries["acked"] == ("success", 1, "by hand")
    assert deliveries["put off"] == ("pending", 1, None)
    assert deliveries["withdrawn"] == ("suppressed", 0, None)
    assert deliveries["queued"] == ("success", 1, "sent")


def test_the_counts_that_they_leave_out_start_at_zero(recording, upgraded):
    recording.replay_writes()
    assert Instance.objects.get(actor_id="web").revision == 0
    assert Delivery.objects.get(idempotency_key="queued").unsent_claims == 0


def test_a_new_column_with_only_a_python_default_would_stop_them(recording, upgraded):
    add_column("message", models.IntegerField(default=0))
    with pytest.raises(DatabaseError, match="novelty"):
        recording.replay_writes()


def test_a_new_column_that_is_nullable_or_has_a_db_default_would_not(recording, upgraded):
    add_column("message", models.IntegerField(default=0, db_default=0))
    add_column("delivery", models.IntegerField(null=True))
    recording.replay_writes()
    assert Logbook.ref("web").snapshot().lines[-1] == "atomic"
