"""The chat how-to's code, word for word, in a new project."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.docs.pages import blocks
from tests.docs.reader import Reader
from tests.harness.browser import find_browser, open_page
from tests.harness.children import Child
from tests.harness.workspace import PROJECT_ROOT, Workspace

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(240)]

PAGE = blocks("docs/how-to/chat.md")
PATIENCE = {"timeout": 30_000}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("chat") / "project")
    reader.env["PYTHONPATH"] = str(PROJECT_ROOT)
    reader.follow([b for b in blocks("docs/tutorial.md") if b.section == "Start a project"])
    reader.follow([block for block in PAGE if block.language not in ("html", "sh")])
    [html] = [block.text for block in PAGE if block.language == "html"]
    template = reader.folder / re.match(r"<!-- (\S+) -->", html)[1]
    template.parent.mkdir()
    template.write_text(html)
    return reader


def test_the_chat_keeps_the_promises_in_its_table(reader):
    shutil.copy(Path(__file__).with_name("chat_promises.py"), reader.folder / "shop/tests.py")
    assert re.search(r"Ran [1-9]\d* tests", reader.run("python manage.py test"))


def test_an_answer_grows_on_the_page_and_stop_ends_the_model_call(reader):
    program = find_browser()
    reader.run(
        "DJANGO_SUPERUSER_PASSWORD=secret python manage.py createsuperuser --no-input "
        "--username ada --email ada@example.com"
    )
    [commands] = [block.text.splitlines() for block in PAGE if block.language == "sh"]
    with Workspace("chat") as workspace:

        def start(command, name):
            log = workspace.path / name
            process = workspace.launch(shlex.split(command), log, cwd=reader.folder, env=reader.env)
            return Child(process, log, workspace)

        server, worker = start(f"{commands[0]} --port 0", "server"), start(commands[1], "worker")
        server.wait_for_output("to quit")
        with open_page(program, re.search(r"http://[\d.:]+", server.output)[0]) as page:
            errors = []
            page.on("pageerror", errors.append)
            log, stop = page.get_by_role("log"), page.get_by_role("button", name="Stop")

            def ask(question):
                page.get_by_label("Question").fill(question)
                page.get_by_role("button", name="Ask").click()

            page.goto("/chat/")
            page.get_by_label("Username").fill("ada")
            page.get_by_label("Password").fill("secret")
            page.get_by_role("button", name="Log in").click()

            ask("a " * 500)
            expect(log).to_contain_text(re.compile(r"You said: (a )+\[writing\]"), **PATIENCE)
            page.reload()
            ask("too soon")
            expect(page.get_by_role("alert")).to_contain_text("Wait for the answer", **PATIENCE)
            stop.click()
            expect(log).to_contain_text(re.compile(r"You said: (a )+\[stopped\]"), **PATIENCE)

            ask("<b>hello</b>")
            expect(log).to_contain_text("You said: <b>hello</b> [done]", **PATIENCE)
            expect(stop).to_be_hidden()
            assert not errors
        ended = (
            "from django_actors import outbox; from django_actors.models import Delivery;"
            "sent = Delivery.objects.order_by('pk');"
            "print([outbox.wait(d.delivery_id, 30).status.value for d in sent])"
        )
        assert "['suppressed', 'success']" in reader.run(f'python manage.py shell -c "{ended}"')
        assert "Traceback" not in server.output + worker.output
