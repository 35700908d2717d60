"""How many rows PostgreSQL reads, on tables that it has no statistics for."""

import pytest

from django_actors.models import Delivery, Instance, Message
from tests.databases.test_aborts import sql


def rows_read(work):
    """Return how many rows `work` reads. Call this inside a transaction."""
    if sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
        pytest.skip("A Citus coordinator does not count the rows that a data node reads.")

    def count():
        tables = ", ".join(f"'{m._meta.db_table}'" for m in (Message, Instance, Delivery))
        read = "SUM(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        return sql(f"SELECT {read} WHERE relname IN ({tables})")[0][0]

    before = count()
    work()
    return count() - before


def copy_row(model, copies=2000, **columns):
    """Copy the table's rows. `columns` are SQL expressions, in which `n` is the copy's number."""
    names = [field.column for field in model._meta.concrete_fields if not field.primary_key]
    values, table = [columns.get(name, name) for name in names], model._meta.db_table
    # Without the CTE, Citus 13.2 would insert nothing.
    sql(
        f"WITH original AS MATERIALIZED (SELECT * FROM {table}) "
        f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} "
        f"FROM original, generate_series(1, {copies}) n"
    )
    sql(f"DELETE FROM pg_statistic WHERE starelid = '{table}'::regclass")
