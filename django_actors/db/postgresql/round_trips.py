"""Sends statements to PostgreSQL in as few round trips as possible, and with predictable plans.

Round trips and query planning are most of the time that a call to an actor takes. So
`PostgreSQLStatements` joins statements (`db/round_trips.py`), and has frequent statements prepared
(`prepared.py`). Some statements are also written so that the planner uses the right index even if
the table's statistics are stale.

Citus is a PostgreSQL extension whose coordinator passes statements on to the data node that holds
the tables. Comments say where a statement has an unusual form for its sake.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from django.db import IntegrityError, NotSupportedError
from django.db.models.expressions import RawSQL

from django_actors.codec import dumps
from django_actors.db.postgresql.prepared import (
    OUTSIDE_TRANSACTION,
    PREFIX,
    PreparedStatements,
    without_implicit_begin,
)
from django_actors.db.round_trips import JoiningDatabase
from django_actors.db.statements import (
    SQL,
    Columns,
    Preparable,
    Rows,
    Statement,
    Texts,
    TransactionControl,
    id_list,
)

#: libpq's transaction status after a failed statement, when only a rollback is accepted.
IN_ERROR = 3
#: The SQLSTATE codes of a unique violation, and of an unknown prepared statement.
_DUPLICATE, _NOT_PREPARED = "23505", "26000"
_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
BEGIN = TransactionControl(f"BEGIN {_ISOLATION}")
_SET_ISOLATION = TransactionControl(f"SET TRANSACTION {_ISOLATION}")
#: An array of ids whose length the planner cannot see. The shorter form, a cast of a subquery, is
#: refused by Citus in an UPDATE or DELETE.
_OPAQUE_ID_ARRAY = "ARRAY(SELECT unnest(%s::bigint[]))"


def sqlstate(error: BaseException) -> str | None:
    """Return the SQLSTATE code behind one of Django's database errors, from psycopg 3 or 2."""
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def _is_prepared_statement_missing(error: BaseException) -> bool:
    """Whether the error says that one of the library's prepared statements does not exist."""
    return sqlstate(error) == _NOT_PREPARED and PREFIX in str(error)


def _has_outdated_result(error: BaseException) -> bool:
    """Whether a column that a prepared statement returns has changed its type."""
    # The SQLSTATE stands for any unsupported feature, and the error's text may be translated. So
    # the name of the server's function identifies the error.
    cause: Any = error.__cause__
    return sqlstate(error) == "0A000" and cause.diag.source_function == "RevalidateCachedQuery"


@cache
def _select_id_sql(table: str, names: tuple[str, ...]) -> str:
    """Return a query that finds a row's id through the unique index on the columns `names`.

    With plain equalities, the planner may choose any index from which it expects one row, such as
    the index of an actor's messages, and then read many rows. A row comparison with ORDER BY suits
    only the unique index. The query reads the first entry at or after the given values, and selects
    NULL unless that entry matches them.
    """
    same, row = " AND ".join(f"{name} = %s" for name in names[1:]), ", ".join(names)
    given = ", ".join(["%s"] * len(names))
    return (
        f"SELECT CASE WHEN {same} THEN id END FROM {table} WHERE ({row}) >= ({given}) "
        f"AND {names[0]} <= %s ORDER BY {row} LIMIT 1"
    )


class PostgreSQLStatements(JoiningDatabase):
    """PostgreSQL's versions of the methods of `Statements`, whose docstrings describe them."""

    max_ids_per_statement = 1000

    @property
    def can_execute_together(self) -> bool:
        """Whether several statements can be sent as one string, and each one's result read.

        That needs psycopg 3 with client-side binding, which is Django's default.
        """
        driver = self.connection.connection
        binding_in_client = getattr(self.connection.Database, "ClientCursor", ())
        return hasattr(driver, "_autocommit") and issubclass(
            driver.cursor_factory, binding_in_client
        )

    def _cursor(self) -> AbstractContextManager[Any]:
        # This comes first, since django-tenants begins the transaction as it makes a cursor.
        self.connection.close_if_health_check_failed()
        prepared = getattr(self.connection.connection, "actors_prepared", None)
        if prepared and prepared.is_due and self._can_retry:
            prepared.prepare(self.connection)
        return super()._cursor()

    @property
    def _can_retry(self) -> bool:
        """Whether a statement that fails can be tried again, unlike in the caller's transaction."""
        return self._in_retryable_transaction or not self.in_transaction

    def _prepared(self) -> PreparedStatements:
        """Return the prepared statements of the psycopg connection that is in use.

        They are stored on that connection, because a pool lends it to one thread after another. A
        project turns them off by setting `OPTIONS["prepare_threshold"]` to None.
        """
        attributes = vars(self.connection.connection)
        if "actors_prepared" not in attributes:
            threshold = self.connection.settings_dict["OPTIONS"].get("prepare_threshold", 0)
            attributes["actors_prepared"] = PreparedStatements(is_enabled=threshold is not None)
        return attributes["actors_prepared"]  # type: ignore[no-any-return]

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        if type(sql) is not Preparable:
            return super().rows(sql, params)
        try:
            return self.execute_together((sql, params))[0]
        except NotSupportedError as error:
            # A prepared statement's result type may have changed. In a transaction the error has
            # aborted everything, so the code that began the transaction has to retry.
            if self.in_transaction or not self.recover(error):
                raise
        return super().rows(sql, params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        if type(sql) is not Preparable or not self.can_execute_together:
            return super().execute(sql, params)
        with self._cursor() as cursor:
            self._run(cursor, [(sql, params)])
            return cursor.cursor.rowcount  # type: ignore[no-any-return]

    def send(self, cursor: Any, statements: Sequence[Statement]) -> list[Rows]:
        statements, driver = self._with_prepared(statements), cursor.cursor.connection
        if statements[0][0] is not BEGIN:
            return super().send(cursor, statements)
        if driver.pgconn.transaction_status != OUTSIDE_TRANSACTION:
            # The backend began the transaction when it ran a statement for the new cursor, as
            # django-tenants does. An empty SELECT takes BEGIN's place among the results.
            return super().send(cursor, [("SELECT", ()), *statements[1:]])
        with without_implicit_begin(driver):
            return super().send(cursor, statements)

    def _with_prepared(self, statements: Sequence[Statement]) -> Sequence[Statement]:
        """Replace each prepared statement with its EXECUTE, where that is safe.

        A statement that an execute wrapper has changed is no longer `Preparable`.
        """
        # The project may drop prepared statements, with DISCARD ALL for example. The next EXECUTE
        # then fails, so it is sent only where a retry is possible.
        prepared = self._prepared()
        if not (prepared.is_enabled and self._can_retry) or self.connection.queries_logged:
            return statements
        return [
            (prepared.text_for(sql) if type(sql) is Preparable else sql, params)
            for sql, params in statements
        ]

    def _rows_of(self, driver_cursor: Any) -> Rows:
        return () if driver_cursor.rownumber is None else driver_cursor.fetchall()

    def _is_duplicate(self, error: IntegrityError, table: str) -> bool:
        # The error may instead come from a deferred constraint on a table of the project's. Only
        # the start of the name is compared, because Citus appends a shard's number.
        cause: Any = error.__cause__
        return sqlstate(error) == _DUPLICATE and str(cause.diag.table_name).startswith(table)

    def insert_in_one_round_trip(
        self, table: str, columns: Columns, *, unless: Statement, undo_where: Statement
    ) -> int | None:
        self.connection.ensure_connection()
        if not self.can_execute_together:
            return None
        insert, values = self.insert_statement(table, columns)
        # ON CONFLICT alone would wait for any transaction that is changing the existing row. So the
        # row is looked for first, in an INSERT ... SELECT.
        select = insert.replace("VALUES (", "SELECT ").removesuffix(")")
        # Citus runs the CTE on the data node and the INSERT on the coordinator, which draws ids in
        # order. Without RETURNING, Citus would count a row that ON CONFLICT has left out.
        insert_if_new = (
            f"WITH original(id) AS MATERIALIZED (SELECT ({unless[0]})) {select} FROM original "
            "WHERE original.id IS NULL ON CONFLICT DO NOTHING RETURNING id"
        )
        statements: list[Statement] = [
            (Preparable(insert_if_new), [*unless[1], *values]),
            (Preparable(f"DELETE FROM {table} WHERE {undo_where[0]} RETURNING id"), undo_where[1]),
        ]
        if not self.in_transaction:
            # PostgreSQL runs the statements of one round trip as one transaction.
            statements.insert(0, (_SET_ISOLATION, ()))
        *_, inserted, undone = self.execute_together(*statements)
        return inserted[0][0] if inserted and not undone else None

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        on_conflict = "ON CONFLICT DO NOTHING " if unique else ""
        rows = self.rows(Preparable(f"{sql} {on_conflict}RETURNING id"), params)
        return rows[0][0] if rows else None

    def _insert_rows(self, table: str, names: tuple[str, ...], rows: Sequence[Columns]) -> None:
        # All rows go in one JSON parameter, because psycopg takes longer to convert separate values
        # than the server takes to parse them.
        columns, source = ", ".join(names), f"json_populate_recordset(NULL::{table}, %s)"
        sql = f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {source}"
        self.execute(Preparable(sql), [dumps(rows)])

    def close_cursor(self, cursor: Any) -> None:
        # A rollback to a savepoint may have dropped the cursor, and psycopg's CLOSE would then
        # abort the transaction. So a missing cursor is declared again before it is closed.
        driver = cursor.connection
        if not (cursor.closed or driver.closed or driver.info.transaction_status == IN_ERROR):
            with driver.cursor() as raw:
                raw.execute("SELECT 1 FROM pg_cursors WHERE name = %s", [cursor.name])
                if raw.fetchone() is None:
                    name = self.connection.ops.quote_name(cursor.name)
                    raw.execute(f"DECLARE {name} CURSOR WITH HOLD FOR SELECT 1")
        cursor.close()

    def id_in(self, ids: Sequence[int]) -> Statement:
        # If the planner saw hundreds of ids, it would scan any table of under about 100,000 rows.
        return f"id = ANY({_OPAQUE_ID_ARRAY})", [f"{{{id_list(ids)}}}"]

    def for_pk_in(self, ids: Sequence[int]) -> RawSQL:
        return RawSQL(f"SELECT unnest({_OPAQUE_ID_ARRAY})", self.id_in(ids)[1])

    def _id_condition(self, ids: Sequence[int], where: Statement | None) -> Statement:
        # If old statistics say that no row meets `where`, the planner would read the whole of a
        # partial index on that condition. It cannot see the condition inside COALESCE.
        return super()._id_condition(ids, where and (f"COALESCE({where[0]}, false)", where[1]))

    def without_table_scans(self) -> list[Statement]:
        # A scan that cannot be avoided gets a huge cost, which would start the JIT compiler.
        off = "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"
        is_wanted = self.can_execute_together and not self.in_transaction
        return [(Preparable(off), ())] if is_wanted else []

    def text_by_id(self, texts: Texts) -> SQL:
        # The texts go in one JSON parameter, so that the SQL does not vary and can be prepared.
        by_id = dumps({str(id_): text for id_, text in texts.items()})
        return SQL("(SELECT %s::jsonb) ->> id::text", by_id)

    def select_id_statement(self, table: str, key: Columns) -> Statement:
        first, *others = key.values()
        return _select_id_sql(table, tuple(key)), [*others, first, *others, first]

    def in_clause(self, texts: Sequence[str]) -> Statement:
        return "= ANY(ARRAY(SELECT json_array_elements_text(%s)))", [dumps(texts)]

    def limit_clause(self, count: int) -> str:
        # The subquery hides the number, and the planner then prefers the plan that starts quickest.
        return f"LIMIT (SELECT {count:d})"

    def is_transient(self, error: BaseException) -> bool:
        is_about_prepared = _is_prepared_statement_missing(error) or _has_outdated_result(error)
        return is_about_prepared or super().is_transient(error)

    def recover(self, error: BaseException) -> bool:
        if _is_prepared_statement_missing(error) and self.connection.connection:
            self._prepared().is_enabled = False
        elif _has_outdated_result(error) and self.connection.connection:
            self._prepared().forget()
        return super().recover(error)
