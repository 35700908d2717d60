"""The chaos run's process for the scenarios of `fairness_and_rates.py` and `stored_data.py`.

The process is killed and frozen like the callers. `scenarios.py` says what a scenario is.
"""

from tests.chaos import config, fairness_and_rates, scenarios, stored_data

SCENARIOS = [
    fairness_and_rates.exceed_the_rates,
    fairness_and_rates.enqueue_mixed_batch,
    stored_data.rotate_keys,
    stored_data.purge_and_erase,
    stored_data.let_actors_expire,
]
#: The pauses in each round of the scenarios add up to this many seconds. The first round has none.
_PAUSE_PER_ROUND = 10


def run():
    per_round = len(SCENARIOS)
    scenarios.run_until_wind_down(
        config.FEATURE_SCENARIOS,
        lambda number: SCENARIOS[number % per_round],
        at_least=per_round,
        pause_before=lambda number: 0 if number < per_round else _PAUSE_PER_ROUND / per_round,
    )
    # The checks expect that no idle actor is left, and no secret under the old key.
    scenarios.repeat_until_done(stored_data.expire_idle_actors)
    scenarios.repeat_until_done(stored_data.reencrypt)
