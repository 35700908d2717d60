"""System checks: mistakes in settings and actor classes that can be seen without a query."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import router

from django_actors import conf
from django_actors.checks import engines, neighbours, secrets  # noqa: F401
from django_actors.db import database
from django_actors.exceptions import ActorError, SecretUnavailable
from django_actors.models import Message
from django_actors.registry import ActorType, actor_types, channels
from django_actors.registry.schedules import declarations
from django_actors.routing import served


def _problem(id_: str, text: str, hint: str | None = None, obj: Any = None) -> checks.CheckMessage:
    level = checks.ERROR if id_.startswith("E") else checks.WARNING
    return checks.CheckMessage(level, text, hint, obj, id=f"django_actors.{id_}")


@checks.register("django_actors")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    given = getattr(django_settings, "DJANGO_ACTORS", {})
    if not isinstance(given, dict):
        return [_problem("E002", f"DJANGO_ACTORS is {type(given).__name__}, expected a dict.")]
    problems = []
    for name in given:
        if name not in conf.NAMES:
            close = get_close_matches(str(name).strip().upper(), conf.NAMES, n=1)
            hint = f'Did you mean "{close[0]}"?' if close else f"Known: {', '.join(conf.NAMES)}."
            problems.append(_problem("E001", f"DJANGO_ACTORS has no setting {name!r}.", hint))
            continue
        try:
            getattr(conf.settings, name)
        except ImproperlyConfigured as error:
            problems.append(_problem("E002", str(error)))
    return problems


@checks.register("django_actors")
def check_database(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        aliases = conf.settings.DATABASES or served()
    except (ImproperlyConfigured, AttributeError):
        # Named by `check_settings`.
        return []
    return [problem for alias in aliases for problem in _database_problems(alias)]


def _database_problems(alias: str) -> Iterator[checks.CheckMessage]:
    try:
        db = database(alias)
    except ImproperlyConfigured as error:
        yield _problem("E003", str(error))
        return
    if conf.settings.DATABASES and not router.allow_migrate_model(alias, Message):
        text = f'A router keeps the tables off {alias!r}, which is in DJANGO_ACTORS["DATABASES"].'
        yield _problem("E003", text, "Have its allow_migrate() allow django_actors there.")
    for id_, problem, fix in db.settings_problems():
        yield _problem(id_, f"The database {alias!r} {problem}.", fix)


@checks.register("django_actors")
def check_actors(**kwargs: Any) -> list[checks.CheckMessage]:
    return [problem for kind in actor_types.values() for problem in _actor_problems(kind)]


@checks.register("django_actors")
def check_channels(**kwargs: Any) -> list[checks.CheckMessage]:
    problems = []
    for channel in channels.values():
        try:
            _ = channel.conversion.codecs
        except TypeError as error:
            problems.append(_problem("E005", str(error)))
    return problems


@checks.register("django_actors")
def check_schedules(**kwargs: Any) -> list[checks.CheckMessage]:
    problems = []
    for name, declared in declarations.items():
        label = f"The schedule {name!r} in {declared.source.module}"
        if declared.occurrence is None:
            fix = "Call what schedule() gives with the arguments, as in schedule(...)()."
            problems.append(_problem("E008", f"{label} will never run.", fix))
            continue
        try:
            with suppress(SecretUnavailable):
                declared.occurrence.check()
        except (ActorError, TypeError, ValueError) as error:
            problems.append(_problem("E009", f"{label} cannot be enqueued. {error}"))
    return problems


@checks.register("django_actors")
def check_secrets(**kwargs: Any) -> list[checks.CheckMessage]:
    return [_problem(*found) for found in secrets.problems()]


@checks.register("django_actors")
def check_other_apps(**kwargs: Any) -> list[checks.CheckMessage]:
    return [_problem(*found) for found in neighbours.problems()]


def _actor_problems(kind: ActorType) -> Iterator[checks.CheckMessage]:
    try:
        with suppress(SecretUnavailable):
            kind.state.encode(kind.defaults, limit=conf.MIB * 256)
        for operation in kind.operations.values():
            operation.build_codecs()
    except (TypeError, ValueError) as error:
        yield _problem("E005", str(error), obj=kind.cls)
    if kind.lacks_migration:
        yield _problem(
            "W002",
            f"{kind.name} has state_version {kind.cls.state_version}, but no migrate_state().",
            "Define it, or state that was stored at an older version cannot load. A field that is "
            "added with a default needs no new version, unless the stored state also has a field "
            "that the class no longer declares.",
            kind.cls,
        )
