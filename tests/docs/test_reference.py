"""Nothing public is missing from the reference. Sphinx checks that what is there exists."""

import re
from importlib import import_module

import pytest
from django.core.management import BaseCommand, get_commands, load_command_class

from django_actors import conf, models
from django_actors.reference import ActorReference, OperationHandle
from tests.docs.pages import read
from tests.harness.workspace import PROJECT_ROOT

pytestmark = pytest.mark.databases("sqlite")

API = read("docs/reference/api.md")
COMMANDS = sorted(name for name, app in get_commands().items() if app == "django_actors")
SUBMODULES = "outbox testing exceptions signals authorization models http channels admin carriers"
MODULES = ["django_actors", *(f"django_actors.{name}" for name in [*SUBMODULES.split(), "tasks"])]


def api_entries():
    """Each top-level entry's text, by its full name."""
    entries, module = {}, None
    for kind, name, text in re.findall(
        r"^\.\. (\w+):: ([\w.]+)(.*(?:\n(?: .*)?$)*)", API, re.MULTILINE
    ):
        if kind.endswith("module"):
            module = name
        else:
            entries[f"{module}.{name}"] = text
            entries |= dict.fromkeys(re.findall(r"Also `([\w.]+)`", text), text)
    return entries


def options(command):
    parser = command.create_parser("manage.py", "command")
    return set(re.findall(r"--[a-z][a-z-]*", parser.format_usage()))


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_an_entry(module):
    public = {f"{module}.{name}" for name in import_module(module).__all__}
    assert public
    assert public - set(api_entries()) == set()


@pytest.mark.parametrize("cls", [ActorReference, OperationHandle])
def test_all_that_references_and_handles_offer_is_listed(cls):
    offered = {name for name in vars(cls) if not name.startswith("_")} - set(cls.__slots__)
    entry = api_entries()[f"django_actors.reference.{cls.__name__}"]
    assert offered - set(re.findall(r"\w+", entry)) == set()


@pytest.mark.parametrize("name", models.__all__)
def test_the_model_fields_that_are_called_public_exist(name):
    listed = set(re.findall(r"`(\w+)`", api_entries()[f"django_actors.models.{name}"]))
    assert listed
    assert listed <= {field.name for field in getattr(models, name)._meta.fields}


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


def links(page):
    return set(re.findall(r"\]\((?!https:)([^)#]+)", read(page)))


def test_the_readme_links_to_every_page():
    pages = {str(page.relative_to(PROJECT_ROOT)) for page in PROJECT_ROOT.glob("docs/**/*.md")}
    assert pages - links("README.md") == {"docs/index.md"}


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_links_that_sphinx_does_not_see_lead_to_files(page):
    assert [link for link in links(page) if not (PROJECT_ROOT / link).exists()] == []
