"""The hardware and the versions that a figure was measured on."""

import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
from django.db import connection

DRIVERS = {"postgresql": ["psycopg"], "mysql": ["mysqlclient"], "sqlite": []}


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    disk = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    return (
        f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, data on {disk}"
    )


def versions(peer_packages):
    server = ".".join(map(str, connection.get_database_version()))
    packages = ["Django", "django-actors", *DRIVERS[connection.vendor], *peer_packages]
    return [
        f"Python {platform.python_version()}",
        f"{connection.display_name} {server}",
        *(f"{package} {version(package)}" for package in packages),
    ]
