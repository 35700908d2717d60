import json

import pytest

from django_actors import outbox
from tests.context.actors import Recorder
from tests.faults.workers import finish

pytestmark = pytest.mark.django_db(transaction=True)

SENTRY = """
    import json, logging
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    class Printing(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                error = event["exception"]["values"][-1]
                last = error["stacktrace"]["frames"][-1]["function"]
                # One write, or another thread's log could come in between.
                print(f"\\nevent {json.dumps([error['type'], last])}\\n", end="")

    errors = LoggingIntegration(event_level=logging.ERROR)
    sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=Printing, integrations=[errors])
"""


def test_a_dead_message_and_a_dead_delivery_each_give_one_event_with_the_exception(spawn, settings):
    Recorder.ref("dead").look.using(max_attempts=2).enqueue(failures=2)
    Recorder.ref("recovers").look.enqueue(failures=1)
    Recorder.ref("rejects").refuse.enqueue()
    for payload in {"fatal": True}, {"failures": 2}, {"failures": 1}:
        outbox.enqueue("context.look", payload=payload)
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.context"]}
    child = spawn.worker_with_set_up(SENTRY, settings=apps, actors={"RETRY_BACKOFF": 0.001})
    finish()
    child.terminate()

    assert child.wait() == 0
    lines = [line for line in child.output.splitlines() if line.startswith("event ")]
    assert sorted(json.loads(line.removeprefix("event ")) for line in lines) == [
        ["NonRetryableError", "look"],
        ["ValueError", "look"],
        ["ValueError", "look"],
    ]
