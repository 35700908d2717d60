import inspect
from typing import get_args

import pytest

from django_actors import outbox
from django_actors.channels import configure, copy, register_built_in
from django_actors.exceptions import InvalidPayload, UnknownChannel
from django_actors.models import Delivery
from django_actors.registry.channels import OPTION_NAMES


def test_a_project_replaces_a_built_in_channel_and_its_checks(deliver):
    outbox.channel("email")(lambda delivery: "mine")
    register_built_in()
    assert deliver("email", payload={"template": 7}).result == "mine"


def test_a_configured_channel_keeps_its_checks(db):
    configure("email", concurrency=1)
    with pytest.raises(InvalidPayload, match="subject"):
        outbox.enqueue("email", recipient="ada@example.com", payload={})


@pytest.mark.parametrize("option", ["timeout", "concurrency", "max_attempts"])
def test_an_option_of_zero_is_refused(option):
    configure("webhook", **{option: 1})
    with pytest.raises(InvalidPayload, match=option):
        configure("webhook", **{option: 0})


def test_a_digest_function_may_be_registered_after_its_channel_is_configured(deliver):
    notify = outbox.channel("channels.notify")(lambda delivery: "single")
    configure("channels.notify", concurrency=1)
    notify.digest(lambda digest: "digest")
    assert deliver("channels.notify", digest_key="daily").result == "digest"


def test_a_webhook_with_a_digest_key_is_refused(db, actors_settings):
    actors_settings(WEBHOOK_ENDPOINT=lambda delivery: None)
    with pytest.raises(InvalidPayload, match="digest_key"):
        outbox.enqueue("webhook", recipient="customer-1", digest_key="daily")
    assert not Delivery.objects.exists()
    assert outbox.enqueue("webhook", recipient="customer-1").status == "pending"


def test_a_misspelt_channel_cannot_be_configured():
    with pytest.raises(UnknownChannel, match="Did you mean 'webhook'"):
        configure("webhooks", timeout=5)


def test_start_up_loads_neither_urllib3_nor_smtplib(spawn):
    child = spawn.python("""
        import sys
        print("loaded:", sorted({"urllib3", "smtplib"} & set(sys.modules)))
    """)
    assert child.wait() == 0
    assert "loaded: []" in child.output


def test_every_way_to_give_options_takes_every_option():
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)

    [copy_options] = get_args(inspect.signature(copy).parameters["options"].annotation)
    assert keywords(outbox.channel) == keywords(configure) == OPTION_NAMES
    assert tuple(copy_options.__annotations__) == OPTION_NAMES


def test_a_misspelt_option_of_a_copy_is_refused():
    with pytest.raises(TypeError, match="concurency"):
        copy("webhook", "channels.slow", concurency=1)
    copy("webhook", "channels.slow", concurrency=1)
