"""Findings in the database. Where the fix is a statement, running it is the sound twin."""

from contextlib import closing, contextmanager

import pytest
from django.db import connection, connections, migrations, models
from django.db.migrations.loader import MigrationLoader
from django.test.utils import CaptureQueriesContext

from tests.harness import databases, environment
from tests.testapp.actors import Journal

pytestmark = pytest.mark.django_db(transaction=True)

on_sqlite = pytest.mark.databases("sqlite")
on_postgres = pytest.mark.databases("postgres")
on_innodb = pytest.mark.databases("mariadb", "mysql")

MESSAGE = "django_actors_message"


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


def run_fix(finding):
    sql(finding.partition("Run: ")[2])


@contextmanager
def changed(statement, undo=None):
    sql(statement)
    try:
        yield
    finally:
        if undo:
            sql(undo)
        connection.close()


@contextmanager
def migrated(operation):
    before = MigrationLoader(None).project_state()
    after = before.clone()
    operation.state_forwards("django_actors", after)
    with connection.schema_editor() as editor:
        operation.database_forwards("django_actors", editor, before, after)
    try:
        yield
    finally:
        with connection.schema_editor() as editor:
            operation.database_backwards("django_actors", editor, after, before)


class TestTables:
    def test_a_migration_that_only_the_graph_knows_is_named(
        self, doctor, settings, tmp_path, monkeypatch
    ):
        assert doctor().passed("migrations")
        (tmp_path / "next_release").mkdir()
        (tmp_path / "next_release/__init__.py").touch()
        (tmp_path / "next_release/0099_new.py").write_text(
            "from django.db.migrations import Migration"
        )
        monkeypatch.syspath_prepend(tmp_path)
        settings.MIGRATION_MODULES = {"django_actors": "next_release"}
        [finding] = doctor().found("error", "migrations")
        assert "0099_new" in finding
        assert "manage.py migrate" in finding

    @on_sqlite
    def test_with_no_tables_it_says_to_migrate_and_creates_none(self, spawn, tmp_path):
        child = spawn("actors_doctor", database={"NAME": str(tmp_path / "empty")})
        assert child.wait() == 1
        assert "0001_initial" in child.output
        assert "round trip: mend migrations first" in child.output
        assert (tmp_path / "empty").stat().st_size == 0

    def test_a_table_that_is_missing_though_migrated_is_an_error(self, doctor):
        with migrated(migrations.DeleteModel("Worker")):
            [finding] = doctor().found("error", "migrations")
        assert "lacks the tables django_actors_worker" in finding

    def test_a_missing_unique_index_is_an_error(self, doctor):
        with migrated(migrations.RemoveConstraint("message", "actors_message_key")):
            [finding] = doctor().found("error", "indexes")
            assert "(idempotency_key, actor_type, actor_id)" in finding
            run_fix(finding)
            assert doctor().passed("indexes")
            on_table = f" ON {MESSAGE}" * (connection.vendor == "mysql")
            sql(f"DROP INDEX actors_message_key{on_table}")

    def test_a_unique_index_that_is_incomplete_does_not_count(self, doctor):
        mysql = connection.vendor == "mysql"
        with (
            migrated(migrations.AlterField("message", "request_id", models.UUIDField())),
            migrated(migrations.RemoveConstraint("instance", "actors_instance_key")),
        ):
            table = "django_actors_instance"
            part = "(actor_type, actor_id(8))" if mysql else "(actor_type, actor_id) WHERE id > 9"
            undo = f"DROP INDEX partly{f' ON {table}' * mysql}"
            with changed(f"CREATE UNIQUE INDEX partly ON {table} {part}", undo):
                instance, message = doctor().found("error", "indexes")
        assert "(actor_type, actor_id)" in instance
        assert "(request_id)" in message

    def test_a_missing_plain_index_is_a_warning(self, doctor):
        on_table = f" ON {MESSAGE}" * (connection.vendor == "mysql")
        sql(f"DROP INDEX actors_message_ready{on_table}")
        [finding] = doctor().found("warning", "indexes")
        run_fix(finding)
        assert doctor().passed("indexes")

    def test_a_collation_that_is_not_exact_is_an_error(self, doctor):
        inexact = {"sqlite": "NOCASE", "postgresql": "default", "mysql": "utf8mb4_general_ci"}
        field = models.CharField(max_length=255, db_collation=inexact[connection.vendor])
        with migrated(migrations.AlterField("instance", "actor_id", field)):
            [finding] = doctor().found("error", "collations")
            assert "django_actors_instance.actor_id" in finding
            if connection.vendor != "sqlite":
                run_fix(finding)
                assert doctor().passed("collations")
        assert doctor().passed("collations")


class TestRoundTrip:
    def test_a_write_that_the_database_refuses_is_an_error(self, doctor):
        never = models.CheckConstraint(condition=~models.Q(status="success"), name="no_success")
        with migrated(migrations.AddConstraint("delivery", never)):
            [finding] = doctor().found("error", "round trip")
        assert "no_success" in finding

    @on_innodb
    def test_text_that_does_not_come_back_is_an_error(self, doctor):
        trigger = f"BEFORE INSERT ON {MESSAGE} FOR EACH ROW SET NEW.result = '0'"
        with changed(f"CREATE TRIGGER meddle {trigger}", "DROP TRIGGER meddle"):
            [finding] = doctor().found("error", "round trip")
        assert "came back as" in finding


@on_sqlite
def test_a_database_that_cannot_be_opened_is_an_error(spawn, tmp_path):
    child = spawn("actors_doctor", database={"NAME": str(tmp_path / "no/such/folder")})
    assert child.wait() == 1
    assert "error    connection: It failed with OperationalError" in child.output
    assert "Traceback" not in child.output


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_the_isolation_level_is_read_from_the_server(doctor):
    assert doctor().passed("transactions")
    scope = "CHARACTERISTICS AS " * (connection.vendor == "postgresql")
    with changed(f"SET SESSION {scope}TRANSACTION ISOLATION LEVEL REPEATABLE READ"):
        [finding] = doctor().found("error", "transactions")
    assert "REPEATABLE READ" in finding


@on_sqlite
class TestSQLite:
    def test_djangos_defaults_are_warnings(self, doctor):
        run = doctor()
        assert run.code == 0
        assert sum("IMMEDIATE" in finding for finding in run.found("warning", "settings")) == 1
        [finding] = run.found("warning", "server")
        assert "journal_mode=WAL" in finding

    @pytest.mark.parametrize(
        ("pragma", "level", "check", "text"),
        [
            ("journal_mode=OFF", "error", "transactions", "cannot be rolled back"),
            ("synchronous=OFF", "warning", "server", "power cut"),
            ("busy_timeout=10", "warning", "server", "10 ms"),
        ],
    )
    def test_an_unsafe_pragma_is_found(self, doctor, pragma, level, check, text):
        assert text not in doctor().output
        with changed(f"PRAGMA {pragma}"):
            assert text in doctor().found(level, check)[-1]

    def test_a_database_in_memory_is_a_warning(self, spawn):
        child = spawn("actors_doctor", database={"NAME": ":memory:"})
        child.wait()
        assert "warning  server: The database is in memory" in child.output


@on_postgres
@pytest.mark.not_on_citus(reason="test_citus.py has these findings, on the data node")
class TestPostgreSQL:
    def test_a_bloated_table_is_a_warning(self, doctor):
        table = "django_actors_pausedchannel"
        with changed(
            f"ALTER TABLE {table} SET (autovacuum_enabled = off)",
            f"ALTER TABLE {table} RESET (autovacuum_enabled)",
        ):
            sql(
                f"INSERT INTO {table} (channel, paused_at) SELECT n, now() "
                f"FROM generate_series(1, 51000) n; DELETE FROM {table}"
            )
            sql("SELECT pg_stat_force_next_flush()")
            [finding] = doctor().found("warning", "server")
            assert f"{table} is bloated" in finding
            run_fix(finding)
            assert doctor().passed("server")

    def test_a_transaction_that_holds_vacuum_back_is_a_warning(self, doctor):
        with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute("SELECT pg_backend_pid(), pg_current_xact_id()")
            pid = cursor.fetchone()[0]
            assert doctor().passed("server")
            sql(
                "DO $$ BEGIN FOR n IN 1..51000 LOOP PERFORM pg_current_xact_id(); ROLLBACK; "
                "END LOOP; END $$"
            )
            [finding] = doctor().found("warning", "server")
            cursor.execute("ROLLBACK")
            assert f"pg_terminate_backend({pid})" in finding
            assert doctor().passed("server")


@on_innodb
class TestInnoDB:
    def test_another_engine_is_an_error_and_gets_no_round_trip(self, doctor):
        table = "django_actors_pausedchannel"
        with changed(f"ALTER TABLE {table} ENGINE=MyISAM", f"ALTER TABLE {table} ENGINE=InnoDB"):
            run = doctor()
            assert "round trip: mend engine first" in run.output
            run_fix(*run.found("error", "engine"))
            assert doctor().passed("engine")

    def test_a_packet_limit_below_the_size_limits_is_an_error(self, doctor, actors_settings):
        assert doctor().passed("server")
        actors_settings(MAX_STATE_BYTES=256 * 1024 * 1024)
        [finding] = doctor().found("error", "server")
        assert "max_allowed_packet=514M" in finding

    def test_rolling_back_on_a_timeout_is_an_error(self, doctor, spawn, database_name):
        assert doctor().passed("engine")
        options = {"innodb_rollback_on_timeout": "ON"}
        with databases.SERVERS[database_name](options=options) as server:
            child = spawn("actors_doctor", database=environment.database(server.url))
            assert child.wait() == 1
        assert (
            "error    engine: The database 'default' has innodb_rollback_on_timeout" in child.output
        )
        assert "error    migrations:" in child.output


@on_postgres
@pytest.mark.not_on_citus(reason="Citus refuses ALTER SEQUENCE")
class TestSequences:
    SEQUENCE = f"{MESSAGE}_id_seq"

    def test_one_that_was_not_copied_with_its_rows_is_named(self, doctor):
        for entry in "ab":
            Journal.ref("j").write.enqueue(entry)
        assert doctor().passed("sequences")
        sql(f"ALTER SEQUENCE {self.SEQUENCE} RESTART")

        [finding] = doctor().found("error", "sequences")
        run_fix(finding)
        assert doctor().passed("sequences")
        assert Journal.ref("j").write("c") == 3
        assert Journal.ref("j").read() == [*"abc"]

    def test_one_that_hands_out_ids_ahead_is_named(self, doctor):
        with changed(f"ALTER SEQUENCE {self.SEQUENCE} CACHE 20"):
            [finding] = doctor().found("error", "sequences")
            run_fix(finding)
        assert doctor().passed("sequences")


@on_postgres
@pytest.mark.parametrize("shared", ["BEGIN ISOLATION LEVEL READ COMMITTED; ", "; COMMIT"])
def test_the_round_trip_starts_and_ends_a_transaction_as_a_call_does(doctor, shared):
    with CaptureQueriesContext(connection) as captured:
        assert doctor().passed("round trip")
    assert [query for query in captured if shared in query["sql"]]
