"""The databases that the suite runs on, and how to get each one."""

import contextlib
import importlib
import os
from urllib.parse import quote

from tests.harness.environment import MEMORY_URL
from tests.harness.galera import Galera
from tests.harness.mysql import MariaDBServer, MySQLServer
from tests.harness.postgres import PostgresServer
from tests.harness.server import Unavailable
from tests.harness.standby import StandbyPair
from tests.harness.workspace import Workspace

SERVERS = {"postgres": PostgresServer, "mariadb": MariaDBServer, "mysql": MySQLServer}
NAMES = ("sqlite", "sqlite-memory", *SERVERS)
#: Only tests/clusters and the chaos run start these.
CLUSTERS = {"standby": StandbyPair, "galera": Galera}


def url_variable(name):
    return f"ACTORS_TEST_{name.upper()}_URL"


def require(name):
    """Raise `Unavailable`, with the reason, if this machine cannot test on `name`."""
    if name in CLUSTERS:
        CLUSTERS[name].find_program()
    elif name not in SERVERS:
        return
    elif not os.environ.get(url_variable(name)):
        try:
            SERVERS[name].find_program()
        except Unavailable as missing:
            raise Unavailable(f"{missing}, and {url_variable(name)} is not set") from None
    if name in ("postgres", "standby"):
        _require_driver("psycopg", "psycopg is not installed")
    else:
        _require_driver(
            "MySQLdb",
            "mysqlclient is not installed (it builds with a compiler, pkg-config and "
            "libmariadb-dev)",
        )


@contextlib.contextmanager
def provide(name, *, durable=False):
    """The URL of a database: on the server that the environment names, else a throwaway one."""
    require(name)
    if name == "sqlite-memory":
        yield MEMORY_URL
    elif name == "sqlite":
        with Workspace("sqlite") as workspace:
            yield f"sqlite:///{quote(str(workspace.path))}/actors.sqlite3"
    elif url := os.environ.get(url_variable(name)):
        yield url
    else:
        with SERVERS[name](durable=durable) as server:
            yield server.url


def _require_driver(module, reason):
    try:
        importlib.import_module(module)
    except ImportError:
        raise Unavailable(reason) from None
