"""Release 0.1 stored a secret that a serializer of the project's revealed. That goes on working."""

import json
from typing import Annotated

import pydantic
import pytest
from django.core import checks
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, SecretBytes, SecretStr

from django_actors import Actor, outbox, query
from django_actors.exceptions import InvalidPayload, SecretUnavailable
from django_actors.http import WatchView
from django_actors.models import Message
from django_actors.testing import drain
from tests.harness.markers import all_stored
from tests.secrets.actors import Login, echo
from tests.secrets.rows import LOGIN, OLD, PLAIN, SECRET, has_plain, tokens

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.django_db]

reveal = PlainSerializer(lambda secret: secret.get_secret_value())
Open = Annotated[SecretStr, reveal]
Reversed = Annotated[
    SecretStr,
    PlainSerializer(lambda secret: secret.get_secret_value()[::-1]),
    BeforeValidator(lambda text: text[::-1]),
]


class ByField(BaseModel):
    secret: SecretStr
    spare: SecretStr | None = None

    @pydantic.field_serializer("secret", "spare", when_used="json-unless-none")
    def reveal(self, value):
        return value.get_secret_value()


class ByList(BaseModel):
    logins: list[Login]
    first: Login | None = None

    @pydantic.field_serializer("logins", "first", when_used="unless-none")
    def reveal(self, logins):
        return [{**vars(each), "password": each.password.get_secret_value()} for each in logins]


class ByModel(BaseModel):
    secret: SecretStr

    @pydantic.model_serializer
    def reveal(self):
        return {"secret": self.secret.get_secret_value()}


class Joined(BaseModel):
    secret: SecretStr

    @pydantic.model_serializer
    def join(self):
        return f"key:{self.secret.get_secret_value()}"

    @pydantic.model_validator(mode="before")
    @classmethod
    def split(cls, text):
        return {"secret": text.removeprefix("key:")}


def key_warnings():
    found = checks.run_checks(tags=["django_actors"])
    return [each.msg for each in found if "Echo" in each.msg or "revealed" in each.msg]


@pytest.mark.parametrize(
    ("hint", "value", "stored", "encrypts"),
    [
        (Open, SECRET, PLAIN, True),
        (Open | None, SECRET, PLAIN, True),
        (Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)], SECRET, PLAIN, True),
        (Annotated[SecretBytes, reveal], SecretBytes(b"abc"), "YWJj", True),
        (ByField, ByField(secret=PLAIN, spare=PLAIN), {"secret": PLAIN, "spare": PLAIN}, True),
        (
            ByList,
            ByList(logins=[LOGIN]),
            {"logins": [{"user": "ann", "password": PLAIN, "port": 22}], "first": None},
            True,
        ),
        (ByModel, ByModel(secret=PLAIN), {"secret": PLAIN}, True),
        (Joined, Joined.model_validate(PLAIN), f"key:{PLAIN}", False),
        (Reversed, SECRET, PLAIN[::-1], False),
        (dict[Open, int], {SECRET: 1}, {PLAIN: 1}, False),
    ],
)
def test_it_needs_no_key_and_with_one_is_encrypted_if_it_can_be(
    keys, hint, value, stored, encrypts
):
    keys()
    actor = echo(hint)
    assert actor.echo.using(idempotency_key="k")(value) == value
    assert (Message.objects.get().result, key_warnings()) == (stored, [])
    keys(OLD)
    assert actor.echo.using(idempotency_key="k")(value) == value
    assert actor.snapshot().held == [value]
    actor.destroy()
    assert actor.echo(value) == value
    assert actor.snapshot().held == [value]
    assert bool(tokens(all_stored())) == encrypts
    assert not (encrypts and has_plain(all_stored()))


def test_a_wrong_value_is_refused_as_such_and_does_not_wait_for_a_key(keys):
    keys()
    with pytest.raises(InvalidPayload, match="99"):
        echo(Annotated[SecretStr, Field(min_length=99), reveal]).echo(SECRET)


def test_a_secret_beside_it_that_has_no_serializer_still_needs_a_key(keys):
    actor, both = echo(tuple[Open, SecretStr]), (SECRET, SECRET)
    keys()
    assert key_warnings()
    with pytest.raises(SecretUnavailable, match="needs a key"):
        actor.echo(both)
    keys(OLD)
    assert actor.echo(both) == both
    assert not has_plain(all_stored())


def test_a_malformed_key_does_not_mean_plain_text(keys):
    actor = echo(Open)
    actor.echo(SecretStr(""))
    keys(OLD[1:])
    with pytest.raises(SecretUnavailable):
        actor.echo(SECRET)


def test_a_channel_sends_it_with_no_key(keys):
    @outbox.channel("secrets.revealed")
    def revealed(delivery: outbox.ClaimedDelivery[Open]) -> Open:
        return delivery.payload

    keys()
    delivery = revealed.enqueue(payload=SECRET)
    drain(raise_errors=True)
    assert (outbox.wait(delivery.delivery_id, 0).result, key_warnings()) == (SECRET, [])


def test_a_query_string_still_takes_it(keys, rf, admin_user):
    class Door(Actor):
        @query(live=True)
        def opens(self, code: Open) -> bool:
            return code == SECRET

    keys()
    request = rf.get("/", {"arguments": json.dumps({"code": PLAIN})})
    request.user = admin_user
    response = WatchView.as_view(operation=Door.opens)(request, actor_id="d")
    assert "data: true\n" in response.text
