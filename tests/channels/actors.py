"""Loaded by spawned workers only."""

import json
import os

from django_actors import outbox
from django_actors.channels import configure
from tests.channels.receivers import SECRET

configure("webhook", timeout=float(os.environ["WEBHOOK_TIMEOUT"]), backoff="1h")


def endpoint(delivery):
    url = json.loads(os.environ["WEBHOOK_URLS"])[delivery.recipient]
    return outbox.Endpoint(url, SECRET, {"X-Token": "hush-header"})
