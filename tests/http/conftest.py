import json

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client


class Caller:
    """One way to make requests, whether they go through the WSGI or the ASGI handler."""

    def __init__(self, client, user):
        self.client = client
        self.user = user
        if user:
            client.force_login(user)

    def request(self, method, url, **options):
        send = getattr(self.client, method)

        async def through_asgi():
            return await send(url, **options)

        if isinstance(self.client, AsyncClient):
            return async_to_sync(through_asgi)()
        return send(url, **options)

    def get(self, url, headers=None, **query):
        return self.request("get", url, query_params=query, headers=headers)

    def post(self, url, body=b"", *, key=None, content_type="application/json", **headers):
        if key is not None:
            headers["Idempotency-Key"] = key
        data = body if isinstance(body, bytes | str) else json.dumps(body)
        # Unlike post(), generic() sends bytes as they are, whatever charset is named.
        return self.request(
            "generic", "POST", path=url, data=data, content_type=content_type, headers=headers
        )


@pytest.fixture(params=[Client, AsyncClient], ids=["wsgi", "asgi"])
def new_caller(request, db, settings, django_user_model):
    """`new_caller("name")` is logged in, and `new_caller()` is anonymous."""
    settings.ROOT_URLCONF = "tests.http.urls"

    def build(name=None, **options):
        user = name and django_user_model.objects.create_user(name, password="secret")
        return Caller(request.param(**options), user)

    return build


@pytest.fixture
def caller(new_caller):
    return new_caller("buyer")


@pytest.fixture
def only_buyer(actors_settings):
    def hook(request):
        return str(request.context) == "buyer"

    actors_settings(AUTHORIZE_MESSAGE=hook, AUTHORIZE_QUERY=hook)
