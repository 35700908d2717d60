"""A second clerk, killed like the first, whose errands each have a file of their own."""

from tests.chaos import campaigns, clerk, guests, meters, people, rules, vaults

CHORES = [meters.burst, campaigns.campaign, vaults.rotate, people.forget, guests.lodge]
_BETWEEN_ROUNDS = 10

PROPERTIES = [
    *campaigns.PROPERTIES,
    meters.starts_keep_to_the_rates,
    *vaults.PROPERTIES,
    *people.PROPERTIES,
    guests.only_the_idle_expire,
]


def run():
    clerk.work_through(
        rules.PORTER,
        lambda number: CHORES[number % len(CHORES)],
        at_least=len(CHORES),
        pause=lambda number: 0 if number < len(CHORES) else _BETWEEN_ROUNDS / len(CHORES),
    )
    clerk.until_sure(guests.expire)
    clerk.until_sure(vaults.reencrypt)
