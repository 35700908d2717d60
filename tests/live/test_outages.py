"""A stream from uvicorn stays open, and ends on the last result, whatever its database does."""

import pytest
from django.db import connection

from tests.deployments.test_pgbouncer import pooled  # noqa: F401
from tests.harness import databases
from tests.harness.children import Spawner
from tests.harness.proxy import Proxy
from tests.harness.server import HOST, Unavailable
from tests.harness.web import UVICORN, Site
from tests.live.actors import Board
from tests.live.conftest import SITE

pytestmark = [pytest.mark.databases("postgres", "mariadb", "mysql"), pytest.mark.slow]

board = Board.ref("b")
COME_BACK = (200, "retry: 2000\n\n")

WRITE = """
import sys
from tests.live.actors import Board
Board.ref("b").write(sys.argv[1])
"""


@pytest.fixture
def own_server(database_name):
    try:
        server = databases.SERVERS[database_name]()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with server:
        yield server


@pytest.mark.timeout(180)
def test_a_stream_outlives_a_restart_of_the_database(own_server, forker):
    with Spawner(own_server.url, quick=True, forker=forker) as spawn:
        assert spawn("migrate", "django_actors").wait(120) == 0
        with Site(spawn.python(UVICORN, settings=SITE)) as site:
            stream = site.get("/public/b")
            assert stream.result() == ""
            own_server.stop()
            newcomer = site.get("/public/b")
            assert (newcomer.status(), newcomer.rest()) == COME_BACK
            own_server.start()
            assert spawn.python(WRITE, "afterwards", settings=SITE).wait() == 0
            assert stream.result() == "afterwards"


def test_streams_catch_up_with_what_was_committed_while_their_process_was_cut_off(serve):
    with Proxy(connection.settings_dict["HOST"], connection.settings_dict["PORT"]) as proxy:
        site = serve(database={"HOST": HOST, "PORT": proxy.port})
        streams = [site.get("/json/b") for _ in range(10)]
        assert {stream.result() for stream in streams} == {""}
        with proxy.refusing():
            board.write("missed")
            board.write("last")
            newcomer = site.get("/json/b")
            assert (newcomer.status(), newcomer.rest()) == COME_BACK
        assert {stream.result() for stream in streams} == {"last"}

        proxy.cut_reply_to(rb"SELECT state, ")
        board.write("cut off while it looks")
        assert {stream.result() for stream in streams} == {"cut off while it looks"}
        assert proxy.replies_cut == 1


@pytest.mark.databases("postgres")
def test_behind_pgbouncer_streams_never_go_back_and_end_on_the_last_result(serve, pooled):  # noqa: F811
    site = serve(database=pooled, actors={"POLL_INTERVAL": 0.02})
    streams = [site.get("/json/b") for _ in range(10)]
    assert {stream.result() for stream in streams} == {""}
    for n in range(50):
        board.write(f"{n:02}")
    for stream in streams:
        seen = list(iter(stream.result, "49"))
        assert seen == sorted(set(seen))
    assert "Traceback" not in site.child.output
