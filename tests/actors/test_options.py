"""What `@operation(...)` says, beside the class and `using`."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from django_actors import Actor, operation
from django_actors.exceptions import InvalidPayload, MessageFailed
from django_actors.models import Message
from django_actors.testing import drain

pytestmark = pytest.mark.django_db


class Renewal(Actor):
    max_attempts = 2

    @operation
    def usual(self) -> None:
        raise ValueError

    @operation(max_attempts=4, backoff="1h")
    def dogged(self) -> None:
        raise ValueError

    @operation
    def plan(self) -> None:
        self.remind(self.dogged, after=0)()


def attempts_until_dead(name):
    with time_machine.travel(timezone.now(), tick=False) as clock:
        for _ in range(8):
            drain()
            clock.shift(timedelta(days=1))
    return Message.objects.get(operation=name, status="dead").attempts


@pytest.mark.parametrize(
    ("name", "given", "attempts"), [("usual", None, 2), ("dogged", None, 4), ("dogged", 3, 3)]
)
def test_using_overrides_the_operation_which_overrides_the_class(name, given, attempts):
    getattr(Renewal.ref("r"), name).using(max_attempts=given).enqueue()
    assert attempts_until_dead(name) == attempts


def test_the_options_hold_for_a_reminder():
    Renewal.ref("r").plan()
    assert attempts_until_dead("dogged") == 4


def test_a_call_still_gets_one_attempt():
    with pytest.raises(MessageFailed):
        Renewal.ref("r").dogged()
    assert Message.objects.get().attempts == 1


def test_a_backoff_above_the_settings_cap_is_kept():
    Renewal.ref("r").dogged.enqueue()
    with time_machine.travel(timezone.now(), tick=False) as clock:
        assert drain() == 1
        clock.shift(timedelta(minutes=44))
        assert drain() == 0
        clock.shift(timedelta(minutes=17))
        assert drain() == 1


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("priority", 101, 100),
        ("priority", -101, -100),
        ("priority", 1.5, 1),
        ("priority", True, 1),
        ("max_attempts", 0, 1),
        ("backoff", "soon", "1 Minute"),
        ("backoff", 0, 0.1),
        ("turn_timeout", "8d", timedelta(days=7)),
        ("turn_timeout", -1, "2m"),
    ],
)
def test_a_bad_option_is_refused_by_name_where_it_is_declared(name, bad, good):
    with pytest.raises(InvalidPayload, match=name):
        operation(**{name: bad})
    assert callable(operation(**{name: good}))


@pytest.mark.parametrize("bad", [101, -101, "high", 1.0, False])
def test_a_bad_priority_is_refused_by_name_in_using(bad):
    with pytest.raises(InvalidPayload, match="priority"):
        Renewal.ref("r").usual.using(priority=bad)


def test_a_priority_among_the_arguments_is_pointed_to_using():
    with pytest.raises(InvalidPayload, match=r"using\(priority"):
        Renewal.ref("r").usual.enqueue(priority=1)
