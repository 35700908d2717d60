from django.contrib import admin
from django.urls import include, path

from django_actors.http import OperationView, WatchView
from tests.secrets.actors import Safe

urlpatterns = [
    path("<actor_id>/put", OperationView.as_view(operation=Safe.put)),
    path("<actor_id>/add", OperationView.as_view(operation=Safe.add)),
    path("<actor_id>/jot", OperationView.as_view(operation=Safe.jot)),
    path("<actor_id>/get", WatchView.as_view(operation=Safe.get)),
    path("actors/", include("django_actors.urls")),
    path("admin/", admin.site.urls),
]
