import math
import selectors
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cache
from typing import Any, ClassVar

from django.db import Error, IntegrityError, InterfaceError, OperationalError
from django.db.models.expressions import RawSQL

from django_actors.codec import dumps
from django_actors.db.database import Columns, Database, Hot, Rows, Statement, id_list
from django_actors.db.fields import stored_time
from django_actors.db.prepared import (
    OUTSIDE_TRANSACTION,
    PREFIX,
    Prepared,
    is_behind_pooler,
    no_begin_from,
)
from django_actors.db.rows import INSTANCE, MESSAGE, REMEMBERED
from django_actors.db.surroundings import AfterCommit, Surroundings
from django_actors.db.tries import Busy
from django_actors.identifiers import Address

HINT_CHANNEL = "django_actors"
#: NOTIFY takes a server-wide lock, so a process sends at most one a table in this many seconds.
HINT_INTERVAL = 0.04
MAX_ADVISORY_LOCKS = 500

_LOCK_FAILURES = {"40001", "40P01", "55P03"}
# Connection exceptions; shutdown and start-up; too many clients; idle too long; now a standby.
_LOST = ("08", "57P", "53300", "25P03", "25006")
_IN_ERROR = 3
_DUPLICATE, _NOT_PREPARED = "23505", "26000"
_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
_BEGIN = f"BEGIN {_ISOLATION}"
#: Not the lock for creating an actor, which its holder may need while others stand in line.
_LINE = "hashtextextended(i.actor_id, ~hashtext(i.actor_type))"
_TIME_OUTS = "lock_timeout", "statement_timeout"
_IDLE = "idle_in_transaction_session_timeout"
_LONGEST_MS = 2**31 - 1
#: It follows the INSERT, since until then another sender's message could be run and pruned.
_UNDO_IF_MENTIONED = Hot(
    f"DELETE FROM {MESSAGE} WHERE request_id = %s AND strpos(({REMEMBERED}), %s) > 0 RETURNING id"
)


def _sqlstate(error: BaseException) -> str | None:
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def _names_lost_statement(error: BaseException) -> bool:
    return _sqlstate(error) == _NOT_PREPARED and PREFIX in str(error)


@cache
def _id_by(table: str, names: tuple[str, ...]) -> str:
    """An equality would let the planner take any index that it expects one row from, such as an
    actor's mailbox, and walk through all that is there. This form suits only the unique one."""
    (first, *rest), row, values = names, ", ".join(names), ", ".join(["%s"] * len(names))
    same = " AND ".join(f"{name} = %s" for name in rest)
    return (
        f"SELECT CASE WHEN {same} THEN id END FROM {table} "
        f"WHERE ({row}) >= ({values}) AND {first} <= %s ORDER BY {row} LIMIT 1"
    )


@cache
def _limiting(seconds: float, replaceable: str) -> Statement:
    # For this transaction only: a session's setting would leak through a pooler. The first limit
    # ends a statement that outlives its worker; a project's own limit is left alone.
    limit = math.ceil(seconds * 1000)
    sql = (
        f"SELECT CASE current_setting('statement_timeout') WHEN {replaceable} "
        f"THEN set_config('statement_timeout', '{limit}', true) END, "
        f"set_config('{_IDLE}', '{limit}', true)"
    )
    return Hot(sql), ()


class PostgreSQL(Database):
    # Citus refuses clock_timestamp() in an UPDATE. This one stands still for a whole round trip,
    # so none that reads it may wait for a lock.
    NOW = "(statement_timestamp() AT TIME ZONE 'UTC')"
    # A lock that is let go at once leaves nothing behind, in the transaction or in a pooler.
    AWAITED = (
        f"CASE WHEN pg_try_advisory_lock_shared({_LINE}) "
        f"THEN NOT pg_advisory_unlock_shared({_LINE}) ELSE true END"
    )
    HAS_STANDBY = "(current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery())"
    savepoints_release_locks = True
    goes_on_after_abort = False
    most_ids = 1000
    _last_hint: ClassVar[dict[tuple[str, str], float]] = {}

    @property
    def sends_together(self) -> bool:
        """Only psycopg 3, with Django's default client-side binding, gives several results.

        A project's execute wrapper may add statements of its own, or move between the results.
        """
        driver = self.connection.connection
        binding_in_client = getattr(self.connection.Database, "ClientCursor", ())
        return (
            hasattr(driver, "_autocommit")
            and issubclass(driver.cursor_factory, binding_in_client)
            and not self.connection.execute_wrappers
        )

    def _text_for(self, sql: str) -> str:
        # If the project drops what is prepared, only a transaction of our own can be tried again.
        if type(sql) is not Hot or (self.in_transaction and not self._in_own_transaction):
            return sql
        connection = self.connection
        if not self.sends_together or connection.queries_logged:
            return sql
        prepared = self._prepared()
        return prepared.text_for(sql, connection) if prepared.is_on else sql

    def _prepared(self) -> Prepared:
        """It goes with the driver's connection, which a pool lends to one thread after another."""
        kept = vars(self.connection.connection)
        if "actors_prepared" not in kept:
            threshold = self.connection.settings_dict["OPTIONS"].get("prepare_threshold", 0)
            kept["actors_prepared"] = Prepared(is_on=threshold is not None)
        return kept["actors_prepared"]  # type: ignore[no-any-return]

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        return super().rows(self._text_for(sql), params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return super().execute(self._text_for(sql), params)

    def together(self, *statements: Statement) -> list[Rows]:
        if not self.sends_together:
            return super().together(*statements)
        texts = [self._text_for(sql) for sql, _ in statements]
        params = [value for _, values in statements for value in values]
        with self.connection.cursor() as cursor:
            raw, begins = cursor.cursor, texts[0] == _BEGIN
            if begins and raw.connection.pgconn.transaction_status != OUTSIDE_TRANSACTION:
                # The backend ran a statement for the new cursor, as django-tenants' does.
                texts, begins = ["SELECT", *texts[1:]], False
            with no_begin_from(raw.connection) if begins else nullcontext():
                cursor.execute("; ".join(texts), params)
            results = []
            for _ in statements:
                results.append(() if raw.rownumber is None else raw.fetchall())
                raw.nextset()
            return results

    def end_with(self, *statements: Statement) -> None:
        # Django's own commit then finds nothing open, and goes on to run the callbacks.
        outermost = self.connection.commit_on_exit and not self.connection.savepoint_ids
        self.together(*statements, *[("COMMIT", ())] * (outermost and self.sends_together))

    def end_with_message(self, first: Sequence[Statement], columns: Columns) -> bool:
        # With ON CONFLICT, the COMMIT would have to wait for the answer.
        try:
            self.end_with(*first, self.inserting(MESSAGE, columns))
        except IntegrityError as error:
            # A deferred constraint of the project's can fail too. Citus adds to a table's name.
            cause: Any = error.__cause__
            if _sqlstate(error) == _DUPLICATE and str(cause.diag.table_name).startswith(MESSAGE):
                return False
            raise
        return True

    def insert_with_new_key(self, columns: Columns, mention: str) -> bool:
        self.connection.ensure_connection()
        if not self.sends_together:
            return False
        address = Address(columns["actor_type"], columns["actor_id"])
        insert, values = self.inserting(MESSAGE, columns)
        # ON CONFLICT alone would wait for whoever is changing the key's message.
        message, key = self.message_with(address, columns["idempotency_key"])
        select = insert.replace("VALUES (", "SELECT ").removesuffix(")")
        inserting = f"{select} WHERE ({message}) IS NULL ON CONFLICT DO NOTHING RETURNING id"
        # Statements that are sent together are one transaction.
        *_, inserted, undone = self.together(
            *[(f"SET TRANSACTION {_ISOLATION}", ())] * (not self.in_transaction),
            (Hot(inserting), [*values, *key]),
            (_UNDO_IF_MENTIONED, [columns["request_id"].hex, *address, mention]),
        )
        return bool(inserted and not undone)

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        rows = self.rows(Hot(f"{sql} {'ON CONFLICT DO NOTHING ' * unique}RETURNING id"), params)
        return rows[0][0] if rows else None

    def _inserting_many(
        self, table: str, names: tuple[str, ...], rows: Sequence[Columns]
    ) -> Statement:
        # One parameter, since the driver takes longer over each value than the server does.
        columns, source = ", ".join(names), f"json_populate_recordset(NULL::{table}, %s)"
        return f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {source}", [[dumps(rows)]]

    def close_cursor(self, cursor: Any) -> None:
        # A savepoint's rollback may have dropped it, and then the driver's CLOSE would fail.
        driver = cursor.connection
        if not (cursor.closed or driver.closed or driver.info.transaction_status == _IN_ERROR):
            with driver.cursor() as raw:
                raw.execute("SELECT 1 FROM pg_cursors WHERE name = %s", [cursor.name])
                if raw.fetchone() is None:
                    name = self.connection.ops.quote_name(cursor.name)
                    raw.execute(f"DECLARE {name} CURSOR WITH HOLD FOR SELECT 1")
        cursor.close()

    def among(self, ids: Sequence[int]) -> Statement:
        # A planner that saw hundreds would scan any table of less than some 100,000 rows.
        return "id = ANY((SELECT %s)::bigint[])", [f"{{{id_list(ids)}}}"]

    def listed(self, ids: Sequence[int]) -> RawSQL:
        return RawSQL("SELECT unnest((SELECT %s)::bigint[])", self.among(ids)[1])

    def id_by(self, table: str, key: Columns) -> Statement:
        first, *rest = key.values()
        return _id_by(table, tuple(key)), [*rest, first, *rest, first]

    def one_of(self, texts: Sequence[str]) -> Statement:
        return "= ANY(ARRAY(SELECT json_array_elements_text(%s)))", [dumps(texts)]

    def first_rows(self, count: int) -> str:
        # A planner that cannot see the number prefers the plan that starts quickest.
        return f"LIMIT (SELECT {count:d})"

    @contextmanager
    def in_line(self, address: Address, seconds: float, *then: Statement) -> Iterator[list[Rows]]:
        """The place is kept until the transaction ends, and so the next in line wakes just then."""
        keep = (
            f"set_config('django_actors.{n}', current_setting('{n}'), true)" for n in _TIME_OUTS
        )
        back = (
            f"set_config('{n}', current_setting('django_actors.{n}'), true)" for n in _TIME_OUTS
        )
        limit = min(max(1, math.ceil(seconds * 1000)), _LONGEST_MS)
        named = "(SELECT %s::text AS actor_type, %s::text AS actor_id) i"
        waiting: list[Statement] = [
            (f"SELECT {', '.join(keep)}", ()),
            (f"SET LOCAL lock_timeout = {limit:d}", ()),
            ("SET LOCAL statement_timeout = 0", ()),
            (f"SELECT pg_advisory_xact_lock({_LINE}) FROM {named}", address),
            (f"SELECT {', '.join(back)}", ()),
        ]
        try:
            answers = self.together(*waiting, *then)[len(waiting) :]
        except Error as error:
            if self.is_lock_failure(error):
                raise Busy(f"{address} stayed locked by other work.") from error
            raise
        yield answers

    def create_instances(self, addresses: Sequence[Address], now: datetime) -> dict[Address, int]:
        # An INSERT waits, with no time-out, for another's uncommitted INSERT or UPDATE of the same
        # actor. The advisory lock rules out the first, and the lookup the second. Such locks fill
        # a table that the whole server shares, so a bulk import takes only so many.
        created = "coalesce(nullif(current_setting('django_actors.created', true), ''), '0')::int"
        sql = f"""
            INSERT INTO {INSTANCE} (actor_type, actor_id, remembered_keys, created_at, updated_at)
            SELECT t, i, '[]', %s::timestamp, %s::timestamp
            FROM unnest(%s::text[], %s::text[]) AS a(t, i)
            WHERE CASE
                WHEN (SELECT id FROM {INSTANCE} WHERE actor_type = t AND actor_id = i) > 0
                THEN false
                WHEN {created} >= {MAX_ADVISORY_LOCKS} THEN true
                ELSE pg_try_advisory_xact_lock(hashtextextended(i, hashtext(t)))
            END
            ON CONFLICT DO NOTHING
            RETURNING actor_type, actor_id, id,
                set_config('django_actors.created', ({created} + 1)::text, true)
            """
        types, ids = map(list, zip(*addresses, strict=True))
        rows = self.rows(Hot(sql), [stored_time(now), stored_time(now), types, ids])
        return {Address(actor_type, actor_id): id_ for actor_type, actor_id, id_, _ in rows}

    def await_standby(self) -> None:
        # A commit waits only if it has written to the log, and then for all that came before it.
        # Not inside a CASE: a role that lacks the function is refused wherever it is named.
        self.execute("SELECT pg_logical_emit_message(true, 'django_actors', '')")

    def is_transient(self, error: BaseException) -> bool:
        return super().is_transient(error) or _names_lost_statement(error)

    def recover(self, error: BaseException) -> bool:
        if _names_lost_statement(error) and self.connection.connection:
            self._prepared().is_on = False
        return super().recover(error)

    def is_lock_failure(self, error: BaseException) -> bool:
        return _sqlstate(error) in _LOCK_FAILURES

    def is_lost_connection(self, error: BaseException) -> bool:
        state = _sqlstate(error)
        if state is None:
            return isinstance(error, OperationalError | InterfaceError)
        return state.startswith(_LOST)

    def is_broken(self) -> bool:
        # Not as an attribute, which would count as the turn's use of the connection.
        raw = vars(self.connection).get("connection")
        return super().is_broken() or bool(raw and raw.info.transaction_status == _IN_ERROR)

    def _opening(self) -> list[Statement]:
        statements: list[Statement] = [(_BEGIN, ())] if self.sends_together else []
        return [*statements, _limiting(self.idle_limit, "'0'")] if self.idle_limit else statements

    def without_waiting_for_disk(self) -> list[Statement]:
        return [] if self.in_transaction else [("SET LOCAL synchronous_commit = off", ())]

    def limit_transaction(self, seconds: float) -> None:
        self.execute(*_limiting(seconds, f"current_setting('{_IDLE}')"))

    def hint(self, table: str) -> None:
        if self.connection.in_atomic_block:
            self.connection.on_commit(AfterCommit(Surroundings.present(), self._notify, table))
        else:
            self._notify(table)

    def _notify(self, table: str) -> None:
        now = time.monotonic()
        if abs(now - self._last_hint.get((self.alias, table), -math.inf)) >= HINT_INTERVAL:
            self._last_hint[self.alias, table] = now
            # With autocommit off it is part of the caller's transaction, and fails with it.
            with nullcontext() if self.in_transaction else suppress(Error):
                self.execute(f"NOTIFY {HINT_CHANNEL}, '{table}'")

    def listen(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        # A connection of its own, so that it takes none from Django's pool.
        connect = self.connection.Database.connect
        with (
            self.connection.wrap_database_errors,
            closing(connect(**self.connection.get_connection_params())) as listener,
            selectors.DefaultSelector() as selector,
        ):
            listener.autocommit = True
            # A pooler would hand our LISTEN on.
            if not hasattr(listener, "pgconn") or is_behind_pooler(listener):
                return
            listener.execute(f"LISTEN {HINT_CHANNEL}")
            selector.register(listener, selectors.EVENT_READ)
            while not stopping():
                if selector.select(0.25):
                    listener.pgconn.consume_input()
                    while hint := listener.pgconn.notifies():
                        wake(hint.extra.decode(errors="replace"))

    def settings_problems(self) -> list[tuple[str, str, str]]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level")
        if level is None or level in (1, 2):
            return []
        return [
            (
                "E004",
                "uses an isolation level above READ COMMITTED, so a turn could miss earlier mail",
                'Remove OPTIONS["isolation_level"].',
            )
        ]
