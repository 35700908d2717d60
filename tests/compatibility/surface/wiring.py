"""What Django finds by name: commands, routes, permissions and templates."""

import re
from pathlib import Path

from django.apps import apps
from django.contrib.auth import get_permission_codename
from django.core.management import BaseCommand, get_commands, load_command_class

from django_actors import urls


def describe():
    return dict([*commands(), *routes(), *permissions(), *templates()])


def commands():
    djangos = {flag for action in _actions(BaseCommand()) for flag in action.option_strings}
    for name in sorted(name for name, app in get_commands().items() if app == "django_actors"):
        actions = _actions(load_command_class("django_actors", name))
        positional = [action for action in actions if not action.option_strings]
        labelled = [(f"argument {number}", action) for number, action in enumerate(positional, 1)]
        labelled += [(f, each) for each in actions for f in each.option_strings if f not in djangos]
        # Python 3.11 calls an argument required even if it takes any number of values.
        required = [label for label, each in labelled if each.required and each.nargs != "*"]
        yield f"command {name}", {"requires": required}
        for label, action in labelled:
            yield f"command {name} {label}", _argument(action)


def _actions(command):
    return command.create_parser("manage.py", "command")._actions


def _argument(action):
    takes = {0: ["no value"], None: ["a value"], "?": ["no value", "a value"]}
    takes |= {"+": ["a value", "several"], "*": ["no value", "a value", "several"]}
    repeats = ["repeats"] if type(action).__name__ in ("_AppendAction", "_ExtendAction") else []
    return {"includes": [*takes[action.nargs], *repeats, *(action.choices or ())]}


def routes():
    for route in urls.urlpatterns:
        without_converters = re.sub(r"<\w+:", "<", str(route.pattern))
        yield f"route {urls.app_name}:{route.name}", {"value": without_converters}


def permissions():
    for model in apps.get_app_config("django_actors").get_models():
        meta = model._meta
        usual = [get_permission_codename(action, meta) for action in meta.default_permissions]
        for codename in [*usual, *dict(meta.permissions)]:
            # A grant is stored against the model as well as the name.
            yield f"permission {codename}", {"value": meta.label}


def templates():
    folder = Path(apps.get_app_config("django_actors").path) / "templates"
    for path in sorted(folder.glob("django_actors/email/*")):
        yield f"template {path.relative_to(folder).as_posix()}", {}
