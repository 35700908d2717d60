"""A PostgreSQL primary with a synchronous standby, which can fail over again and again."""

import shutil
from contextlib import ExitStack

from tests.harness.concurrency import eventually
from tests.harness.postgres import PostgresServer
from tests.harness.server import DATABASE, HOST, PATIENCE


class Member(PostgresServer):
    """It starts as a copy of the server that it `follows`, if there is one."""

    # A standby goes on with "read-only connections".
    ready_line = "database system is ready to accept"

    def __init__(self, *, durable, follows=None):
        # Not "*", which would let a backup pass for the standby.
        options = {"synchronous_standby_names": "walreceiver", "wal_keep_size": "256MB"}
        # A backup needs full pages, and a standby must find its primary again soon.
        options |= {"full_page_writes": "on", "wal_retrieve_retry_interval": "100ms"}
        super().__init__(durable=durable, options=options)
        self.follows = follows

    def ask(self, sql, params=None):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql, params)
            return cursor.fetchall() if cursor.description else None

    def promote(self):
        self._run([self.program.with_name("pg_ctl"), "promote", "--pgdata=data"])

    def follow(self, primary):
        """Throw its data away, and start again as a standby."""
        self.crash()
        self.follows = primary
        shutil.rmtree(self.folder / "data")
        self._initialize()
        self.start()

    def _initialize(self):
        if self.follows is None:
            super()._initialize()
            return
        source = [f"--host={HOST}", f"--port={self.follows.port}", f"--username={self.user}"]
        how = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run([self.program.with_name("pg_basebackup"), *source, *how])


class StandbyPair:
    """`with StandbyPair() as pair:` starts both. `url` leads to whichever is the primary."""

    find_program = Member.find_program

    def __init__(self, *, durable=False):
        self.durable = durable

    def __enter__(self):
        with ExitStack() as stack:
            self.primary = stack.enter_context(Member(durable=self.durable))
            self.standby = stack.enter_context(Member(durable=self.durable, follows=self.primary))
            self.await_standby()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    @property
    def url(self):
        ports = ",".join(map(str, sorted([self.primary.port, self.standby.port])))
        hosts = f"host={HOST},{HOST}&port={ports}&target_session_attrs=read-write"
        return f"postgres://{Member.user}@/{DATABASE}?{hosts}"

    @property
    def nodes(self):
        return [self.primary, self.standby]

    def await_standby(self):
        synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        eventually(lambda: self.primary.ask(synchronous), PATIENCE)

    def end_waiting_commits(self):
        """End the sessions that wait for the standby. What they wrote shows without it."""
        waiting = "pg_stat_activity WHERE wait_event = 'SyncRep'"
        return len(self.primary.ask(f"SELECT pg_terminate_backend(pid, 5000) FROM {waiting}"))

    def fail_over(self):
        """Kill the primary and promote the standby. Commits wait until the other follows it."""
        self.primary.crash()
        self.standby.start()
        self.primary, self.standby = self.standby, self.primary
        self.primary.promote()
        self.standby.follow(self.primary)
        self.await_standby()
