"""Record what a release stores, writes and offers, for every later one to be tested against.

python -m tests.compatibility.record 0.2                  # the working tree
python -m tests.compatibility.record 0.2 --commit v0.2    # that commit's package and manual
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile

from tests.compatibility import releases
from tests.compatibility.recording import TROUBLE
from tests.harness import databases
from tests.harness.children import Spawner
from tests.harness.workspace import PROJECT_ROOT, Workspace

IN_CHILD = "import sys; from tests.compatibility.recording import files; files.main(*sys.argv[1:])"


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.compatibility.record", description=__doc__.splitlines()[0]
    )
    parser.add_argument("name", help="the release, such as 0.2")
    parser.add_argument("--commit", metavar="REV", help="record this, and not the working tree")
    options = parser.parse_args()
    target = releases.FOLDER / options.name
    if target.exists():
        parser.error(f"{options.name} is recorded already. To replace it, delete {target} first.")
    for database in releases.DATABASES:
        databases.require(database)
    with Workspace("record") as workspace:
        source = export(options.commit, workspace.path) if options.commit else PROJECT_ROOT
        for database in releases.DATABASES:
            record(database, source, workspace.path / "recorded", database)
        record("sqlite", source, workspace.path / "recorded", "surface")
        shutil.copytree(workspace.path / "recorded", target)


def export(commit, folder):
    command = ["git", "archive", commit, "django_actors", "docs"]
    archive = subprocess.run(command, cwd=PROJECT_ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    return folder / "source"


def record(database, source, folder, part):
    variables = {
        "PYTHONPATH": os.pathsep.join([str(source), str(PROJECT_ROOT)]),
        # Or the current folder's package would come first.
        "PYTHONSAFEPATH": "1",
        TROUBLE: "1",
    }
    # Failed messages then wait long enough for a test to see them waiting.
    backoff = {"RETRY_BACKOFF": "1h", "MAX_RETRY_BACKOFF": "1h"}
    with databases.provide(database) as url, Spawner(url) as spawn:
        child = spawn.python(IN_CHILD, source, folder, part, env=variables, actors=backoff)
        if child.wait(timeout=300):
            sys.exit(child.report())


if __name__ == "__main__":
    main()
