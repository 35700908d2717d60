"""A throwaway PostgreSQL server."""

import shutil
import signal
from pathlib import Path

from tests.harness.server import DATABASE, HOST, Server, Unavailable

DEBIAN_VERSIONS = Path("/usr/lib/postgresql")


class PostgresServer(Server):
    scheme = "postgres"
    user = "postgres"
    ready_line = "database system is ready to accept connections"
    # PostgreSQL refuses to run as root.
    avoids_root = True
    # SIGTERM would wait for every client to leave.
    stop_signal = signal.SIGINT
    # SIGKILL would leak its shared memory segment.
    quit_signal = signal.SIGQUIT

    @classmethod
    def find_program(cls):
        if on_path := shutil.which("postgres"):
            return Path(on_path).resolve()
        if installed := list(DEBIAN_VERSIONS.glob("*/bin/postgres")):
            return max(installed, key=lambda program: float(program.parents[1].name))
        raise Unavailable(f"postgres is neither on PATH nor under {DEBIAN_VERSIONS}")

    def _initialize(self):
        self._run(
            [
                self.program.with_name("initdb"),
                "--pgdata=data",
                f"--username={self.user}",
                "--auth=trust",
                "--encoding=UTF8",
                "--locale=C",
                "--no-sync",
            ]
        )
        script = self.folder / "create.sql"
        script.write_text(f"CREATE DATABASE {DATABASE}\n")
        with script.open() as statements:
            self._run([self.program, "--single", "-F", "-D", "data", "postgres"], stdin=statements)

    def _command(self):
        options = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            # Keeps what a crash leaves behind inside the folder.
            "dynamic_shared_memory_type": "mmap",
            # synchronous_commit stays on: without it `crash` would lose commits.
            **({} if self.durable else {"fsync": "off", "full_page_writes": "off"}),
            **self.options,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        return [self.program, "-D", self.folder / "data", *flags]
