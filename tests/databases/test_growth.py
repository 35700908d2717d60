"""A batch of pruning reads only its own rows, however many rows are left to prune."""

from datetime import timedelta

import pytest

from django_actors.db import database
from django_actors.models import Message
from django_actors.operating.prune import BATCH, ExpiredRows
from tests.databases.reading import copy_row, rows_read
from tests.testapp.actors import Cart

pytestmark = [pytest.mark.django_db, pytest.mark.databases("postgres")]


def test_pruning():
    Cart.ref("c").add("tea")
    copy_row(Message, 30_000, request_id="gen_random_uuid()")
    expired = ExpiredRows(database(), Message, "completed", timedelta(0))
    assert rows_read(expired.delete_batch) < 5 * BATCH
    assert Message.objects.count() == 30_001 - BATCH
