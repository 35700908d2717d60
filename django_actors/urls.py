"""The lookup routes, for `path("actors/", include("django_actors.urls"))`."""

from django.urls import path

from django_actors.http import LookupView

__all__ = ["app_name", "urlpatterns"]

app_name = "django_actors"
urlpatterns = [
    path("messages/", LookupView.as_view(), name="message-by-key"),
    # Not <uuid:>, which takes one spelling and would give the others a 404 of another kind.
    path("messages/<request_id>/", LookupView.as_view(), name="message"),
]
