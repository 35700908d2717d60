from django.db import models


class Entry(models.Model):
    """Written by a turn. It has no unique constraint, so that a turn done twice shows."""

    account = models.CharField(max_length=16)
    turn = models.IntegerField()
    kind = models.CharField(max_length=16)
    key = models.CharField(max_length=32)
    note = models.CharField(max_length=128)
