from django.db import models


class Entry(models.Model):
    """Written by a turn. It has no unique constraint, so that a turn done twice shows."""

    account = models.CharField(max_length=16)
    turn = models.IntegerField()
    kind = models.CharField(max_length=16)
    key = models.CharField(max_length=32)
    note = models.CharField(max_length=128)


class Note(models.Model):
    """The same, for the clerk's errands. `at` is on the journals' clock."""

    kind = models.CharField(max_length=16)
    key = models.CharField(max_length=32, db_index=True)
    at = models.FloatField()


class Shipment(models.Model):
    """Commits with its parcels, so that the shipper knows whether to enqueue them again."""

    number = models.IntegerField(primary_key=True)


class Batch(models.Model):
    """The same, for the porter's campaigns."""

    key = models.CharField(max_length=32, primary_key=True)
