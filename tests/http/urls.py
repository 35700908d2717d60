import re

from django.urls import include, path

from django_actors.http import LookupView, OperationView
from tests.harness.workspace import PROJECT_ROOT
from tests.http.actors import Till
from tests.testapp.actors import Cart, Journal


class Own(OperationView):
    operation = Till.own

    def get_arguments(self):
        return {**super().get_arguments(), "owner": self.request.user.pk}

    def get_actor_id(self):
        return f"till of {self.request.user}"

    def get_idempotency_key(self):
        return self.request.GET.get("key")


class ByToken(OperationView):
    operation = Cart.add
    allow_anonymous = True

    def get_authorization_context(self):
        return self.request.headers.get("X-Token")


def route(text, operation, **options):
    return path(text, OperationView.as_view(operation=operation, **options))


def recipe_from_the_manual():
    page = (PROJECT_ROOT / "docs/how-to/http.md").read_text()
    section = page.partition("## Django REST framework")[2]
    names = {"Cart": Cart}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), names)
    return names["urlpatterns"]


urlpatterns = [
    route("carts/<path:actor_id>/add", Cart.add),
    route("carts/<actor_id>/charge", Cart.charge),
    route("carts/<actor_id>/count", Cart.count),
    route("carts/<actor_id>/keyed", Cart.add, require_key=True),
    route("carts/<actor_id>/open", Cart.add, allow_anonymous=True),
    route("carts/<actor_id>/unlinked", Cart.add, lookup_url_name="not-included"),
    route("carts/idless", Cart.add),
    route("journals/<actor_id>/write", Journal.write.using(timeout=0.05)),
    route("journals/<actor_id>/patient", Journal.write),
    route("journals/<actor_id>/fail", Journal.fail),
    route("tills/<actor_id>/ring", Till.ring),
    route("tills/<actor_id>/echo", Till.echo),
    path("own", Own.as_view()),
    path("carts/<actor_id>/token", ByToken.as_view()),
    path("actors/", include("django_actors.urls")),
    path("open/<request_id>/", LookupView.as_view(allow_anonymous=True)),
    *recipe_from_the_manual(),
]
