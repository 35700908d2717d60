"""A database as SQL, one statement to a line."""

from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.encoding import force_str


def statements_of(action):
    """What `action` sends, as the driver sent it. An execute wrapper would change the SQL."""
    with CaptureQueriesContext(connection) as queries:
        action()
    return [" ".join(map(str.strip, query["sql"].strip().split("\n"))) for query in queries]


def script(statements):
    return "".join(f"{statement};\n" for statement in statements)


def schema():
    """Make the tables, and give the statements that made them."""
    sent = statements_of(lambda: call_command("migrate", "django_actors", verbosity=0))
    return script(sql for sql in sent if sql.startswith(("CREATE", "ALTER", "DROP", "RENAME")))


def rows():
    with connection.cursor() as cursor:
        return "\n".join(
            f"-- {table}\n" + script([*_inserts(cursor, table), *_sequence(cursor, table)])
            for table in connection.introspection.table_names()
        )


def _inserts(cursor, table):
    columns = connection.introspection.get_table_description(cursor, table)
    null_anyway = {column.name for column in columns if column.default in (None, "NULL")}
    literal = connection.schema_editor().quote_value
    cursor.execute(f"SELECT * FROM {table} ORDER BY id")
    for row in cursor.fetchall():
        given = {
            column.name: force_str(literal(value)).strip()
            for column, value in zip(columns, row, strict=True)
            if value is not None or column.name not in null_anyway
        }
        yield f"INSERT INTO {table} ({', '.join(given)}) VALUES ({', '.join(given.values())})"


def _sequence(cursor, table):
    """Statements that make the next id what it is here, where the last rows may be deleted."""

    def one(sql):
        cursor.execute(sql)
        return cursor.fetchone()[0]

    if connection.vendor == "sqlite":
        last = one(f"SELECT COALESCE(MAX(seq), 0) FROM sqlite_sequence WHERE name = '{table}'")
        return [f"UPDATE sqlite_sequence SET seq = {last} WHERE name = '{table}'"]
    if connection.vendor == "postgresql":
        sequence = one(f"SELECT pg_get_serial_sequence('{table}', 'id')")
        return [f"SELECT setval('{sequence}', {one(f'SELECT last_value FROM {sequence}')})"]
    following = one(
        "SELECT auto_increment FROM information_schema.tables "
        f"WHERE table_schema = DATABASE() AND table_name = '{table}'"
    )
    return [f"ALTER TABLE {table} AUTO_INCREMENT = {following}"]
