"""The routes of the site that real servers run."""

from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.urls import path

from django_actors.exceptions import ActorDestroyed
from django_actors.http import WatchView
from tests.harness import gauges
from tests.live.actors import Board

HTMX_PAGE = """<!doctype html>
<script src="/htmx/htmx-2.js"></script>
<script src="/htmx/ext/hx-sse-2.js"></script>
<div hx-ext="sse" sse-connect="/html/b" sse-swap="message"></div>
"""


def htmx_file(request, name):
    return serve(request, f"django_htmx/{name}", insecure=True)


async def wait(request, actor_id):
    message = await Board.ref(actor_id).write.using(run_after="1h").aenqueue("")
    try:
        return HttpResponse(await message.await_(timeout=600))
    except ActorDestroyed:
        return HttpResponse("destroyed")


def view(**options):
    return WatchView.as_view(**{"operation": Board.read, "max_age": 600, **options})


urlpatterns = [
    path("", lambda request: HttpResponse("<!doctype html>")),
    path("htmx", lambda request: HttpResponse(HTMX_PAGE)),
    path("htmx/<path:name>", htmx_file),
    path("json/<actor_id>", view()),
    path("html/<actor_id>", view(template_name="board.html")),
    path("public/<actor_id>", view(allow_anonymous=True)),
    path("for/1s/<actor_id>", view(max_age=1)),
    path("for/4s/<actor_id>", view(max_age=4)),
    path("wait/<actor_id>", wait),
    path("gauges/<name>", gauges.read),
]
