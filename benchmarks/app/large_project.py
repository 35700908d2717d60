"""A variant of the app with as many actor types, channels and schedules as a large project has."""

from django.apps import AppConfig

TYPES, CHANNELS, SCHEDULES = 200, 100, 500


class WithManyTypes(AppConfig):
    name = "benchmarks.app"

    def ready(self):
        from benchmarks.app.actors import Counter

        self.types = [
            type(Counter)(f"Counter{n}", (Counter,), {"__module__": __name__}) for n in range(TYPES)
        ]


class WithManyOfAll(WithManyTypes):
    def ready(self):
        from benchmarks.app.actors import send_nothing
        from django_actors import outbox, schedule

        super().ready()
        for n in range(CHANNELS):
            outbox.channel(f"nothing-{n}")(lambda delivery: send_nothing(delivery))  # noqa: PLW0108
        for n in range(SCHEDULES):
            schedule(self.types[n % TYPES].ref(n).touch, name=f"touch {n}", cron="@yearly")()
