"""Live queries: a watcher, whom no fault is aimed at, follows a busy account and a quiet one."""

import asyncio
import signal
from contextlib import aclosing, suppress

from tests.chaos import journal, rules
from tests.chaos.actors import Account

WATCHED = [rules.ACCOUNTS[0], rules.ACCOUNTS[-1]]
_BETWEEN = 0.25


def run():
    asyncio.run(_watch())


async def _watch():
    """SIGTERM comes once all work has ended. It then has a probe's time to catch up."""
    stopped, seen = asyncio.Event(), {}
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    async with asyncio.TaskGroup() as group:
        followers = [group.create_task(_follow(name, seen)) for name in WATCHED]
        await stopped.wait()
        final = {name: (await Account.ref(name).asnapshot()).turns for name in WATCHED}
        with suppress(TimeoutError):
            async with asyncio.timeout(rules.LONGEST_WAIT):
                while seen != final:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        for follower in followers:
            follower.cancel()


async def _follow(name, seen):
    async with aclosing(Account.ref(name).progress.watch()) as results:
        async for turns, trail in results:
            journal.write(rules.WATCHER, "saw", account=name, turns=turns, trail=trail)
            seen[name] = turns
            await asyncio.sleep(_BETWEEN)


def watchers_follow_what_committed(evidence):
    last = dict.fromkeys(WATCHED, -1)
    trails = {name: evidence.trails(name) for name in WATCHED}
    for record in journal.read(rules.WATCHER):
        name, turns = record["account"], record["turns"]
        if turns <= last[name]:
            yield f"{name}'s watcher saw turn {turns} after turn {last[name]}."
        if trails[name][turns : turns + 1] != [record["trail"]]:
            yield f"{name}'s watcher saw a turn {turns} that never committed."
        last[name] = turns
    for name, turns in last.items():
        if turns != evidence.states[name].turns:
            yield f"{name}'s watcher ended on turn {turns} of {evidence.states[name].turns}."
