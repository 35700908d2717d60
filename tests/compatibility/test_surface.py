"""All that the latest release's manual shows is still there, and takes what it took."""

import json

import pytest

from django_actors import Actor, exceptions, outbox, testing, urls
from django_actors.models import Delivery, Worker
from tests.compatibility import releases
from tests.compatibility.surface import manual, names, wiring
from tests.compatibility.surface.comparison import breaks
from tests.harness.children import Spawner
from tests.harness.workspace import PROJECT_ROOT

pytestmark = pytest.mark.databases("sqlite")

DESCRIBE = """
    import json, pathlib, sys
    from tests.compatibility import surface

    pathlib.Path(sys.argv[1]).write_text(json.dumps(surface.describe(pathlib.Path.cwd())))
"""
#: The promises that are broken on purpose. The changelog says what to do about each.
DELIBERATE_BREAKS = [
    # `timeout=None` now means no limit, so it cannot also stand for an option that was left out.
    "django_actors.channels.configure, parameters: the default of timeout is no longer None",
]


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    file = tmp_path_factory.mktemp("surface") / "surface.json"
    with Spawner(quick=True) as spawn:
        child = spawn.python(DESCRIBE, file)
        assert child.wait() == 0, child.report()
    return json.loads(file.read_text())


@pytest.mark.processes
def test_the_latest_releases_public_surface_still_holds(today):
    assert breaks(releases.surface(), today) == DELIBERATE_BREAKS


@pytest.mark.processes
def test_the_manual_still_shows_all_that_the_latest_release_made_public(today):
    assert breaks(releases.surface(), manual.only_public(today, PROJECT_ROOT)) == DELIBERATE_BREAKS


def breaks_after(change):
    """What a change to the real package does to the latest release's promises."""
    promised = releases.surface()
    before = breaks(promised, names.describe() | wiring.describe())
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        after = breaks(promised, names.describe() | wiring.describe())
    return [line for line in after if line not in before]


class Orphan(exceptions.ActorError):
    pass


CHANGES = {
    "django_actors.outbox.cancel is gone": lambda patch: patch.delattr(outbox, "cancel"),
    "django_actors.testing.drain, parameters: deliveries can no longer be passed as it was": (
        lambda patch: patch.setattr(testing, "drain", lambda: None)
    ),
    "django_actors.outbox.aenqueue, async: True became False": (
        lambda patch: patch.setattr(outbox, "aenqueue", outbox.enqueue)
    ),
    "django_actors.Actor.max_attempts, value: 5 became 3": (
        lambda patch: patch.setattr(Actor, "max_attempts", 3)
    ),
    "django_actors.exceptions.CallTimeout, ancestors: TimeoutError is gone": (
        lambda patch: patch.setattr(exceptions, "CallTimeout", Orphan)
    ),
    "django_actors.exceptions.MessageFailed.error is gone": (
        lambda patch: patch.setattr(exceptions, "MessageFailed", Orphan)
    ),
    "django_actors.models.Delivery.payload is gone": (
        lambda patch: patch.setattr("django_actors.models.Delivery", Worker)
    ),
    "permission retry_delivery is gone": (
        lambda patch: patch.setattr(Delivery._meta, "permissions", ())
    ),
    "route django_actors:message is gone": lambda patch: patch.setattr(urls, "urlpatterns", []),
}


@pytest.mark.parametrize("line", CHANGES)
def test_a_removal_or_a_change_is_noticed(line):
    assert line in breaks_after(CHANGES[line])


def test_additions_are_allowed():
    def add(patch):
        patch.setattr(Actor, "actor_novelty", 1, raising=False)
        patch.setattr(outbox, "cancel", lambda delivery_id, *, interrupt=False, novelty=None: None)
        patch.setattr(outbox, "Verdict", outbox.Verdict | Orphan)

    assert breaks_after(add) == []


@pytest.mark.parametrize(
    ("was", "now", "holds"),
    [
        (lambda a: 0, lambda a, b=1, *, c=2, **d: 0, True),
        (lambda a: 0, lambda a, b: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda a: 0, lambda a=1: 0, True),
        (lambda a=1: 0, lambda a: 0, False),
        (lambda a=1: 0, lambda a=2: 0, False),
        (lambda a, /: 0, lambda b: 0, True),
        (lambda a: 0, lambda b: 0, False),
        (lambda *, a, b: 0, lambda b, a: 0, True),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a: 0, lambda *, a: 0, False),
        (lambda a: 0, lambda a, /: 0, False),
        (lambda *a: 0, lambda *b, c=1: 0, True),
        (lambda *a: 0, lambda c=1, *a: 0, False),
        (lambda a, **b: 0, lambda a: 0, False),
    ],
)
def test_a_signature_holds_if_every_earlier_call_means_the_same(was, now, holds):
    assert (breaks({"f": names.facts(was)}, {"f": names.facts(now)}) == []) is holds


def test_a_command_may_come_to_require_less_but_not_more():
    less, more = {"command": {"requires": []}}, {"command": {"requires": ["--type"]}}
    assert breaks(more, less) == []
    assert breaks(less, more) == ["command, requires: --type is new"]
