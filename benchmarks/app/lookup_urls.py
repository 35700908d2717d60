"""The route that the `Location` of a 202 names."""

from django.urls import path

from django_actors.http import LookupView

urlpatterns = [path("messages/<request_id>/", LookupView.as_view(), name="message")]
