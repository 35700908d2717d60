"""A backend for `django.tasks`, and on Django 5.2 for the `django-tasks` package."""

from django_actors.tasks.backend import Backend
from django_actors.tasks.options import using

__all__ = ["Backend", "using"]
