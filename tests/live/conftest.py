from contextlib import ExitStack

import pytest
from django.conf import settings

from tests.harness.browser import browser_page  # noqa: F401
from tests.harness.web import UVICORN, Site

_TEMPLATES = {"board.html": "<pre>{{ user }}: {{ result }}</pre>"}
SITE = {
    "ROOT_URLCONF": "tests.live.site",
    "INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.live"],
    "MIDDLEWARE": ["django.middleware.gzip.GZipMiddleware", *settings.MIDDLEWARE],
    "TEMPLATES": [
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "OPTIONS": {
                "loaders": [("django.template.loaders.locmem.Loader", _TEMPLATES)],
                "context_processors": ["django.contrib.auth.context_processors.auth"],
            },
        }
    ],
}


@pytest.fixture(autouse=True)
def quick_polls(actors_settings):
    actors_settings(POLL_INTERVAL=0.04)


@pytest.fixture
def serve(spawn, admin_client):
    """Starts a server on `tests.live.site`, whose requests carry `admin_client`'s login."""
    with ExitStack() as sites:

        def start(server=UVICORN, *, apps=(), **overrides):
            chosen = SITE | {"INSTALLED_APPS": [*SITE["INSTALLED_APPS"], *apps]}
            site = sites.enter_context(Site(spawn.python(server, settings=chosen, **overrides)))
            site.headers["Cookie"] = f"sessionid={admin_client.session.session_key}"
            return site

        yield start
