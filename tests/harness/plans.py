"""How the suite is divided among pytest processes.

Parts keep the cores busy to the end. They also save work: a part imports only its own actors and
channels, and each poll, status and doctor asks about every one that is registered.
"""

import math
from dataclasses import dataclass, replace

CHAOS = ("chaos",)
WORKERS = ("faults", "deployments", "worker", "live")
PROCESSES = ("supervisor", "executors")
PROJECTS = ("package", "example", "docs")
OPERATING = ("operating", "admin", "commands")
OUTBOX = ("outbox", "model")
#: Each of these tests runs the migrations, which takes about a second.
UPGRADES = tuple(f"compatibility/test_{name}.py" for name in ("upgrade", "backfills", "recording"))
#: Picks one short case of each cluster. `make clusters` has the rest.
CLUSTER_CASES = {"postgres": "from_failover_to_failover", "mariadb": "race_on_three_nodes"}
MEMORY = "sqlite-memory"


@dataclass(frozen=True)
class Part:
    """These folders of tests/, or with none, every folder but those that it is `without`."""

    database: str
    folders: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    #: About how many cores it keeps busy.
    load: float = 1

    def __str__(self):
        contents = ", ".join(self.folders) or ("the rest" if self.without else "all")
        return f"{self.database} ({contents})"

    @property
    def arguments(self):
        return [
            f"--database={self.database}",
            *(f"tests/{folder}" for folder in self.folders),
            *(f"--ignore=tests/{folder}" for folder in self.without),
            *self.options,
        ]


def undivided(names):
    return [Part(name, ("outbox",) if name == MEMORY else ()) for name in names]


def divided(names):
    """The tests of `undivided`, each once, and a case of each cluster. Long parts come first."""
    full = [name for name in names if name != MEMORY]
    # It checks how long work waits, so it gets the cores to itself.
    chaos = [Part(name, CHAOS, load=math.inf) for name in full]
    # These mostly wait, so two run beside two of the others.
    waiting = [Part(name, folders, load=0.5) for folders in (WORKERS, PROCESSES) for name in full]
    # The projects' tests are for SQLite. One for another database would run with the rest.
    projects = [Part(name, PROJECTS) for name in full if name == "sqlite"]
    elsewhere = CHAOS + WORKERS + PROCESSES + OPERATING + OUTBOX
    rest = [Part(name, without=elsewhere + PROJECTS * (name == "sqlite")) for name in full]
    short = [Part(name, folders) for folders in (OUTBOX, OPERATING) for name in full]
    short += [
        Part(n, ("clusters",), options=("-k", k)) for n, k in CLUSTER_CASES.items() if n in full
    ]
    in_memory = undivided(name for name in names if name == MEMORY)
    long = [*waiting[:2], *projects, *rest[:2], *waiting[2:], *rest[2:]]
    return [*chaos, *long, *short, *in_memory]


def quick(names):
    """For `make check`: breadth on SQLite, and on a server what depends most on the database.

    Tests that start processes or take seconds are left to `make test`.
    """
    parts = []
    for name in names:
        if name == "sqlite":
            parts += [
                Part(name, without=(*CHAOS, *WORKERS, *OPERATING, *OUTBOX, *PROJECTS, *UPGRADES)),
                Part(name, (*OPERATING, "docs/test_reference.py")),
                Part(name, ("outbox",)),
            ]
        else:
            parts.append(Part(name, ("actors", "databases", "lookup", "outbox")))
    return [replace(part, options=("-m", "not slow and not processes")) for part in parts]
