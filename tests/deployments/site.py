"""The views of a small site, and requests to it through Django's real handlers."""

import asyncio

from asgiref.testing import ApplicationCommunicator
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import path

from tests.deployments.actors import Diary


def write(request, diary, entry):
    count = Diary.ref(diary).write.using(timeout=60)(entry)
    if entry == "doomed":
        Diary.ref(diary).write.enqueue("doomed too")
        raise ValueError("The view failed after it had sent.")
    return HttpResponse(str(count))


async def awrite(request, diary, entry):
    await Diary.ref(diary).write.aenqueue(f"before {entry}")
    return HttpResponse(str(await Diary.ref(diary).write.using(timeout=60).acall(entry)))


urlpatterns = [path("sync/<diary>/<entry>", write), path("async/<diary>/<entry>", awrite)]


def wsgi_get(url):
    """Unlike the test client, this lets Django close or keep the connection afterwards."""
    response = WSGIHandler()(RequestFactory().get(url).environ, lambda *arguments: None)
    response.close()
    return response.status_code, response.content


def asgi_get_all(urls):
    async def get(url):
        scope = {"type": "http", "method": "GET", "path": url, "headers": []}
        exchange = ApplicationCommunicator(ASGIHandler(), scope)
        await exchange.send_input({"type": "http.request"})
        start, body = [await exchange.receive_output(90) for _ in range(2)]
        await exchange.wait(90)
        return start["status"], body["body"]

    async def get_all():
        return await asyncio.gather(*map(get, urls))

    return asyncio.run(get_all())
