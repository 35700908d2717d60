from typing import TypeVar

from django.db import models

from django_actors.db import Database, write_alias

M = TypeVar("M", bound=models.Model)


class PrimaryManager(models.Manager[M]):
    """Reads from the write database: a replica's answer could be "never sent" for work that ran."""

    def get_queryset(self) -> models.QuerySet[M]:
        # Django gives the row when it refreshes one, or loads a deferred field.
        row = self._hints.get("instance")  # type: ignore[attr-defined]
        own = row._state.db if isinstance(row, self.model) else None
        return super().get_queryset().using(self._db or own or write_alias())

    def on(self, db: Database) -> models.QuerySet[M]:
        return models.QuerySet(self.model, using=db.alias)
