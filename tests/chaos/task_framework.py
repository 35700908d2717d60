"""Django's tasks framework, which on Django 5.2 is the package `django-tasks`."""

import django

if django.VERSION >= (6, 0):
    from django.tasks import signals, task
else:
    from django_tasks import signals, task

__all__ = ["signals", "task"]
