"""Time one use of an interface against the code that a Django developer would write instead."""

from asyncio import iscoroutinefunction

from asgiref.sync import async_to_sync

from benchmarks.figures import Figure
from benchmarks.stage import expect
from benchmarks.yardsticks import Bracket, Timed


def rate(function, count, warm_up):
    """Return the calls a second of a sync or async function, which takes a number.

    The function returns whether its work was done.
    """
    numbers = Timed(count, warm_up)

    async def await_each():
        return [await function(n) for n in numbers]

    is_async = iscoroutinefunction(function)
    results = async_to_sync(await_each)() if is_async else [function(n) for n in numbers]
    expect(f"Failures of {function.__name__}", [n for n, ok in enumerate(results) if not ok], [])
    return numbers.rate


def compare(stage, work, count, ours, by_hand):
    """Return the figure for `ours`, as a multiple of `by_hand`. Each returns its rate."""
    figure = Figure(work, "x", items=count)
    bracket = Bracket(stage, lambda stage: by_hand())
    for _ in range(stage.repeats):
        figure.add_ratio(ours(), bracket.close())
    return figure
