import pytest

from django_actors.registry import actor_types, channels
from tests.operating.conftest import command  # noqa: F401
from tests.secrets import actors
from tests.secrets.rows import OLD

# Other tests run the system checks, and have no key.
_TYPES = {"secrets.Safe": actor_types.pop("secrets.Safe")}
_CHANNELS = {name: channels.pop(name) for name in ("secrets.login", "secrets.issue")}


@pytest.fixture
def keys(actors_settings):
    """`keys(NEW, OLD)` sets them. A test starts with `OLD`."""
    return lambda *keys: actors_settings(ENCRYPTION_KEYS=list(keys))


@pytest.fixture(autouse=True)
def _declared(keys):
    before = [(registry, dict(registry)) for registry in (actor_types, channels)]
    actor_types.update(_TYPES)
    channels.update(_CHANNELS)
    actors.seen.clear()
    keys(OLD)
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)
