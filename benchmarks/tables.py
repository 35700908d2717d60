"""Emptying tables, and filling them by SQL with copies of a row that the library wrote."""

from django.core.management.color import no_style
from django.db import connection, transaction

from benchmarks import stamps
from benchmarks.app.actors import Counter
from django_actors import outbox
from django_actors.models import Delivery, Instance, Message, Worker
from django_actors.models.deliveries import Gate
from django_actors.models.key_hash import KeyHash

OURS = [model._meta.db_table for model in (Message, Instance, Delivery, Gate, KeyHash, Worker)]

_NUMBERS = {
    "postgresql": "(SELECT generate_series({0}, {1}) AS n)",
    "mysql": "(SELECT seq AS n FROM seq_{0}_to_{1})",
    "sqlite": "(WITH RECURSIVE s(n) AS (SELECT {0} UNION ALL SELECT n + 1 FROM s WHERE n < {1}) "
    "SELECT n FROM s)",
}
_UUID = {
    "postgresql": "lpad(({})::text, 32, '0')::uuid",
    "mysql": "LPAD({}, 32, '0')",
    "sqlite": "printf('%032d', {})",
}


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def empty(tables):
    # With reset_sequences MySQL truncates. Deleted rows would slow the next part until purged.
    statements = connection.ops.sql_flush(
        no_style(), tables, reset_sequences=connection.vendor == "mysql", allow_cascade=True
    )
    connection.ops.execute_sql_flush(statements)
    if connection.vendor == "postgresql":
        # TRUNCATE keeps them, and one row's plans must not depend on the row before it.
        names = ", ".join(f"'{table}'::regclass" for table in tables)
        sql(f"DELETE FROM pg_statistic WHERE starelid IN ({names})")
    stamps.clear()


def analyze(tables, *, vacuum=False):
    """What the server's own upkeep would soon do. SQLite has none."""
    for table in tables:
        if connection.vendor == "postgresql" and sql(f"SELECT 1 FROM {table} LIMIT 1"):
            sql(f"{'VACUUM ' * vacuum}ANALYZE {table}")
        elif connection.vendor == "mysql":
            sql(f"ANALYZE TABLE {table}")


def text(*parts):
    if connection.vendor == "sqlite":
        return " || ".join(f"({part})" for part in parts)
    return f"CONCAT({', '.join(parts)})"


def series(first, last):
    """A subquery whose column `n` runs through these numbers."""
    return _NUMBERS[connection.vendor].format(first, last)


def multiply(model, unique, numbers, **columns):
    """Replace the newest row by a copy for each number, which `columns` know as `n`."""
    table = model._meta.db_table
    newest = model.objects.latest("pk").pk
    names = [field.column for field in model._meta.concrete_fields if not field.primary_key]
    quote = connection.ops.quote_name
    columns[unique] = _UUID[connection.vendor].format(f"n + {newest - numbers[0]}")
    values = [columns.get(name, f"t.{quote(name)}") for name in names]
    sql(
        f"INSERT INTO {table} ({', '.join(map(quote, names))}) SELECT {', '.join(values)} "
        f"FROM {series(numbers[0], numbers[-1])} s, {table} t WHERE t.id = {newest} ORDER BY n"
    )
    sql(f"DELETE FROM {table} WHERE id = {newest}")


def copy_actor(count):
    """Replace the only actor by a0, a1 and so on, which have its remembered keys and no state."""
    table, same = Instance._meta.db_table, "actor_type, remembered_keys, created_at, updated_at"
    ids, numbers = text("'a'", "n"), series(0, count - 1)
    sql(f"INSERT INTO {table} (actor_id, {same}) SELECT {ids}, {same} FROM {numbers} s, {table}")
    sql(f"DELETE FROM {table} WHERE state IS NOT NULL")


def numbered():
    """An expression for the JSON object that holds the number `n`."""
    return text("""'{"n":'""", "n", "'}'")


@transaction.atomic
def fill_messages(count, actors, prefix="a", ms=0, operation="add"):
    """Message n waits for the actor `prefix` + n % `actors`, and its turn sleeps for `ms`."""
    if ms:
        Counter.ref("pattern").add_slowly.enqueue(0, ms)
        arguments = text(f"""'{{"ms":{ms},"n":'""", "n", "'}'")
    else:
        getattr(Counter.ref("pattern"), operation).enqueue(0)
        arguments = numbered()
    actor_id = text(f"'{prefix}'", f"n % {actors}")
    multiply(Message, "request_id", range(count), actor_id=actor_id, arguments=arguments)


def refill(count, actors, **options):
    empty(OURS)
    fill_messages(count, actors, **options)
    analyze(OURS)


@transaction.atomic
def fill_deliveries(count, channel="nothing", **options):
    outbox.enqueue(channel, payload={"n": 0}, **options)
    multiply(Delivery, "delivery_id", range(count), payload=numbered())
