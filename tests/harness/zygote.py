"""The process behind `Forker`: it imports libraries once, and then forks on request.

It has no settings, and imports nothing of django_actors. Each child does that for itself.
"""

import gc
import importlib
import json
import os
import socket
import sys
import time

# What most children import. A test checks that start-up loads neither urllib3 nor smtplib.
LIBRARIES = [
    "django.contrib.admin",
    "django.contrib.admin.views.main",
    "django.contrib.auth.password_validation",
    "django.contrib.staticfiles.checks",
    "django.core.management.commands.migrate",
    "django.template.defaulttags",
    "django.views.debug",
    "importlib.metadata",
    "pydantic.dataclasses",
    "pydantic.fields",
    "pydantic.main",
    "pydantic.type_adapter",
    "pydantic.types",
]


def serve():
    """Returns only in a child, with the code that it is to run."""
    descriptor, *more_libraries = sys.argv[1:]
    gc.disable()
    for name in [*LIBRARIES, *more_libraries]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(descriptor)) as channel, channel.makefile("rb") as requests:
        for line in requests:
            number, verb, details = json.loads(line)
            if verb == "poll":
                answer = _exit_code(details)
            elif not (answer := os.fork()):
                return _become(**details)
            channel.sendall(f"{json.dumps([number, answer])}\n".encode())
    sys.exit()


def _exit_code(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _become(source, arguments, log, variables):
    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    sys.argv[:] = ["-c", *arguments]
    sys.orig_argv[:] = [sys.executable, "-c", source, *arguments]
    return compile(source, "<string>", "exec")
