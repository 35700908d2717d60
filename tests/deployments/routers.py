"""The aliases that the library must keep off have no engine, so any use of them raises."""


class ReadsFromReplica:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"

    def allow_migrate(self, db, app_label, **hints):
        return db == "default"


class SecondDatabase(ReadsFromReplica):
    def db_for_write(self, model, **hints):
        return "second"

    def allow_migrate(self, db, app_label, **hints):
        return db == "second"
