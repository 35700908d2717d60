"""Other apps' settings that the checks refuse."""

import pytest
from django.apps import apps
from django.core import checks

pytestmark = pytest.mark.databases("sqlite")

EVERYTHING = {"*.*": {"ops": "all"}}
PUBLIC = {"public": {"APPS": ["django_actors"]}}


@pytest.mark.parametrize(
    ("app", "given", "named"),
    [
        ("cacheops", {"CACHEOPS": EVERYTHING}, "CACHEOPS"),
        ("cacheops", {"CACHEOPS": {"django_actors.Message": {"ops": "get"}}}, "CACHEOPS"),
        ("cacheops", {"CACHEOPS": {"*.*": {}}, "CACHEOPS_DEFAULTS": {"ops": "all"}}, "CACHEOPS"),
        ("cacheops", {"CACHEOPS": {"*.*": {}, "auth.*": {"ops": "all"}}}, None),
        ("cacheops", {"CACHEOPS": {**EVERYTHING, "django_actors.*": None}}, None),
        ("cacheops", {"CACHEOPS": EVERYTHING, "CACHEOPS_ENABLED": False}, None),
        ("cachalot", {}, "CACHALOT_UNCACHABLE_APPS"),
        ("cachalot", {"CACHALOT_UNCACHABLE_TABLES": ["django_actors_message"]}, "CACHALOT"),
        ("cachalot", {"CACHALOT_UNCACHABLE_APPS": ["django_actors"]}, None),
        ("cachalot", {"CACHALOT_ONLY_CACHABLE_APPS": ["auth"]}, None),
        ("django_tenants", {"TENANT_APPS": ["django_actors"]}, "SHARED_APPS"),
        ("django_tenants", {"TENANT_TYPES": {"shop": PUBLIC["public"]}}, "SHARED_APPS"),
        ("django_tenants", {"TENANT_TYPES": PUBLIC, "TENANT_APPS": ["shop"]}, None),
    ],
)
def test_the_setting_is_named(settings, monkeypatch, app, given, named):
    monkeypatch.setattr(apps, "is_installed", lambda name: name == app)
    for name, value in given.items():
        setattr(settings, name, value)

    errors = [str(e) for e in checks.run_checks(tags=["django_actors"]) if e.is_serious()]
    assert [named in error for error in errors] == ([True] if named else [])
