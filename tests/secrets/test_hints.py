"""Which hints can hold a secret, and what a refusal says."""

import traceback
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import pydantic
import pytest
from django.core import checks
from pydantic import BaseModel, Field, RootModel, SecretBytes, SecretStr
from typing_extensions import TypeAliasType, TypedDict

from django_actors.exceptions import InvalidPayload
from tests.harness.markers import all_stored
from tests.secrets.actors import Grant, Login, echo
from tests.secrets.rows import GRANT, LOGIN, OTHER, PLAIN, SECRET, has_plain, tokens

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.django_db]

Alias = TypeAliasType("Alias", SecretStr)


class Pair(NamedTuple):
    name: str
    secret: SecretStr


class Typed(TypedDict):
    secret: SecretStr


class Own(SecretStr):
    pass


class Tree(BaseModel):
    secret: SecretStr
    below: list["Tree"] = []


@pydantic.dataclasses.dataclass
class Checked:
    secret: Annotated[SecretStr, Field(min_length=8)]


def quoting(value):
    raise ValueError(f"{value.get_secret_value()} is too weak")


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (SecretStr, SECRET),
        (SecretStr, SecretStr('\0"\\u0024secret:é' + PLAIN)),
        (SecretStr, SecretStr("\0secret:" + PLAIN)),
        (SecretBytes, SecretBytes(PLAIN.encode() + b"\xff\0")),
        (Own, Own(PLAIN)),
        (tuple[Alias, Alias], (SECRET, OTHER)),
        (list[SecretStr | None], [SECRET, None]),
        (list[str | SecretStr], ["text", SECRET]),
        (list[SecretStr | SecretBytes | str | int], [SECRET, GRANT.token, "text", 1]),
        (frozenset[SecretStr], frozenset([SECRET, OTHER])),
        (Sequence[SecretStr], [SECRET]),
        (deque[SecretStr], deque([SECRET])),
        (OrderedDict[str, SecretStr], OrderedDict(a=SECRET)),
        (dict[str, list[Login | Grant]], {"a": [LOGIN, GRANT]}),
        (Pair, Pair("a", SECRET)),
        (Typed, {"secret": SECRET}),
        (Tree, Tree(secret=OTHER, below=[Tree(secret=SECRET)])),
        (RootModel[SecretStr], RootModel[SecretStr](SECRET)),
        (Checked, Checked(SECRET)),
    ],
)
def test_a_secret_comes_back_from_any_depth_and_is_never_stored_plain(hint, value):
    actor = echo(hint)
    assert actor.echo(value) == value
    assert actor.snapshot().held == [value]
    assert tokens(all_stored())
    assert not has_plain(all_stored())


@pytest.mark.parametrize(
    ("hint", "value", "says"),
    [
        (SecretStr, PLAIN, "value is str, expected SecretStr"),
        (SecretStr, PLAIN.encode(), "value is bytes"),
        (SecretStr, SecretStr(PLAIN.encode()), "does not hold str"),
        (SecretBytes, SECRET, "value is SecretStr"),
        (list[SecretStr], PLAIN, "expected list"),
        (set[SecretStr], {PLAIN}, "has the member"),
        (Login, Login.model_construct(user="ann", password=PLAIN), "value.password is str"),
        (Login, Login.model_construct(user=1, password=SECRET), "value.user is int"),
        (Annotated[SecretStr, Field(min_length=99)], SECRET, "99"),
        (Annotated[SecretStr, pydantic.AfterValidator(quoting)], SECRET, "failed validation"),
        (Annotated[SecretStr, pydantic.BeforeValidator({}.__getitem__)], SECRET, "KeyError"),
        (pydantic.Json[list[SecretStr]], [SECRET], "argument"),
        (Any, SECRET, "name its exact type in the hint"),
        (str, SECRET, "value is SecretStr"),
    ],
)
def test_a_refusal_says_where_and_never_quotes_the_secret(hint, value, says):
    with pytest.raises(InvalidPayload, match=says) as raised:
        echo(hint).echo(value)
    assert not has_plain("".join(traceback.format_exception(raised.value)))
    assert not has_plain(repr(raised.value.__context__))


def test_away_from_secrets_a_refusal_still_quotes_the_value():
    with pytest.raises(InvalidPayload, match="is str 'one'"):
        echo(int).echo("one")


def test_a_secret_cannot_be_a_dicts_key():
    echo(dict[SecretStr, str])
    [problem] = [p for p in checks.run_checks(tags=["django_actors"]) if "Echo" in p.msg]
    assert problem.id == "django_actors.E005"
    assert "cannot be a dict's key" in problem.msg


def test_an_empty_secret_needs_no_key(keys):
    keys()
    assert echo(SecretStr).echo(SecretStr("")) == SecretStr("")
