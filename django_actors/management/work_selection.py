"""Turn the options of `actors_worker` into the work that a worker process takes.

The command resolves the names once, to refuse bad ones. Each worker process resolves them again,
since with `--reload` it may have newer code than the command's own process.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from django.core.management.base import CommandError

from django_actors.management.command import actor_type_named, printable
from django_actors.registry import actor_types, channels, get_channel
from django_actors.worker import WorkerOptions, WorkerProcess


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkSelection:
    """The command's options as they were typed. An empty list means that one was not given."""

    aliases: Sequence[str]
    threads: int
    burst: bool
    only: str | None
    types: Sequence[str]
    channels: Sequence[str]
    excluded_channels: Sequence[str]

    def resolve(self) -> WorkerOptions:
        """Return the chosen actor types and channels. Raise if an option names none."""
        for option, given, unused_with in (
            ("--channel", self.channels, "messages"),
            ("--exclude-channel", self.excluded_channels, "messages"),
            ("--type", self.types, "deliveries"),
        ):
            if given and self.only == unused_with:
                raise CommandError(f"{option} has no effect with --only {unused_with}.")
        types = [actor_type_named(name).name for name in self.types or actor_types]
        included = _matching("--channel", self.channels) if self.channels else channels
        excluded = _matching("--exclude-channel", self.excluded_channels)
        chosen = [channels[name] for name in dict.fromkeys(included) if name not in excluded]
        if not chosen and (self.channels or self.only == "deliveries"):
            raise CommandError("--exclude-channel leaves out every channel that was chosen.")
        return WorkerOptions(
            threads=self.threads,
            actor_types=[] if self.only == "deliveries" else list(dict.fromkeys(types)),
            channels=[] if self.only == "messages" else chosen,
        )

    def build_worker(self) -> WorkerProcess:
        return WorkerProcess(self.aliases, self.resolve(), burst=self.burst)


def _matching(option: str, patterns: Sequence[str]) -> list[str]:
    """Return the names of the channels that match these names or shell-style patterns."""
    names = []
    for pattern in patterns:
        if pattern in channels or not set(pattern) & set("*?["):
            names.append(get_channel(pattern).name)
        elif matches := [name for name in channels if fnmatchcase(name, pattern.strip())]:
            names += matches
        else:
            known = ", ".join(sorted(channels))
            raise CommandError(
                printable(f"{option} {pattern!r} matches no channel. Known: {known}.")
            )
    return names
