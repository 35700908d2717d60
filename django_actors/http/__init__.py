"""Views that send an operation over HTTP, and find its outcome again."""

from django_actors.http.lookup import LookupView
from django_actors.http.operation import OperationView

__all__ = ["LookupView", "OperationView"]
