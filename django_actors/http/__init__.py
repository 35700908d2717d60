"""Views that send an operation over HTTP, find its outcome again, and stream a live query."""

from django_actors.http.lookup import LookupView
from django_actors.http.operation import OperationView
from django_actors.http.watch import WatchView

__all__ = ["LookupView", "OperationView", "WatchView"]
