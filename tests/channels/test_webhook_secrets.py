"""Everything confidential in these tests contains "hush", or is the signing secret."""

import logging

import pytest

from django_actors.exceptions import NonRetryableError
from django_actors.models import Delivery
from tests.channels.receivers import SECRET, answers, echoes

TOKEN = {"X-Token": "hush-header"}


@pytest.fixture
def recorded(caplog):
    """All text in the rows and the logs, at every level."""
    caplog.set_level(logging.DEBUG)
    return lambda: f"{list(Delivery.objects.values())} {caplog.text}"


def assert_discreet(text):
    assert "hush" not in text
    assert SECRET[6:-1] not in text


def confidential_url(port):
    return f"http://hush-user:hush-pass@127.0.0.1:{port}/hush-path?hush-query"


@pytest.mark.parametrize(
    "reply",
    [
        "%s\r\n",
        "HTTP/9 200 %s\r\n\r\n",
        "HTTP/1.1 200 %s\r\nX-Echo: %s\r\n\r\n%s",
        "HTTP/1.1 200 OK\r\nno colon %s\r\n\r\n",
        "HTTP/1.1 302 %s\r\nLocation: %s\r\n\r\n%s",
        "HTTP/1.1 410 %s\r\n\r\n%s",
        "HTTP/1.1 500 %s\r\nRetry-After: %s\r\nContent-Length: %s\r\n\r\n%s",
    ],
)
def test_an_echoing_receiver_puts_no_secret_in_a_row_or_a_log(listen, post, recorded, reply):
    receiver = listen(echoes(reply))
    assert post(confidential_url(receiver.port), headers=TOKEN).attempts == 1
    assert "hush-path" in receiver.requests[0].line
    assert_discreet(recorded())


def test_a_failed_connection_names_no_secret(post, closed_port, recorded):
    assert post(confidential_url(closed_port), headers=TOKEN).status == "pending"
    assert_discreet(recorded())


@pytest.mark.parametrize(
    ("endpoint", "words"),
    [
        ({"url": "http://hush:hush@[/hush"}, "URL is malformed"),
        ({"url": "/hush"}, "must start with https://"),
        ({"url": "hush://"}, "must start with https://"),
        ({"url": None}, "URL is NoneType"),
        ({"url": "/" + "hush" * 2000}, "over 8,000"),
        ({"secrets": []}, "has 0 secrets"),
        ({"secrets": None}, "has 0 secrets"),
        ({"secrets": [SECRET] * 17}, "has 17 secrets"),
        ({"secrets": [SECRET, "whsec_hush!"]}, "secret 2 is not"),
        ({"secrets": "whsec_"}, "secret 1 is not"),
        ({"headers": {"X-Token": "hush\r\nX-More: 1"}}, "X-Token must be one line"),
        ({"headers": {"X-Token": "hush€"}}, "X-Token must be one line"),
        ({"headers": {"Authorization: hush": ""}}, "malformed name"),
        ({"headers": {"Webhook-Signature": "hush"}}, "reserved"),
        ({"headers": {"Host": "hush"}}, "reserved"),
        ({"headers": ["hush"]}, "must be a dict"),
    ],
)
def test_a_bad_endpoint_is_described_but_not_quoted(listen, post, recorded, endpoint, words):
    receiver = listen(answers(200))
    row = post(**{"url": confidential_url(receiver.port), **endpoint})
    assert (row.status, receiver.connections) == ("pending", 0)
    assert words in row.error
    assert_discreet(recorded())


@pytest.mark.parametrize(("kind", "status"), [(KeyError, "pending"), (NonRetryableError, "dead")])
def test_a_lookup_that_raises_is_located_but_not_quoted(
    deliver, actors_settings, recorded, caplog, kind, status
):
    def endpoint(delivery):
        raise kind(SECRET) from ValueError("hush")

    actors_settings(WEBHOOK_ENDPOINT=endpoint)
    row = deliver("webhook", recipient="customer-1", payload={})
    assert row.status == status
    assert f"raised {kind.__name__} at test_webhook_secrets.py:" in row.error
    assert_discreet(recorded())
    assert [each.exc_info[1].__context__ for each in caplog.records if each.exc_info] == [None]


def test_a_lookup_that_gives_something_else_is_not_quoted(deliver, actors_settings, recorded):
    actors_settings(WEBHOOK_ENDPOINT=lambda delivery: ("hush", SECRET))
    assert "returned tuple" in deliver("webhook", recipient="customer-1", payload={}).error
    assert_discreet(recorded())
