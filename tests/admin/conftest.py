import pytest
from django.contrib.auth.models import Permission
from django.test import Client

from tests.harness.browser import browser_page  # noqa: F401
from tests.operating.outbox import provider, tasks  # noqa: F401


@pytest.fixture
def staff(db, django_user_model):
    """`staff("view_message")` is a client, logged in as staff with just those permissions."""

    def log_in(*codenames):
        name = f"staff{django_user_model.objects.count()}"
        user = django_user_model.objects.create(username=name, is_staff=True)
        permissions = Permission.objects.filter(
            content_type__app_label="django_actors", codename__in=codenames
        )
        assert len(permissions) == len(codenames)
        user.user_permissions.set(permissions)
        client = Client()
        client.force_login(user)
        return client

    return log_in
