"""Prints the story, and stops it at the first claim that is not true."""

from django.core.management.base import BaseCommand, CommandError


class Narrator:
    def __init__(self, command: BaseCommand) -> None:
        self.write = command.stdout.write
        self.style = command.style
        self.chapters = 0
        self.claims = 0

    def chapter(self, title: str) -> None:
        self.chapters += 1
        self.write(self.style.MIGRATE_HEADING(f"\n{self.chapters}. {title}"))

    def action(self, text: str) -> None:
        self.write(f"   {text}")

    def quote(self, text: str) -> None:
        for line in text.splitlines():
            self.write(f"      | {line}".rstrip())

    def claim(self, text: str, *, found: object, expected: object) -> None:
        if found != expected:
            raise CommandError(f"Not true: {text} Expected {expected!r}, found {found!r}.")
        self.claims += 1
        self.write(f"   {self.style.SUCCESS('ok')} {text}")
