"""What open streams and waits cost one uvicorn process, and how soon a commit reaches a client."""

import math
import random
import re
import resource
import selectors
import shutil
import time
from contextlib import contextmanager
from statistics import median

from django.db import transaction

from benchmarks import tables
from benchmarks.app.actors import Beacon
from benchmarks.catalogue import SETTINGS
from benchmarks.figures import Figure
from benchmarks.stage import expect
from tests.harness import browser
from tests.harness.concurrency import race
from tests.harness.web import PATIENCE, UVICORN, Site

_LOGINS = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
_SITE = {
    "INSTALLED_APPS": [*_LOGINS, *SETTINGS["INSTALLED_APPS"]],
    "ROOT_URLCONF": "benchmarks.app.site",
}
_LOG_IN = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
client = Client()
client.force_login(User.objects.get_or_create(username="watcher")[0])
print(f"sessionid={client.session.session_key}")
"""
_LISTEN = """cookie => new Promise((opened) => {
    document.cookie = cookie;
    window.hear = opened;
    new EventSource("/watch/browser").onmessage = (e) => hear([+e.data, Date.now() / 1000]);
})"""
_EXPECT_EVENT = f"""() => {{
    window.heard = new Promise((resolve, reject) => {{
        window.hear = resolve;
        setTimeout(reject, {1000 * PATIENCE}, "No event came.");
    }});
}}"""


def live(stage):
    count = stage.sized(1000, least=20)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, most_files))
    with stage.python(_LOG_IN, settings=_SITE) as child:
        child.wait_for_output("sessionid=", timeout=120)
        cookie = re.search(r"sessionid=\w+", child.output)[0]
    figures = []
    for measure in _an_actor_each, _one_actor, _waits:
        tables.empty(tables.OURS)
        with _serving(stage, cookie) as site:
            figures += measure(stage, site, count)
    return figures


@contextmanager
def _serving(stage, cookie):
    with stage.python(UVICORN, settings=_SITE) as child, Site(child) as site:
        site.headers["Cookie"] = cookie
        yield site
        expect("The server has logged an error", "Traceback" in child.output, False)


def _an_actor_each(stage, site, count):
    with transaction.atomic():
        for n in range(count):
            Beacon.ref(n).flash()
    tables.analyze(tables.OURS)
    # The first request imports what all others use.
    with site.get("/watch/first") as first:
        first.result()
    empty, streams = site.gauge("memory"), [site.get(f"/watch/{n}") for n in range(count)]
    expect("Each actor exists", all(stream.result() for stream in streams), True)
    memory = (site.gauge("memory") - empty) / count / 1000

    def to_a_client():
        n = random.randrange(count)
        return _arrivals([streams[n]], Beacon.ref(n).flash())

    commits = stage.sized(20, least=3)
    figures = [
        Figure("streams: memory for each", "kB", items=count, values=[memory]),
        _idle_queries(stage, site, "streams: idle queries", count, at_most=5),
        *_delays(stage, "an actor each, commit to client", count, commits, to_a_client),
        *_in_a_browser(stage, site, count, commits),
    ]
    expect("The streams are still open", site.gauge("subscriptions") >= count, True)
    most = [site.gauge("most_connections")]
    return [Figure("streams: most connections", "", items=count, at_most=5, values=most), *figures]


def _in_a_browser(stage, site, count, commits):
    program = next(filter(None, map(shutil.which, browser.PROGRAMS)), None)
    if not program:
        print("\nSkipped the delay in a browser: Chromium is not on PATH.")
        return []
    with browser.open_page(program, site.url) as page:
        page.goto("/")
        page.evaluate(_LISTEN, site.headers["Cookie"])

        def to_the_page():
            page.evaluate(_EXPECT_EVENT)
            # Playwright has an event loop in this thread, where Django would refuse a query.
            [flashed_at] = race(Beacon.ref("browser").flash)
            result, heard_at = page.evaluate("heard")
            expect("The page's result", result, flashed_at)
            return [heard_at - flashed_at]

        target = 50 if stage.name == "postgres" else None
        work = "an actor each, commit to browser"
        return _delays(stage, work, count, commits, to_the_page, at_most=target)


def _one_actor(stage, site, count):
    streams, beacon = [site.get("/watch/all") for _ in range(count)], Beacon.ref("all")
    expect("The first results", {stream.result() for stream in streams}, {0})
    work = "one actor for all, commit to client"
    return _delays(stage, work, count, 2, lambda: _arrivals(streams, beacon.flash()))


def _waits(stage, site, count):
    expect("The enqueues' status", site.get(f"/enqueue/{count}").status(), 200)
    for n in range(count):
        site.get(f"/wait/{n}")
    site.wait_for(subscriptions=count)
    held = Figure("waiting `await_` calls: connections", "", items=count)
    for _ in range(stage.repeats):
        held.values.append(site.gauge("connections"))
    queries = _idle_queries(stage, site, "waiting `await_` calls: queries", count)
    site.close()
    site.wait_for(subscriptions=0)
    return [held, queries]


def _idle_queries(stage, site, work, count, at_most=None):
    figure = Figure(work, "a second", items=count, at_most=at_most)
    for _ in range(stage.repeats):
        before, began = site.gauge("statements"), time.monotonic()
        time.sleep(2)
        statements = site.gauge("statements") - before
        expect("Some queries were seen", statements > 0, True)
        figure.values.append(statements / (time.monotonic() - began))
    return figure


def _delays(stage, work, count, commits, commit, at_most=None):
    """`commit` gives the seconds after which each of its watchers had the result."""
    middle = Figure(f"{work}: median", "ms", items=count, at_most=at_most)
    p95 = Figure(f"{work}: p95", "ms", items=count)
    for _ in range(stage.repeats):
        delays = []
        for _ in range(commits):
            # So that commits fall anywhere between two polls.
            time.sleep(random.uniform(0.06, 0.32))
            delays += commit()
        middle.values.append(1000 * median(delays))
        p95.values.append(1000 * sorted(delays)[math.ceil(0.95 * len(delays)) - 1])
    return [middle, p95]


def _arrivals(streams, flashed_at):
    delays = []
    with selectors.DefaultSelector() as waiting:
        for stream in streams:
            waiting.register(stream, selectors.EVENT_READ)
        while waiting.get_map():
            ready = waiting.select(PATIENCE)
            expect("An event came", bool(ready), True)
            for key, _ in ready:
                expect("A client's result", key.fileobj.result(), flashed_at)
                delays.append(time.time() - flashed_at)
                waiting.unregister(key.fileobj)
    return delays
