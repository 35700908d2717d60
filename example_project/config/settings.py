"""Settings for trying the shop on your own machine. They are not fit for a public server."""

import os
from pathlib import Path

import django
from django.conf import global_settings

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = "django-insecure-for-the-example-shop-only"
DEBUG = True

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_actors",
    "shop",
    "payments",
    "demo",
]

DJANGO_ACTORS = {
    "AUTHORIZE_MESSAGE": "shop.policies.is_the_buyer",
    "AUTHORIZE_QUERY": "shop.policies.is_the_buyer",
}
TASKS = {
    "default": {
        "BACKEND": "django_actors.tasks.Backend",
        "QUEUES": ["default", "tickets"],
        "OPTIONS": {
            "queues": {
                # Each task runs in a child process, which is killed if it passes either limit.
                "tickets": {
                    "concurrency": 2,
                    "timeout": "1m",
                    "max_memory": "512MiB",
                    "max_attempts": 3,
                }
            }
        },
    }
}

# Where the links in mail lead.
SHOP_URL = os.environ.get("SHOP_URL", "http://127.0.0.1:8000")
# The pixels of a ticket's pattern, across each unit of the ticket's width.
TICKET_RESOLUTION = 2.0

DATABASE_FILE = Path(os.environ.get("SHOP_DATABASE", BASE_DIR / "db.sqlite3"))
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATABASE_FILE,
        # With these, the site and a worker wait for each other instead of failing as "locked".
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

STORAGES = {
    **global_settings.STORAGES,
    # A task may run twice, and then writes the same file again.
    "tickets": {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"location": DATABASE_FILE.parent / "tickets", "allow_overwrite": True},
    },
}

# Mail is printed by the worker that sends it.
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
else:
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
DEFAULT_FROM_EMAIL = "tickets@example.com"

TIME_ZONE = "Europe/Berlin"
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "shows"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
