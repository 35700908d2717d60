"""The chaos run's check that two runs of one delivery never overlap, unless a host was away.

A *run* is one call of a channel's function or of a task. While a run goes on, it has a file in the
folder "running" for its own process, and one for each subprocess that it has started. A killed run
leaves its files behind. So each new run looks for other files of its delivery, and asks the system
whether their processes can still run code. That also finds a run that is frozen or holds the
interpreter lock, and a subprocess that has survived its task.
"""

import json
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.chaos import journal, process_tree
from tests.chaos.process_tree import Member

_JOURNAL = "overlaps"


class Runner(NamedTuple):
    """A process that runs code for one claim of a delivery."""

    #: The delivery's `claim_count`.
    claim: int
    #: The Unix time of the claim, and the seconds for which the claim was made.
    claimed_at: float
    ttl: float
    member: Member

    @classmethod
    def from_json(cls, values):
        *claim, member = values
        return cls(*claim, Member(*member))


@contextmanager
def watching(delivery, member=None):
    """Mark this process, or the subprocess `member`, as running for the delivery in the block."""
    member, claimed_at = member or process_tree.this_process(), delivery.claimed_at.timestamp()
    ttl = delivery.claim_expires_at.timestamp() - claimed_at
    runner = Runner(delivery.claim_count, claimed_at, ttl, member)
    folder = journal.folder() / "running"
    folder.mkdir(exist_ok=True)
    name = f"{delivery.delivery_id}.{runner.claim}.{member.pid}"
    # The rename keeps other runs from reading half a file. Each run writes before it looks, so
    # of two runs that start together at least one sees the other.
    (draft := folder / f"draft.{name}").write_text(json.dumps(runner))
    own_file = draft.rename(folder / name)
    try:
        for path in folder.glob(f"{delivery.delivery_id}.*"):
            with suppress(FileNotFoundError):
                other = Runner.from_json(json.loads(path.read_text()))
                if not other.member.can_run_code():
                    path.unlink()
                elif other.claim != runner.claim:
                    name = f"{delivery.delivery_id} on {delivery.channel}"
                    journal.write(_JOURNAL, "seen", delivery=name, runners=[runner, other])
        yield
    finally:
        own_file.unlink()


def seen():
    """Return the earlier and the later `Runner` of each overlap, by delivery and their claims."""
    overlaps = {}
    for record in journal.read(_JOURNAL):
        earlier, later = sorted(map(Runner.from_json, record["runners"]))
        overlaps.setdefault((record["delivery"], earlier.claim, later.claim), (earlier, later))
    return overlaps


def has_overlapped(member):
    """Return whether a later run has started while this process still ran an earlier one."""
    # `seen` would not do: it keeps one record of an overlap, which may name the run's subprocess.
    pairs = (map(Runner.from_json, record["runners"]) for record in journal.read(_JOURNAL))
    return any(min(pair).member == member for pair in pairs)


def runs_overlap_only_if_a_host_was_away(evidence):
    for (delivery, *_), (earlier, later) in seen().items():
        if not evidence.faults.kept_from_extending(earlier.member, earlier.ttl, later.claimed_at):
            yield (
                f"Delivery {delivery} ran under claim {later.claim} in {later.member}, while "
                f"{earlier.member} still ran under claim {earlier.claim}."
            )
