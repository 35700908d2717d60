"""The working tree can be recorded, so that a release does not find out otherwise."""

import pytest

from tests.compatibility import releases
from tests.compatibility.record import record
from tests.harness.workspace import PROJECT_ROOT

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.processes]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.stat().st_size}


def test_it_gives_every_file_that_the_latest_release_has(tmp_path):
    record("sqlite", PROJECT_ROOT, tmp_path, "sqlite")
    latest = releases.FOLDER / releases.latest()
    assert files_in(tmp_path / "sqlite") >= files_in(latest / "sqlite")
