"""What uvicorn serves while live queries are measured."""

from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from benchmarks.app.actors import Beacon
from django_actors.http import WatchView
from tests.harness import gauges

#: Enqueued beforehand, so that a waiting view has no queries of its own.
_messages = []


def enqueue(request, count):
    with transaction.atomic():
        _messages.extend(Beacon.ref(n).flash.using(run_after="1h").enqueue() for n in range(count))
    return HttpResponse()


async def wait(request, n):
    return HttpResponse(await _messages[n].await_(timeout="1h"))


urlpatterns = [
    path("", lambda request: HttpResponse("<!doctype html>")),
    path("watch/<actor_id>", WatchView.as_view(operation=Beacon.last, max_age="1h")),
    path("enqueue/<int:count>", enqueue),
    path("wait/<int:n>", wait),
    path("gauges/<name>", gauges.read),
]
