from typing import Any

from django.core.management import call_command
from django.core.management.base import BaseCommand
from django.db import connection

from demo.narrator import Narrator
from demo.story import Story


class Command(BaseCommand):
    help = (
        "Tell the shop's story, and check it against the database. "
        "Each run migrates, opens new shows and prunes all finished messages and deliveries."
    )

    def handle(self, *args: Any, **options: Any) -> None:
        call_command("migrate", verbosity=0)
        self.stdout.write(f"A ticket shop, on {connection.settings_dict['NAME']}")
        narrator = Narrator(self)
        Story(narrator).tell()
        self.stdout.write(
            f"\nAll {narrator.claims} claims hold. The shop is example_project/shop/actors.py."
        )
