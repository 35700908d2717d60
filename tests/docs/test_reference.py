"""Nothing public is missing from the reference, and what is there exists."""

import dataclasses
import enum
import inspect
import re
from datetime import timedelta
from functools import reduce
from importlib import import_module

import pytest
from django.core.management import BaseCommand, get_commands, load_command_class

from django_actors import Actor, conf, exceptions
from django_actors.actors.handles import OperationHandle
from django_actors.actors.reference import ActorReference
from tests.docs import api
from tests.docs.pages import read
from tests.harness.workspace import PROJECT_ROOT

pytestmark = pytest.mark.databases("sqlite")

API = api.entries(PROJECT_ROOT)
COMMANDS = sorted(name for name, app in get_commands().items() if app == "django_actors")
SUBMODULES = "outbox testing exceptions signals authorization models http channels admin carriers"
MODULES = ["django_actors", *(f"django_actors.{name}" for name in [*SUBMODULES.split(), "tasks"])]
NOT_PUBLIC = {
    "ActorReference.actor_address",
    "ActorReference.actor_context",
    "ActorReference.actor_kind",
    "django_actors.outbox.ClaimedDelivery.trace",
}


def exported():
    found = {"ActorReference": ActorReference, "OperationHandle": OperationHandle}
    for path, module in zip(MODULES, map(import_module, MODULES), strict=True):
        found |= {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    return found


def resolve(name):
    """Raises `KeyError` for a name that is not exported, and `AttributeError` for a member."""
    public, members = exported(), []
    while name not in public and "." in name:
        name, _, member = name.rpartition(".")
        members.insert(0, member)
    return reduce(member_of, members, public[name])


def member_of(owner, name):
    """None for one that only instances have."""
    if inspect.isclass(owner) and not hasattr(owner, name):
        given = inspect.signature(owner.__init__).parameters
        if name in given or name in inspect.get_annotations(owner):
            return None
    return getattr(owner, name)


def offered(value):
    """The members that must be listed. A model or a view has many that are not public."""
    if isinstance(value, enum.EnumType):
        return list(value.__members__)
    if value in (Actor, ActorReference, OperationHandle):
        return [*vars(value), *inspect.get_annotations(value)]
    if dataclasses.is_dataclass(value):
        return [name for name, member in vars(value).items() if not isinstance(member, classmethod)]
    return []


def parameters(function):
    """Without `self`, or the function that a bare decorator takes."""
    return [
        (each.name, each.kind, plain(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.kind is not each.POSITIONAL_ONLY
    ]


def plain(default):
    if isinstance(default, timedelta):
        return default.total_seconds()
    return ... if isinstance(default, enum.Enum) else default


def options(command):
    parser = command.create_parser("manage.py", "command")
    return set(re.findall(r"--[a-z][a-z-]*", parser.format_usage()))


def test_every_public_name_has_an_entry():
    assert set(exported()) - set(API) == set()


def test_all_that_actors_references_and_records_offer_is_listed():
    members = {
        f"{name}.{member}"
        for name, value in exported().items()
        for member in offered(value)
        if not member.startswith("_")
    }
    assert members - set(API) == NOT_PUBLIC


def test_every_entry_exists_and_has_the_signature_that_is_shown():
    for name, shown in API.items():
        value = resolve(name)
        if shown not in (None, "..."):
            assert parameters(eval(f"lambda {shown}: None")) == parameters(value), name
        elif shown is None:
            is_function = inspect.isfunction(value) or inspect.ismethod(value)
            assert not is_function, f"{name} is shown with no signature."


@pytest.mark.parametrize("name", ["django_actors.outbox.Wait", "django_actors.Actor.nothing"])
def test_an_entry_that_is_not_public_or_does_not_exist_would_fail(name):
    with pytest.raises((KeyError, AttributeError)):
        resolve(name)


@pytest.mark.parametrize("name", exceptions.__all__)
def test_an_exceptions_row_names_the_other_classes_that_catch_it(name):
    [row] = re.findall(rf"^\| `{name}\b.*", read("docs/reference/api.md"), re.MULTILINE)
    parents = {parent.__name__ for parent in getattr(exceptions, name).__bases__}
    assert set(re.findall(r"\w+", row.split("|")[3])) == parents - {"ActorError", "Exception"}


def test_the_settings_page_has_a_row_for_each_setting_and_no_other():
    rows = re.findall(r"^\| `([A-Z_]+)` \|", read("docs/reference/settings.md"), re.MULTILINE)
    assert sorted(rows) == sorted(conf.NAMES)


def command_sections():
    parts = re.split(r"^## (.+)\n", read("docs/reference/commands.md"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_commands_page_has_a_section_for_each_command_and_no_other():
    assert sorted(command_sections()) == COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_section_names_each_of_its_options(name):
    own = options(load_command_class("django_actors", name)) - options(BaseCommand())
    assert own - set(re.findall(r"--[a-z][a-z-]*", command_sections()[name])) == set()


def test_the_changelog_names_each_migration_since_the_first_and_no_other():
    files = sorted(path.stem for path in PROJECT_ROOT.glob("django_actors/migrations/0*.py"))
    named = re.findall(r"^\| `(0\w+)` \|", read("CHANGELOG.md"), re.MULTILINE)
    assert sorted(named) == files[1:]


def links(page):
    return set(re.findall(r"\]\((?!https:)([^)#]+)", read(page)))


def test_the_readme_links_to_every_page():
    pages = {str(page.relative_to(PROJECT_ROOT)) for page in PROJECT_ROOT.glob("docs/**/*.md")}
    # The manual's changelog only includes the file at the root, which the README links to.
    assert pages - links("README.md") == {"docs/index.md", "docs/changelog.md"}
    assert "CHANGELOG.md" in links("README.md")


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_that_sphinx_does_not_see_lead_to_files(page):
    assert [link for link in links(page) if not (PROJECT_ROOT / link).exists()] == []
