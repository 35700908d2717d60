"""The chaos run's own tables. Their rows commit or roll back together with the library's work."""

from django.db import models


class Entry(models.Model):
    """A row that an account's turn writes. Nothing is unique, so that a turn done twice shows."""

    account = models.CharField(max_length=16)
    #: The turn's number among its account's turns.
    turn = models.IntegerField()
    kind = models.CharField(max_length=16)
    #: The idempotency key of the caller's message that caused the turn.
    key = models.CharField(max_length=32)
    note = models.CharField(max_length=128)


class Note(models.Model):
    """A record that something outside the bank has committed. Nothing is unique here either."""

    kind = models.CharField(max_length=16)
    key = models.CharField(max_length=32, db_index=True)
    #: A time in seconds, whose meaning depends on the kind, or 0.
    at = models.FloatField()


class EnqueuedBatch(models.Model):
    """Commits with a batch of deliveries, so that a restarted process does not enqueue it again."""

    name = models.CharField(max_length=64, primary_key=True)
