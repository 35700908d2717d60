from datetime import timedelta

import pytest
from django.core.management import call_command

from django_actors import outbox
from django_actors.models import Delivery

pytestmark = pytest.mark.django_db


def claim():
    return Delivery.objects.claim_digest(node_id="a", ttl=timedelta(minutes=1))


@pytest.mark.parametrize(
    ("others", "same_id"), [(outbox.Success(), False), (outbox.Dead("no"), True)]
)
def test_a_retried_row_keeps_its_digest_id_unless_the_digest_went_without_it(others, same_id):
    for number in 1, 2:
        outbox.enqueue("echo", payload=number, digest_key="daily")
    first, second = claim()
    outbox.ack_many([(first, outbox.Dead("no")), (second, others)])
    call_command("actors_retry", str(first.delivery_id))
    assert (claim()[0].digest_id == first.digest_id) is same_id
