"""The life of a throwaway database server."""

import abc
import os
import pwd
import random
import signal
import socket
import time

from tests.harness.workspace import Workspace

HOST = "127.0.0.1"
DATABASE = "actors"
PATIENCE = 120


class Unavailable(Exception):
    """This machine lacks something that a database needs."""


class ServerFailed(Exception):
    """A server did not come up. The text includes its log."""


def free_port():
    # Below the ephemeral range, or an outgoing connection could take the port during a restart.
    # SystemRandom, so that runs which seed `random` alike still get different ports.
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


class Server(abc.ABC):
    """A private server on a free loopback port, with an empty database at `url`.

    `with PostgresServer() as server:` starts it, and removes it afterwards. Its port and data
    last through `stop`, `crash` and `restart`. Unless it is `durable` it does not wait for the
    disk: commits still survive `crash`, but its timings mean nothing. `options` are server
    settings, by the server's own names.
    """

    scheme: str
    user: str
    ready_line: str
    stop_signal = signal.SIGTERM
    quit_signal = 0
    avoids_root = False

    def __init__(self, *, durable=False, options=None):
        self.program = self.find_program()
        self.durable = durable
        self.options = options or {}
        self.port = None
        self._workspace = None
        self._process = None

    @classmethod
    @abc.abstractmethod
    def find_program(cls):
        """The path of the server's program. Raises `Unavailable`."""

    @abc.abstractmethod
    def _initialize(self):
        """Fill `self.folder` with what a first start needs."""

    @abc.abstractmethod
    def _command(self):
        """The command that serves on `self.port`, in the foreground."""

    def _account(self):
        if not (self.avoids_root and os.geteuid() == 0):
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def url(self):
        return f"{self.scheme}://{self.user}@{HOST}:{self.port}/{DATABASE}"

    @property
    def folder(self):
        return self._workspace.path

    @property
    def log(self):
        return self.folder / "server.log"

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        """Return once it accepts connections."""
        if self._workspace is None:
            try:
                self._create()
            except BaseException:
                self.close()
                raise
        elif not self.running:
            self._serve()

    def stop(self):
        """Shut down cleanly, cutting off any clients."""
        if self.running:
            self._process.send_signal(self.stop_signal)
            self._process.wait(PATIENCE)

    def crash(self):
        """SIGKILL every process of the server."""
        if self.running:
            self._workspace.kill(self._process)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End it and delete its files."""
        if self._workspace is not None:
            self._workspace.close()
            self._workspace = None

    def _create(self):
        self._workspace = Workspace(self.scheme, for_other_user=bool(self._account()))
        self.log.touch()
        if account := self._account():
            os.chown(self.folder, account["user"], account["group"])
        self._initialize()
        # Another process can take the port between our probe and the server's bind.
        for tries_left in (2, 1, 0):
            self.port = free_port()
            try:
                self._serve()
            except ServerFailed as failure:
                if not tries_left or "already in use" not in str(failure):
                    raise
            else:
                return

    def _serve(self):
        # Readiness is read from the log, because whatever answers on the port need not be ours.
        offset = self.log.stat().st_size
        self._process = self._launch(self._command(), quit_signal=self.quit_signal)
        deadline = time.monotonic() + PATIENCE
        while self.ready_line not in self._log_from(offset):
            if not self.running or time.monotonic() > deadline:
                self.crash()
                raise ServerFailed(f"{self.program} did not start:\n{self._log_from(offset)}")
            time.sleep(0.02)

    def _run(self, command, **popen_options):
        if self._launch(command, **popen_options).wait(PATIENCE) != 0:
            raise ServerFailed(f"{command[0]} failed:\n{self._log_from(0)}")

    def _launch(self, command, **options):
        # The server's account may be unable to use this process's temporary folder or home.
        env = os.environ | dict.fromkeys(("TMPDIR", "HOME"), str(self.folder))
        return self._workspace.launch(
            command, self.log, cwd=self.folder, env=env, **self._account(), **options
        )

    def _log_from(self, offset):
        with self.log.open("rb") as log:
            log.seek(offset)
            return log.read().decode(errors="replace")
