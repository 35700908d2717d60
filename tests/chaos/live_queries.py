"""The chaos run's watcher, and the check on what it saw.

The watcher is a process that follows a busy account and a quiet account through a live query,
and journals each result. It is never killed or frozen, but its connections can be cut.
"""

import asyncio
import signal
from contextlib import aclosing, suppress

from tests.chaos import config, journal
from tests.chaos.bank import Account

WATCHED_ACCOUNTS = [config.ACCOUNTS[0], config.ACCOUNTS[-1]]
_SECONDS_BETWEEN_RESULTS = 0.25


def run():
    asyncio.run(_watch_until_sigterm())


async def _watch_until_sigterm():
    """Watch the accounts. SIGTERM comes when all work has ended, and leaves time to catch up."""
    stopped, last_turn_seen = asyncio.Event(), {}
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_watch(name, last_turn_seen)) for name in WATCHED_ACCOUNTS]
        await stopped.wait()
        final = {name: (await Account.ref(name).asnapshot()).turns for name in WATCHED_ACCOUNTS}
        with suppress(TimeoutError):
            async with asyncio.timeout(config.LONGEST_WAIT):
                while last_turn_seen != final:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        for task in tasks:
            task.cancel()


async def _watch(account, last_turn_seen):
    async with aclosing(Account.ref(account).progress.watch()) as results:
        async for turns, checksum in results:
            journal.write(config.WATCHER, "saw", account=account, turns=turns, checksum=checksum)
            last_turn_seen[account] = turns
            await asyncio.sleep(_SECONDS_BETWEEN_RESULTS)


def watchers_follow_what_committed(evidence):
    """Check that the watcher saw only committed states, in order, and ended on the final state."""
    last_turn_seen = dict.fromkeys(WATCHED_ACCOUNTS, -1)
    checksums = {name: evidence.checksums(name) for name in WATCHED_ACCOUNTS}
    for record in journal.read(config.WATCHER):
        name, turns = record["account"], record["turns"]
        if turns <= last_turn_seen[name]:
            yield f"{name}'s watcher saw turn {turns} after turn {last_turn_seen[name]}."
        if turns >= len(checksums[name]) or checksums[name][turns] != record["checksum"]:
            yield f"{name}'s watcher saw a turn {turns} that never committed."
        last_turn_seen[name] = turns
    for name, turns in last_turn_seen.items():
        if turns != evidence.states[name].turns:
            yield f"{name}'s watcher ended on turn {turns} of {evidence.states[name].turns}."
