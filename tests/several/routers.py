from itertools import cycle

from django_actors import current_database


class Fickle:
    """Gives another database each time that it is asked about the library's tables."""

    answers = cycle(["default", "us"])

    def db_for_write(self, model, **hints):
        return next(self.answers) if model._meta.app_label == "django_actors" else None

    db_for_read = db_for_write


class ToSpare:
    def db_for_write(self, model, **hints):
        return "spare"


class KeepsTablesOffUs:
    def allow_migrate(self, db, app_label, **hints):
        return db != "us"


class FollowingTheWork:
    def db_for_write(self, model, **hints):
        return current_database() if model._meta.app_label == "testapp" else None


class FollowingWithEverything:
    def db_for_write(self, model, **hints):
        return current_database()

    db_for_read = db_for_write
