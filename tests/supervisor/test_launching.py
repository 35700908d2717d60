"""However `actors_worker` is started, its child processes load the same project."""

import sys

import pytest

from django_actors import outbox
from django_actors.models import Delivery
from tests.supervisor.project import MANAGE, SETTINGS

pytestmark = pytest.mark.databases("sqlite")

BURST = "actors_worker", "--burst"
CHANNEL = """
import builtins, os, sys, psutil
from django_actors import outbox

@outbox.channel("shop.describe", executor="process")
def describe(delivery):
    return {
        "ancestors": [process.pid for process in psutil.Process().parents()],
        "folder": os.getcwd(),
        "set_up": getattr(builtins, "SET_UP", False),
        "optimize": sys.flags.optimize,
        "unbuffered": sys.stdout.write_through,
        "python_path": os.environ.get("PYTHONPATH"),
    }
"""
WITH_SET_UP = f"import builtins; builtins.SET_UP = True\n{MANAGE}\nprint('after the command')"


@pytest.fixture
def run(project):
    """Runs a command to its end, and returns what a send found in the process that it ran in."""
    project.write("shop/actors.py", CHANNEL)
    # Only the project knows the channel that this row is moved to.
    outbox.enqueue("echo")
    Delivery.objects.update(channel="shop.describe")

    def run(*command, **options):
        supervisor = project.run(*command, **options)
        assert supervisor.wait() == 0
        found = Delivery.objects.get(status="success").result
        assert found["ancestors"].index(supervisor.pid) == 1
        return found | {"output": supervisor.output}

    return run


def test_children_get_the_set_up_of_manage_py_and_the_interpreters_options(project, run):
    project.write("manage.py", WITH_SET_UP)
    found = run(sys.executable, "-uO", "manage.py", *BURST)
    assert (found["set_up"], found["optimize"], found["unbuffered"]) == (True, 1, True)
    assert found["output"].count("after the command") == 1


def test_children_get_a_wrapper_that_removes_itself_from_pythonpath(project, run):
    """That is how `opentelemetry-instrument` gets into a process."""
    code = "import builtins, os; builtins.SET_UP = True; del os.environ['PYTHONPATH']"
    project.write("wrapper/sitecustomize.py", code)
    wrapper = f"PYTHONPATH={project.folder / 'wrapper'}"
    assert run("env", wrapper, sys.executable, "manage.py", *BURST)["set_up"] is True


def test_a_relative_manage_py_is_found_though_the_settings_change_folder(project, run):
    project.write("manage.py", WITH_SET_UP)
    project.write("shop/settings.py", f"{SETTINGS}\nimport os; os.chdir('site/shop')")
    found = run(sys.executable, "site/manage.py", *BURST, cwd=project.folder.parent)
    assert (found["set_up"], found["folder"]) == (True, str(project.folder / "shop"))
    assert (found["optimize"], found["unbuffered"]) == (0, False)


def test_django_admin_passes_on_settings_and_pythonpath(project, run):
    # This is what pip writes for the command, which a test environment may not have on its PATH.
    project.write(
        "bin/django-admin",
        """
        import sys
        from django.core.management import execute_from_command_line
        sys.exit(execute_from_command_line())
        """,
    )
    program, options = project.folder / "bin/django-admin", ["--settings", "shop.settings"]
    run(sys.executable, program, *BURST, *options, "--pythonpath=site", cwd=project.folder.parent)


def test_python_m_django_takes_the_settings_from_the_environment(run):
    run(sys.executable, "-m", "django", *BURST, env={"DJANGO_SETTINGS_MODULE": "shop.settings"})


@pytest.mark.parametrize(
    "call",
    [
        f"execute_from_command_line(['manage.py', *{BURST}])",
        f"sys.argv += {BURST}; execute_from_command_line()",
    ],
    ids=["own-list", "changed-sys-argv"],
)
def test_a_script_that_builds_the_command_line_is_not_run_again(project, run, call):
    project.write(
        "bin/launch.py",
        f"""
        import os, sys
        from django.core.management import execute_from_command_line
        print("preparing")
        sys.path.append({str(project.folder)!r})
        os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
        os.environ["PYTHONPATH"] = "/unchanged"
        {call}
        """,
    )
    found = run(sys.executable, project.folder / "bin/launch.py", cwd="/")
    assert found["output"].count("preparing") == 1
    assert found["python_path"] == "/unchanged"


def one_file_project(settings, arguments):
    database = {key: str(settings.DATABASES["default"][key]) for key in ("ENGINE", "NAME")}
    return f"""
import sys, django
from django.conf import settings
from django.core.management import execute_from_command_line
settings.configure(DATABASES={ {"default": database} }, INSTALLED_APPS=["django_actors"])
django.setup()
{CHANNEL}
execute_from_command_line({arguments})
"""


def test_a_project_in_one_file_has_child_processes(project, run, settings):
    project.write("app.py", one_file_project(settings, "sys.argv"))
    run(sys.executable, "app.py", *BURST)


@pytest.mark.usefixtures("run")
def test_a_project_in_one_file_that_builds_the_command_line_works_in_one_process(project, settings):
    project.write("app.py", one_file_project(settings, ["app.py", *BURST]))
    command = project.run(sys.executable, "app.py")
    assert command.wait() == 0
    assert "no child processes in a script that has no settings module" in command.output
    assert command.pid not in Delivery.objects.get(status="success").result["ancestors"]
