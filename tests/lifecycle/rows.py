"""Stored rows in bulk, as months of use would have left them."""

from datetime import timedelta
from uuid import uuid4

from django.utils import timezone

from django_actors.models import Delivery, Instance, Message

ADA = {"name": "Ada Lovelace", "cents": 150}


def old_profiles(ids, state=ADA, version=1):
    now = timezone.now()
    Instance.objects.bulk_create(
        Instance(
            actor_type="LifecycleProfile",
            actor_id=str(id_),
            state=state,
            state_version=version,
            created_at=now,
            updated_at=now,
        )
        for id_ in ids
    )


def stored(actor_id):
    return Instance.objects.values_list("state_version", "state").get(actor_id=actor_id)


def finished_messages(count, days_ago, status="completed"):
    then = timezone.now() - timedelta(days=days_ago)
    Message.objects.bulk_create(
        Message(
            request_id=uuid4(),
            actor_type="LifecycleAlarm",
            actor_id=str(number % 100),
            operation="ring",
            arguments={"label": "ring"},
            status=status,
            created_at=then,
            finished_at=then + timedelta(microseconds=number),
        )
        for number in range(count)
    )


def finished_deliveries(count, days_ago, status="success"):
    then = timezone.now() - timedelta(days=days_ago)
    Delivery.objects.bulk_create(
        Delivery(
            delivery_id=uuid4(),
            channel="echo",
            payload={},
            status=status,
            created_at=then,
            finished_at=then,
        )
        for _ in range(count)
    )
