"""The routes with which an HTTP client looks up a message, by request id or idempotency key.

A project includes them with `path("actors/", include("django_actors.urls"))`.
"""

from django.urls import path

from django_actors.http import LookupView

__all__ = ["app_name", "urlpatterns"]

app_name = "django_actors"
urlpatterns = [
    path("messages/", LookupView.as_view(), name="message-by-key"),
    # The converter <uuid:> accepts only lower case with dashes. Any other spelling would get
    # Django's own 404 page, and not the view's answer.
    path("messages/<request_id>/", LookupView.as_view(), name="message"),
]
