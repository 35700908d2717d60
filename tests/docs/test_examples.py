"""The manual's code, word for word, on the Django that the suite runs on."""

import re
import shutil

import pytest

from tests.docs.pages import Block, blocks, read
from tests.docs.reader import Reader

# Each project has a SQLite file of its own, so a run on another database would add nothing.
pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(240)]

TUTORIAL = blocks("docs/tutorial.md")
SETTING_UP = "Start a project"


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("docs") / "project")
    reader.follow([block for block in TUTORIAL if block.section == SETTING_UP])
    return reader.folder


@pytest.fixture
def reader(new_project, tmp_path):
    reader = Reader(tmp_path / "project")
    shutil.copytree(new_project, reader.folder, dirs_exist_ok=True)
    return reader


def test_the_tutorial_works_and_sends_one_receipt(reader):
    reader.follow([block for block in TUTORIAL if block.section not in ("Install", SETTING_UP)])
    assert reader.transcript.count("Subject: Your receipt") == 1


def test_the_readmes_example_works_and_sends_one_mail(reader):
    reader.follow([block for block in blocks("README.md") if block.language != "sh"])
    assert reader.run("python manage.py actors_worker --burst").count("Subject: Added") == 1


def test_the_testing_pages_tests_pass(reader):
    reader.follow(blocks("docs/how-to/testing.md"))


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("console", "$ echo one\ntwo\n", "The page shows"),
        ("console", "$ echo unannounced\n", "The page shows"),
        ("console", "$ false\n", "false"),
        ("pycon", ">>> 1 + 1\n3\n", "Expected"),
    ],
)
def test_a_page_that_is_wrong_fails(reader, language, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow([Block("", language, text, "")])


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_the_make_targets_that_a_page_names_exist(page):
    named = set(re.findall(r"(?:^|`)make ([a-z]+)", read(page), re.MULTILINE))
    assert "test" in named
    assert named <= set(re.findall(r"^([a-z]+):", read("Makefile"), re.MULTILINE))
