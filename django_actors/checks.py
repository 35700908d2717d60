"""Django system checks for the library's settings, actors, channels, schedules and databases.

Importing this module registers the checks, which `apps.py` does. Only `check_engines` runs queries.
The manual's reference explains each id.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import router

from django_actors import conf
from django_actors.db import database
from django_actors.exceptions import ActorError, SecretUnavailable
from django_actors.keyring import SETTING
from django_actors.models import Message
from django_actors.operating.schema import engine_messages
from django_actors.registry import ActorType, actor_types, channels
from django_actors.registry.schedules import declarations
from django_actors.routing import served_aliases


def _problem(id_: str, text: str, hint: str | None = None, obj: Any = None) -> checks.CheckMessage:
    """Return an error if the id begins with "E", and otherwise a warning."""
    level = checks.ERROR if id_.startswith("E") else checks.WARNING
    return checks.CheckMessage(level, text, hint, obj, id=f"django_actors.{id_}")


@checks.register("django_actors")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    """Report unknown keys and invalid values in `DJANGO_ACTORS`."""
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
    """Report databases that the library cannot use as `DATABASES` and the routers set them up."""
    try:
        aliases = conf.settings.DATABASES or served_aliases()
    except (ImproperlyConfigured, AttributeError):
        # `check_settings` reports the malformed setting.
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


@checks.register(checks.Tags.database)
def check_engines(
    databases: Sequence[str] | None = None, **kwargs: Any
) -> list[checks.CheckMessage]:
    """Ask each database server for settings that would break a guarantee.

    Django passes `databases` only for `migrate` and `check --database`.
    """
    if not databases:
        return []
    try:
        aliases = conf.settings.DATABASES or served_aliases()
        to_check = [database(alias) for alias in aliases if alias in databases]
    except (ImproperlyConfigured, AttributeError):
        # `check_settings` or `check_database` reports the mistake.
        return []
    return [message for db in to_check for message in engine_messages(db)]


@checks.register("django_actors")
def check_actors(**kwargs: Any) -> list[checks.CheckMessage]:
    """Report actor classes whose state or arguments cannot be stored, or cannot be migrated."""
    return [
        problem for actor_type in actor_types.values() for problem in _actor_problems(actor_type)
    ]


def _actor_problems(actor_type: ActorType) -> Iterator[checks.CheckMessage]:
    try:
        with suppress(SecretUnavailable):
            actor_type.state.encode(actor_type.defaults, limit=conf.MIB * 256)
        for operation in actor_type.operations.values():
            operation.build_codecs()
    except (TypeError, ValueError) as error:
        yield _problem("E005", str(error), obj=actor_type.cls)
    if actor_type.lacks_migration:
        yield _problem(
            "W002",
            f"{actor_type.name} has state_version {actor_type.cls.state_version}, but no "
            "migrate_state().",
            "Define it, or state that was stored at an older version cannot load. A field that is "
            "added with a default needs no new version, unless the stored state also has a field "
            "that the class no longer declares.",
            actor_type.cls,
        )


@checks.register("django_actors")
def check_channels(**kwargs: Any) -> list[checks.CheckMessage]:
    """Report channels whose type annotations name values that cannot be stored."""
    problems = []
    for channel in channels.values():
        try:
            # Building the codecs raises for a type annotation that cannot be stored.
            _ = channel.conversion.codecs
        except TypeError as error:
            problems.append(_problem("E005", str(error)))
    return problems


@checks.register("django_actors")
def check_schedules(**kwargs: Any) -> list[checks.CheckMessage]:
    """Report schedules that were never given their arguments, or whose arguments are invalid."""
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
    """Warn if secrets are declared, but there is no key to encrypt them with.

    This is not an error, so that a worker still starts and runs all work that has no secrets.
    """
    # Other checks report a malformed setting, and a type annotation that cannot be stored.
    with suppress(AttributeError, ImproperlyConfigured, TypeError):
        if conf.settings.ENCRYPTION_KEYS is None and (places := ", ".join(_places_with_secrets())):
            text = f"{SETTING} is not set, so work with a secret is refused or waits: {places}."
            fix = (
                'Install "django-actors[encryption]", and set it to a list with one key from '
                "cryptography.fernet.Fernet.generate_key()."
            )
            return [_problem("W005", text, fix)]
    return []


def _places_with_secrets() -> Iterator[str]:
    """Yield a description of each state, operation and channel that declares a secret."""
    for actor_type in actor_types.values():
        with suppress(TypeError):
            if actor_type.state.has_secrets:
                yield f"the state of {actor_type.name}"
            for operation in actor_type.operations.values():
                if any(codec.has_secrets for codec in operation.build_codecs()):
                    yield operation.label
    for channel in channels.values():
        with suppress(TypeError):
            if any(codec.has_secrets for codec in channel.conversion.codecs or ()):
                yield f"the channel {channel.name!r}"


@checks.register("django_actors")
def check_other_apps(**kwargs: Any) -> list[checks.CheckMessage]:
    """Report settings of query caches and of django-tenants that would break a guarantee."""
    problems = []
    models = [model._meta for model in apps.get_app_config("django_actors").get_models()]
    stale = "so an outcome that has changed would still be read as it was."
    if _is_enabled("cacheops") and any(_cacheops_caches(model.model_name) for model in models):
        text = f"CACHEOPS caches this app's models, {stale}"
        problems.append(_problem("E006", text, 'Add "django_actors.*": None.'))
    if _is_enabled("cachalot") and any(_cachalot_caches(model.db_table) for model in models):
        text = f"django-cachalot caches this app's tables, {stale}"
        problems.append(_problem("E006", text, 'Add "django_actors" to CACHALOT_UNCACHABLE_APPS.'))
    if _is_a_tenant_app():
        text = "django_actors is among TENANT_APPS, but workers read only the public schema."
        problems.append(_problem("E007", text, "List it in SHARED_APPS alone."))
    return problems


def _is_enabled(app: str) -> bool:
    """Whether a caching app is installed, and not turned off by its `..._ENABLED` setting."""
    return apps.is_installed(app) and bool(getattr(django_settings, f"{app.upper()}_ENABLED", True))


def _cacheops_caches(model_name: str | None) -> bool:
    """Whether django-cacheops caches the model. Its most specific matching profile decides."""
    profiles = {
        name.lower(): given for name, given in getattr(django_settings, "CACHEOPS", {}).items()
    }
    for name in f"django_actors.{model_name}", "django_actors.*", "*.*":
        if name in profiles:
            defaults = getattr(django_settings, "CACHEOPS_DEFAULTS", {})
            return profiles[name] is not None and bool({**defaults, **profiles[name]}.get("ops"))
    return False


def _cachalot_caches(table: str) -> bool:
    """Whether django-cachalot caches the table, going by its lists of tables and of apps."""

    def listed(kind: str) -> set[str]:
        names = (
            getattr(django_settings, f"CACHALOT_{kind}_{what}", ()) for what in ("TABLES", "APPS")
        )
        return set().union(*names)

    our_names = {table, "django_actors"}
    if our_names & listed("UNCACHABLE"):
        return False
    only_cachable = listed("ONLY_CACHABLE")
    return not only_cachable or bool(our_names & only_cachable)


def _is_a_tenant_app() -> bool:
    """Whether django-tenants would create the library's tables in each tenant's schema."""
    types: dict[str, Any] = dict(getattr(django_settings, "TENANT_TYPES", {}))
    types.pop(getattr(django_settings, "PUBLIC_SCHEMA_NAME", "public"), None)
    lists = [
        getattr(django_settings, "TENANT_APPS", ()),
        *(kind["APPS"] for kind in types.values()),
    ]
    return any(app.partition(".")[0] == "django_actors" for listed in lists for app in listed)
