"""Long work is done in steps, and all replicas' steps queue up, so that the event loop goes round often.

A release, like an admission, takes several rounds. With a step of every replica in each, they would crawl.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Generator
from typing import TypeVar, cast
from weakref import WeakValueDictionary

_T = TypeVar("_T")
# Yields after each step, and returns its result.
Work = Generator[None, None, _T]

# This many drains are dealt with in a few milliseconds.
_AT_A_TIME = 100
# A place is held for two rounds, so this makes one step a round.
_PLACES = 2
_queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()


async def next_step() -> None:
    """Wait behind the steps that are queued."""
    async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_PLACES)):
        await asyncio.sleep(0)


async def in_steps(items: Collection[_T]) -> AsyncIterator[list[_T]]:
    """A step's worth at a time. A few need not wait."""
    listed = list(items)
    if len(listed) <= _AT_A_TIME:
        yield listed
        return
    for start in range(0, len(listed), _AT_A_TIME):
        await next_step()
        yield listed[start : start + _AT_A_TIME]
    await next_step()


async def stepwise(work: Work[_T]) -> _T:
    """Someone waits for it, so it does not queue behind the replicas' steps."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            return cast(_T, end.value)
        await asyncio.sleep(0)


def at_once(work: Work[_T]) -> _T:
    while True:
        try:
            next(work)
        except StopIteration as end:
            return cast(_T, end.value)
