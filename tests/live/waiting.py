import asyncio
from functools import wraps

from asgiref.sync import async_to_sync


def asynchronous(test):
    """Runs it as Django runs an async test: its sync parts are on the main thread."""

    @wraps(test)
    def run(*args, **kwargs):
        async_to_sync(test)(*args, **kwargs)

    return run


async def following(items):
    return await asyncio.wait_for(anext(items), 15)


async def stays_quiet(task):
    done, _ = await asyncio.wait([task], timeout=0.2)
    return not done
