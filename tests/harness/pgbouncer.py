"""A throwaway PgBouncer in transaction mode."""

import shutil
from pathlib import Path

from tests.harness.server import HOST, Server, Unavailable


class PgBouncer(Server):
    """Serves the database that `upstream`, an entry of DATABASES, names, and under that name."""

    scheme = "postgres"
    user = "postgres"
    ready_line = "process up"
    # Like PostgreSQL, it refuses to run as root.
    avoids_root = True

    def __init__(self, upstream, *, server_connections):
        super().__init__()
        self.upstream = dict(upstream)
        self.server_connections = server_connections

    @classmethod
    def find_program(cls):
        found = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not found:
            raise Unavailable("pgbouncer is not on PATH")
        return Path(found)

    def _initialize(self):
        pass

    def _command(self):
        keys = {"host": "HOST", "port": "PORT", "user": "USER", "password": "PASSWORD"}
        login = " ".join(
            f"{name}='{self.upstream[key]}'" for name, key in keys.items() if self.upstream[key]
        )
        lines = [
            "[databases]",
            f"{self.upstream['NAME']} = {login}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            f"default_pool_size = {self.server_connections}",
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        return [self.program, "pgbouncer.ini"]
