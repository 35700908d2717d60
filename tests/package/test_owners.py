"""Each engine's SQL stands in its store, and only the store writes its rows."""

import ast
import re
from pathlib import Path

import pytest

import django_actors

pytestmark = pytest.mark.databases("sqlite")

PACKAGE = Path(django_actors.__file__).parent
#: For each engine, the constants that name its tables.
TABLES = {
    "mailbox": "MESSAGE|INSTANCE|PRUNED_KEY",
    "deliveries": "DELIVERY|GATE|VACANCY|PAUSED_CHANNEL",
}
MODELS = {"mailbox": "Message|Instance", "deliveries": "Delivery|Gate|Vacancy"}
SQL = re.compile(r"\b(SELECT |INSERT INTO |UPDATE \S+ SET |DELETE FROM |ORDER BY |IS (NOT )?NULL)")


def sources():
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith("migrations/"):
            yield name, path.read_text()


def folders(names):
    return {name.rpartition("/")[0] for name in names}


def has_sql(source):
    """Return whether any string but a docstring looks like SQL."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
    return any(isinstance(text, str) and SQL.search(text) for text in texts)


def test_sql_stands_only_in_the_stores_and_in_the_database_layer():
    found = [name for name, source in sources() if has_sql(source) and not name.startswith("db/")]

    assert folders(found) == {"mailbox/store", "deliveries/store"}, found


@pytest.mark.parametrize("engine", TABLES)
def test_only_its_store_builds_a_statement_on_an_engines_table(engine):
    table = TABLES[engine]
    statement = rf"db\.(?!notify\()\w+\(\s*({table})\b|(FROM|INTO|UPDATE|JOIN) \{{({table})\}}"
    found = [name for name, source in sources() if re.search(statement, source)]

    # The database layer names a table where it needs any table, as for SQLite's write lock.
    assert folders(name for name in found if not name.startswith("db/")) == {f"{engine}/store"}


@pytest.mark.parametrize("engine", MODELS)
def test_nothing_but_its_store_writes_an_engines_rows_through_the_orm(engine):
    write = rf"\b({MODELS[engine]})\.objects\b.*\.(create|update|delete|bulk_\w+|\w+_or_create)\("
    assert re.search(write, "Message.objects.on(db).update(Delivery.objects.all().delete())")

    found = [name for name, source in sources() if re.search(write, source)]

    assert folders(found) <= {f"{engine}/store"}, found


def test_only_the_database_layer_and_the_stores_ask_which_database_it_is():
    found = [name for name, source in sources() if re.search(r"\.vendor\b|is_mariadb", source)]

    assert {name.partition("/")[0] for name in found if "/store/" not in name} == {"db"}, found
