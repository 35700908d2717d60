"""The base class of the `actors_*` management commands, and helpers for their input and output."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from difflib import get_close_matches
from typing import Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from django_actors.authorization import SHELL, authorize_administration
from django_actors.db import Database, database
from django_actors.exceptions import ActorError, InvalidPayload
from django_actors.operating.schema import refusal_of_command
from django_actors.registry import ActorType, actor_types
from django_actors.routing import require_served, routed_to, served_aliases, write_alias
from django_actors.timing import clock


class ActorsCommand(BaseCommand):
    """A command that takes `--database`, is authorized, and reports errors without a traceback.

    A subclass implements `run`, and not `handle`.
    """

    #: The action that the `AUTHORIZE_ADMINISTRATION` hook must allow before `run` is called. None
    #: for a command that calls `authorize` itself.
    action: str | None = None
    #: Whether the command refuses a database on which the library's migrations are not applied.
    needs_tables = True
    #: Whether, without `--database`, the command runs on every database that holds the library's
    #: tables. If not, it runs on the database that the router chooses.
    runs_on_all_databases = False

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        self.add_database_argument(parser)
        return parser

    def add_database_argument(self, parser: CommandParser) -> None:
        default = (
            "each that holds the tables" if self.runs_on_all_databases else "the router's choice"
        )
        parser.add_argument("--database", metavar="ALIAS", help=f"by default, {default}")

    def execute(self, *args: Any, **options: Any) -> Any:
        return super().execute(*args, **_parsed_options(self.create_parser("", ""), options))

    def run(self, **options: Any) -> None:
        """Do the command's work on one database, which `database()` returns meanwhile."""
        raise NotImplementedError

    def authorize(self, action: str, **subject: Any) -> None:
        """Raise `Unauthorized` unless the administration hook allows the action from a shell."""
        authorize_administration(action, SHELL, write_alias(), **subject)

    def handle(self, *args: Any, **options: Any) -> None:
        """Call `run` for each chosen database. A failure on one does not stop the others."""
        # With `--json` the output is a single object, which describes one database.
        everywhere = self.runs_on_all_databases and not options.get("json")
        given = [] if options.get("database") is None else [options["database"]]
        aliases = databases_named(given or (served_aliases() if everywhere else [write_alias()]))
        if len(aliases) == 1:
            self._handle_on(aliases[0], options)
            return
        failures = []
        for alias in aliases:
            if options["verbosity"]:
                self.stdout.write(self.style.MIGRATE_HEADING(f"Database {alias}:"))
            try:
                self._handle_on(alias, options)
            except (CommandError, Error) as error:
                failures += [f"{alias}: {printable(line)}" for line in str(error).splitlines()]
        if failures:
            raise CommandError("\n".join(failures))

    def _handle_on(self, alias: str, options: dict[str, Any]) -> None:
        with routed_to(alias), as_command_errors():
            if self.action:
                self.authorize(self.action)
            if self.needs_tables:
                require_usable(database())
            self.run(**options)


@contextmanager
def as_command_errors() -> Iterator[None]:
    """Turn the library's exceptions into `CommandError`, which Django prints with no traceback."""
    try:
        yield
    except ActorError as error:
        raise CommandError(printable(error)) from error


def require_usable(
    db: Database, find_refusal: Callable[[Database], str | None] = refusal_of_command
) -> None:
    """Raise `CommandError` if `find_refusal` returns a reason not to use the database."""
    if reason := db.retrying(lambda: find_refusal(db)):
        raise CommandError(reason)


def databases_named(aliases: Iterable[str]) -> list[str]:
    """Return the aliases without duplicates. Raise `CommandError` if one cannot hold actors."""
    try:
        return list(dict.fromkeys(require_served(alias.strip()) for alias in aliases))
    except ImproperlyConfigured as error:
        raise CommandError(printable(error)) from None


def printable(value: object) -> str:
    """Return the value as text, with control characters escaped.

    Ids and errors can contain text from a project's users, which must not control the terminal.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def actor_type_named(name: str) -> ActorType:
    """Return the actor type that an operator named. Case is ignored if that leaves one match."""
    name = name.strip()
    if name in actor_types:
        return actor_types[name]
    matches = [known for known in actor_types if known.lower() == name.lower()]
    if len(matches) == 1:
        return actor_types[matches[0]]
    raise CommandError(unknown_actor_type_error(name))


def unknown_actor_type_error(name: str) -> str:
    """Return the error text for an unknown actor type, which suggests a similar name."""
    by_lower_case = {known.lower(): known for known in actor_types}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    advice = f" Did you mean {by_lower_case[close[0]]}?" if close else ""
    return f"There is no actor type {name!r} here.{advice}"


def duration(value: object) -> timedelta:
    """Parse an `AGE` option for argparse: text such as "7d", or a timedelta from `call_command`."""
    try:
        return clock.age(value, repr(value) if isinstance(value, str) else "The age")
    except InvalidPayload as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parsed_options(parser: CommandParser, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options as the parser would have made them from a command line.

    `call_command` passes its keyword arguments to the command without parsing or checking them.
    Parsing a value twice does not change it. Django's own options are left alone.
    """
    django_options = {action.dest for action in BaseCommand().create_parser("", "")._actions}
    options = dict(options)
    for action in parser._actions:
        if action.dest in options and action.dest not in django_options:
            try:
                options[action.dest] = _parsed_option(action, options[action.dest])
            except argparse.ArgumentTypeError as error:
                name = "/".join(action.option_strings) or action.metavar
                raise CommandError(f"argument {name}: {error}", returncode=2) from None
    return options


def _parsed_option(action: argparse.Action, value: object) -> object:
    """Check and convert the value of one option, which may be a flag or a list."""
    if value is None:
        return action.default
    if action.nargs == 0:
        # Text such as "false" would turn the flag on.
        if value not in (True, False):
            raise argparse.ArgumentTypeError(f"expected True or False, got {value!r}.")
        return bool(value)
    if action.nargs == "*" or isinstance(action, argparse._AppendAction):
        many = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [_parsed_value(action, each) for each in many]
    return _parsed_value(action, value)


def _parsed_value(action: argparse.Action, value: object) -> object:
    """Apply an option's `type` and `choices` to a single value."""
    convert: Any = action.type or str
    if convert is duration:
        return duration(value)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise argparse.ArgumentTypeError(f"expected text or a whole number, got {value!r}.")
    text = str(value)
    try:
        result = convert(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a valid value.") from None
    if action.choices is not None and result not in action.choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}.")
    return result
