from django.db import models


class Account(models.Model):
    """The row of the hand-written update, and of `objects.create`."""

    state = models.JSONField()

    def __str__(self):
        return str(self.pk)
