import pytest

from django_actors import outbox
from django_actors.channels import configure, register_built_in
from django_actors.exceptions import InvalidPayload, UnknownChannel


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
