"""The registry of sabotages, and the hooks with which they change the library from outside.

A hook changes SQL on its way to the driver, changes rows after a statement, replaces a public
method, or receives a signal. No hook names anything private of the library.

A hook stops matching when the library's SQL changes, and the run would then test a sound build.
So each hook leaves a file in the run's folder when it is installed, and another when it has
changed something. `hooks_without_effect` compares the files.

The SQL hooks are Django's execute wrappers. The library may send several statements in one round
trip, but a wrapper still sees them one at a time and unprepared, and never sees BEGIN or COMMIT.
A hook that follows a statement runs after that whole round trip, and before the COMMIT.

Rows that `bulk()` or a worker's turns have buffered are inserted many at a time, in a form that
depends on the database. `Statement.row_for` does not read that form, so a sabotage of such rows
changes them after their INSERT.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from django.apps import apps
from django.conf import settings
from django.db.backends.signals import connection_created

from tests.chaos import journal

INSTANCE = "django_actors_instance"
MESSAGE = "django_actors_message"
DELIVERY = "django_actors_delivery"

#: Matches an INSERT of one row. On PostgreSQL, a row with an idempotency key has the SELECT form.
_INSERT = re.compile(
    r"(?P<start>(?:WITH .*)?INSERT INTO (?P<table>\w+)) \((?P<columns>[^)]*)\) "
    r"(?P<verb>VALUES \(|SELECT )%s(?:, %s)*(?P<ending>(?:\)(?!, \()| FROM ).*)",
    re.DOTALL,
)


class Sabotage(NamedTuple):
    install: Callable[[], None]
    #: The name of the check that must fail.
    check: str
    #: The options for a run that is long enough, and has enough faults, for the bug to show.
    run_options: list[str]
    #: The name of the only program to sabotage, or None for all.
    only_in: str | None
    #: True if the bug cannot show on SQLite, which has one writer at a time.
    needs_server: bool


SABOTAGES = {}


#: The options of a broken build's run, unless its sabotage gives other values.
_DEFAULT_COUNTS = {"messages": 600} | dict.fromkeys(
    ["kills", "freezes", "bad_tasks", "deploys", "task_faults", "shared_faults"], 0
)


def caught_by(check, *, only_in=None, needs_server=False, **counts):
    """Register the decorated function as a sabotage, under its name with hyphens."""

    def register(install):
        given = _DEFAULT_COUNTS | counts
        options = [f"--{option.replace('_', '-')}={value}" for option, value in given.items()]
        name = install.__name__.replace("_", "-")
        SABOTAGES[name] = Sabotage(install, check, options, only_in, needs_server)
        return install

    return register


def install_in(program):
    """Install the run's sabotage, if it has one for this process of the named program."""
    sabotage = SABOTAGES.get(settings.CHAOS_SABOTAGE)
    if sabotage and sabotage.only_in in (None, program):
        sabotage.install()


def stored_rows(model_name, **filters):
    """Return a queryset on one of the library's models."""
    return apps.get_model("django_actors", model_name).objects.filter(**filters)


class Statement(NamedTuple):
    """An SQL statement with `%s` placeholders, and its parameters."""

    sql: str
    params: list

    @classmethod
    def unquoted(cls, sql, params):
        """Return the statement with no quotes on names, so that one pattern fits the ORM's too."""
        return cls(re.sub('["`]', "", str(sql)), list(params or ()))

    def matches(self, pattern):
        return re.search(pattern, self.sql) is not None

    def replace(self, pattern, text):
        """Return the statement with text in place of the pattern, or None if nothing matches.

        The parameters of placeholders inside the first match are dropped. A pattern that has
        placeholders must therefore match only once.
        """
        match = re.search(pattern, self.sql)
        if match is None:
            return None
        start = self.sql.count("%s", 0, match.start())
        end = start + match[0].count("%s")
        return Statement(re.sub(pattern, text, self.sql), self.params[:start] + self.params[end:])

    def restricted_to(self, condition):
        """Return the statement with one more condition. Only RETURNING may follow its WHERE."""
        start, returning, columns = self.sql.partition(" RETURNING ")
        return Statement(f"{start} AND {condition}{returning}{columns}", self.params)

    def row_for(self, table):
        """Return the row that the statement inserts into the table, by column, or an empty dict."""
        match = _INSERT.fullmatch(self.sql)
        if match is None or match["table"] != table:
            return {}
        values = self.params[match["start"].count("%s") :]
        return dict(zip(match["columns"].split(", "), values, strict=True))

    def with_values(self, **values):
        """Return this INSERT of one row with other values in some columns."""
        start, table, _, verb, ending = _INSERT.fullmatch(self.sql).groups()
        row = self.row_for(table) | values
        placeholders = ", ".join(["%s"] * len(row))
        sql = f"{start} ({', '.join(row)}) {verb}{placeholders}{ending}"
        return Statement(sql, [*self.params[: start.count("%s")], *row.values()])


def rewrite_statements(hook):
    """Send `hook(statement)` in place of each statement for which the hook returns a `Statement`.

    The effect only counts once the database has accepted the new statement. `executemany` is left
    alone, because the form of its parameters depends on the database.
    """
    note_effect = _track(hook)

    def wrapper(execute, sql, params, many, context):
        changed = None if many else hook(Statement.unquoted(sql, params))
        if changed is None:
            return execute(sql, params, many, context)
        result = execute(changed.sql, changed.params, many, context)
        note_effect()
        return result

    _wrap_every_connection(wrapper)


def after_statements(pattern, *, mentioning=""):
    """Call the decorated `hook(statement)` after each statement that matches, in its transaction.

    `mentioning` is text that the parameters must contain. The hook returns a true value if it has
    changed something. Its own statements do not call it again.
    """

    def install(hook):
        note_effect = _track(hook)
        connections_in_hook = set()

        def wrapper(execute, sql, params, many, context):
            result = execute(sql, params, many, context)
            statement, connection = Statement.unquoted(sql, params), context["connection"]
            is_wanted = statement.matches(pattern) and mentioning in str(params)
            if is_wanted and connection not in connections_in_hook:
                connections_in_hook.add(connection)
                try:
                    if hook(statement):
                        note_effect()
                finally:
                    connections_in_hook.remove(connection)
            return result

        _wrap_every_connection(wrapper)

    return install


def replace_method(owner, name):
    """Replace a public method of a class, or a module's function, by the decorated function.

    The function gets `note_effect`, the original method, and then the method's own arguments. It
    calls `note_effect()` whenever it departs from the original.
    """

    def install(hook):
        note_effect, original = _track(hook), getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: hook(note_effect, original, *args, **kwargs))

    return install


def on_signal(signal):
    """Call the decorated function, with no arguments, whenever the Django signal is sent."""

    def install(hook):
        note_effect = _track(hook)

        def receiver(**kwargs):
            hook()
            note_effect()

        signal.connect(receiver, weak=False)

    return install


def hooks_without_effect():
    """Return a sentence for each hook that changed nothing in any process of the run."""
    installed = {path.suffix[1:] for path in journal.folder().glob("hook-installed.*")}
    effective = {path.suffix[1:] for path in journal.folder().glob("hook-took-effect.*")}
    if not installed:
        return ["No hook was installed."]
    return [f"The hook {name} changed nothing." for name in sorted(installed - effective)]


def _track(hook):
    """Record that the hook is installed, and return the function that records its effect."""
    (journal.folder() / f"hook-installed.{hook.__name__}").touch()
    return (journal.folder() / f"hook-took-effect.{hook.__name__}").touch


def _wrap_every_connection(wrapper):
    def add_wrapper(connection, **kwargs):
        # The signal comes again at each reconnection, perhaps inside an `execute_wrapper` block.
        # That block removes the last wrapper when it ends, so this wrapper goes first.
        if wrapper not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, wrapper)

    connection_created.connect(add_wrapper, weak=False)
