import random

from django.db.backends.mysql import base


class DatabaseWrapper(base.DatabaseWrapper):
    """Each connection goes to any of OPTIONS["ports"] that answers, be that node sound or not."""

    def get_new_connection(self, conn_params):
        ports = [int(port) for port in conn_params.pop("ports").split(",")]
        random.SystemRandom().shuffle(ports)
        for port in ports:
            try:
                return super().get_new_connection({**conn_params, "port": port})
            except self.Database.OperationalError:
                if port == ports[-1]:
                    raise
        raise AssertionError
