"""How statements go to PostgreSQL: several in a round trip, prepared, and with a safe plan."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from django.db import IntegrityError, NotSupportedError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.expressions import RawSQL

from django_actors.codec import dumps
from django_actors.db.database import Database
from django_actors.db.postgresql.prepared import (
    OUTSIDE_TRANSACTION,
    PREFIX,
    Prepared,
    no_begin_from,
)
from django_actors.db.statements import SQL, Columns, Preparable, Rows, Statement, Texts, id_list

IN_ERROR = 3
_PLAIN_CURSOR = vars(BaseDatabaseWrapper)["_cursor"]
_DUPLICATE, _NOT_PREPARED = "23505", "26000"
_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
BEGIN = f"BEGIN {_ISOLATION}"
#: An array whose length the planner cannot see. In an UPDATE or DELETE, Citus refuses the shorter
#: form, a cast of a subquery.
_HIDDEN_IDS = "ARRAY(SELECT unnest(%s::bigint[]))"


def sqlstate(error: BaseException) -> str | None:
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def _names_lost_statement(error: BaseException) -> bool:
    return sqlstate(error) == _NOT_PREPARED and PREFIX in str(error)


def _has_outdated_result(error: BaseException) -> bool:
    """Whether a column that a prepared statement returns has changed its type."""
    # The state stands for any unsupported feature, and the text may be translated.
    cause: Any = error.__cause__
    return sqlstate(error) == "0A000" and cause.diag.source_function == "RevalidateCachedQuery"


def _rows_of(cursor: Any) -> Rows:
    return () if cursor.rownumber is None else cursor.fetchall()


@cache
def _id_by(table: str, names: tuple[str, ...]) -> str:
    """An equality would let the planner take any index that it expects one row from, such as an
    actor's mailbox, and walk through all that is there. This form suits only the unique one."""
    given = [f"k.{name}" for name in names]
    same = " AND ".join(f"{name} = k.{name}" for name in names[1:])
    row = ", ".join(names)
    first = (
        f"SELECT CASE WHEN {same} THEN id END FROM {table} WHERE ({row}) >= ({', '.join(given)}) "
        f"AND {names[0]} <= {given[0]} ORDER BY {row} LIMIT 1"
    )
    return f"SELECT ({first}) FROM (VALUES ({', '.join(['%s::text'] * len(names))})) k({row})"


class Sending(Database):
    most_ids = 1000
    _kept: Any = None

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

    def _texts_for(self, sqls: list[str]) -> list[str]:
        """Return the texts to send, which use prepared statements where that is safe."""
        # If the project drops what is prepared, only a transaction of our own can be tried again.
        if Preparable not in map(type, sqls) or (
            not self._in_own_transaction and self.in_transaction
        ):
            return sqls
        if not (self._is_unwatched and (prepared := self._prepared()).is_on):
            return sqls
        connection = self.connection
        return [
            prepared.text_for(sql, connection) if type(sql) is Preparable else sql for sql in sqls
        ]

    @property
    def _is_unwatched(self) -> bool:
        return self.sends_together and not self.connection.queries_logged

    def _cursor(self) -> AbstractContextManager[Any]:
        """The same one again, unless a backend or a tool has its own way to make them."""
        connection = self.connection
        connection.close_if_health_check_failed()
        is_plain = type(connection)._cursor is _PLAIN_CURSOR and "cursor" not in vars(connection)
        if not (is_plain and self._is_unwatched):
            return super()._cursor()
        if self._kept is None or self._kept.cursor.connection is not connection.connection:
            self._kept = connection.cursor()
        return nullcontext(self._kept)

    def _prepared(self) -> Prepared:
        """It goes with the driver's connection, which a pool lends to one thread after another."""
        kept = vars(self.connection.connection)
        if "actors_prepared" not in kept:
            threshold = self.connection.settings_dict["OPTIONS"].get("prepare_threshold", 0)
            kept["actors_prepared"] = Prepared(is_on=threshold is not None)
        return kept["actors_prepared"]  # type: ignore[no-any-return]

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        try:
            return super().rows(self._texts_for([sql])[0], params)
        except NotSupportedError as error:
            # A transaction is aborted by now, so its owner has to try again.
            if self.in_transaction or not self.recover(error):
                raise
        return super().rows(sql, params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return super().execute(self._texts_for([sql])[0], params)

    def together(self, *statements: Statement) -> list[Rows]:
        if not self.sends_together:
            return super().together(*statements)
        return self._send(statements)

    def _send(self, statements: Sequence[Statement]) -> list[Rows]:
        texts = self._texts_for([sql for sql, _ in statements])
        params = [value for _, values in statements for value in values]
        with self._cursor() as cursor:
            raw, begins = cursor.cursor, texts[0] == BEGIN
            if begins and raw.connection.pgconn.transaction_status != OUTSIDE_TRANSACTION:
                # The backend ran a statement for the new cursor, as django-tenants' does.
                texts, begins = ["SELECT", *texts[1:]], False
            with no_begin_from(raw.connection) if begins else nullcontext():
                cursor.execute("; ".join(texts), params)
            results = [_rows_of(raw)]
            while raw.nextset():
                results.append(_rows_of(raw))
            return results

    def end_with(self, *statements: Statement) -> None:
        # Django's own commit then finds nothing open, and goes on to run the callbacks.
        outermost = self.connection.commit_on_exit and not self.connection.savepoint_ids
        self.together(*statements, *[("COMMIT", ())] * (outermost and self.sends_together))

    def end_with_insert(self, first: Sequence[Statement], table: str, columns: Columns) -> bool:
        # With ON CONFLICT, the COMMIT would have to wait for the answer.
        try:
            self.end_with(*first, self.inserting(table, columns))
        except IntegrityError as error:
            # A deferred constraint of the project's can fail too. Citus adds to a table's name.
            cause: Any = error.__cause__
            if sqlstate(error) == _DUPLICATE and str(cause.diag.table_name).startswith(table):
                return False
            raise
        return True

    def insert_at_once(
        self, table: str, columns: Columns, *, unless: Statement, undo_where: Statement
    ) -> int | None:
        """Insert the row unless `unless` selects an id, then delete it if `undo_where` holds."""
        self.connection.ensure_connection()
        if not self.sends_together:
            return None
        insert, values = self.inserting(table, columns)
        # ON CONFLICT alone would wait for whoever is changing the other row.
        select = insert.replace("VALUES (", "SELECT ").removesuffix(")")
        # Citus runs the CTE on the data node, and the rest on the coordinator, whose ids are in
        # order. Without RETURNING it would count a row that ON CONFLICT has left out.
        inserting = (
            f"WITH original(id) AS MATERIALIZED (SELECT ({unless[0]})) {select} FROM original "
            "WHERE original.id IS NULL ON CONFLICT DO NOTHING RETURNING id"
        )
        statements = [
            *[(f"SET TRANSACTION {_ISOLATION}", ())] * (not self.in_transaction),
            (Preparable(inserting), [*unless[1], *values]),
            (Preparable(f"DELETE FROM {table} WHERE {undo_where[0]} RETURNING id"), undo_where[1]),
        ]
        # Statements that are sent together are one transaction.
        *_, inserted, undone = self._send(statements)
        return inserted[0][0] if inserted and not undone else None

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        rows = self.rows(
            Preparable(f"{sql} {'ON CONFLICT DO NOTHING ' * unique}RETURNING id"), params
        )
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
        if not (cursor.closed or driver.closed or driver.info.transaction_status == IN_ERROR):
            with driver.cursor() as raw:
                raw.execute("SELECT 1 FROM pg_cursors WHERE name = %s", [cursor.name])
                if raw.fetchone() is None:
                    name = self.connection.ops.quote_name(cursor.name)
                    raw.execute(f"DECLARE {name} CURSOR WITH HOLD FOR SELECT 1")
        cursor.close()

    def among(self, ids: Sequence[int]) -> Statement:
        # A planner that saw hundreds would scan any table of less than some 100,000 rows.
        return f"id = ANY({_HIDDEN_IDS})", [f"{{{id_list(ids)}}}"]

    def listed(self, ids: Sequence[int]) -> RawSQL:
        return RawSQL(f"SELECT unnest({_HIDDEN_IDS})", self.among(ids)[1])

    def updating_each(
        self, table: str, columns: Columns, name: str, texts: Texts, only_if: str
    ) -> Statement:
        # One parameter, so that the text is the same for any rows.
        each = SQL(
            f"CASE WHEN {only_if} THEN (SELECT %s::jsonb) ->> id::text END",
            dumps({str(id_): t for id_, t in texts.items()}),
        )
        sql, params = self.updating(table, [*texts], {**columns, name: each})
        return Preparable(sql), params

    def id_by(self, table: str, key: Columns) -> Statement:
        return _id_by(table, tuple(key)), [*key.values()]

    def one_of(self, texts: Sequence[str]) -> Statement:
        return "= ANY(ARRAY(SELECT json_array_elements_text(%s)))", [dumps(texts)]

    def first_rows(self, count: int) -> str:
        # A planner that cannot see the number prefers the plan that starts quickest.
        return f"LIMIT (SELECT {count:d})"

    def is_transient(self, error: BaseException) -> bool:
        is_about_prepared = _names_lost_statement(error) or _has_outdated_result(error)
        return is_about_prepared or super().is_transient(error)

    def recover(self, error: BaseException) -> bool:
        if _names_lost_statement(error) and self.connection.connection:
            self._prepared().is_on = False
        elif _has_outdated_result(error) and self.connection.connection:
            self._prepared().forget()
        return super().recover(error)
