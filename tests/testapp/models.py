from django.db import models


class Note(models.Model):
    """Something for a turn to write with the ORM."""

    text = models.CharField(max_length=100, unique=True)
    parent = models.ForeignKey("self", null=True, on_delete=models.CASCADE)


class Twin(models.Model):
    """Django's own fields, to compare the library's with."""

    payload = models.JSONField()
    created_at = models.DateTimeField()
