"""What becomes of whatever a channel's function returns or raises."""

import pytest

from django_actors import outbox, testing
from django_actors.exceptions import InvalidPayload, NonRetryableError, UnknownChannel
from tests.outbox.actors import Script
from tests.outbox.queues import stored

pytestmark = pytest.mark.django_db


@pytest.fixture
def send(queue, monkeypatch):
    """Sends one delivery through a channel that returns or raises `outcome`, and gives its row."""

    def send(outcome):
        def act(delivery):
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        monkeypatch.setattr(Script, "act", act)
        delivery = queue.enqueue("outbox.scripted")
        testing.drain()
        return stored(delivery)

    return send


@pytest.mark.parametrize(
    ("outcome", "status", "result", "error"),
    [
        ({"declined": True}, "success", {"declined": True}, None),
        (None, "success", None, None),
        (outbox.Success(1), "success", 1, None),
        (outbox.Retry("busy"), "pending", None, "busy"),
        (outbox.Dead("gone"), "dead", None, "gone"),
        (outbox.Suppressed("opted out"), "suppressed", None, "opted out"),
        (OSError("down"), "pending", None, "OSError: down"),
        (SystemExit(3), "pending", None, "SystemExit: 3"),
        (NonRetryableError("never"), "dead", None, "NonRetryableError: never"),
    ],
)
def test_a_send_is_one_attempt(send, outcome, status, result, error):
    row = send(outcome)
    assert (row.status, row.result, row.error, row.attempts) == (status, result, error, 1)


def test_a_send_whose_result_cannot_be_stored_is_dead(send):
    row = send({"response": object()})
    assert (row.status, row.attempts) == ("dead", 1)
    assert "response" in row.error


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("a\0b\ud800😀%s"),
        lambda: ValueError("😀" * 1_000_000),
        Unprintable,
        lambda: outbox.Retry("a\0b\ud800" + "x" * 1_000_000),
        lambda: outbox.Dead(Unprintable()),
        lambda: outbox.Suppressed("\0\udfff"),
    ],
    ids=["unstorable", "huge", "unprintable", "Retry", "Dead", "Suppressed"],
)
def test_a_nasty_error_is_stored_clean_and_bounded_and_the_attempt_counts(send, make):
    row = send(make())
    assert row.attempts == 1
    assert 0 < len(row.error.encode()) < 20_000
    assert "\0" not in row.error


@pytest.mark.parametrize(
    ("option", "value"),
    [("max_attempts", 0), ("backoff", -1), ("timeout", 0), ("concurrency", 0), ("timeout", "x")],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(InvalidPayload, match=option):
        outbox.channel("outbox.refused", **{option: value})(print)
    with pytest.raises(UnknownChannel):
        outbox.enqueue("outbox.refused")


def test_a_name_is_registered_once():
    with pytest.raises(TypeError, match="echo"):
        outbox.channel("echo")(print)


def test_a_digest_function_is_async_just_if_its_channel_is(declare):
    async def send(delivery):
        pass

    with pytest.raises(TypeError, match="digests need a plain `def`"):
        declare(print, "plain").digest(send)
    channel = declare(send)
    with pytest.raises(TypeError, match="digests need an `async def`"):
        channel.digest(print)
    assert channel.digest(send) is send
