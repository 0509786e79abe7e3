"""When Python may make a full collection, which stops the event loop for longer with every drain."""

import asyncio
import gc
from collections.abc import Callable
from typing import NoReturn

# A reading's rows die young. With Python's 700 they would outlive two collections, and so cause full ones.
_NEW_OBJECTS, _YOUNG_COLLECTIONS = 10_000, 1
# Among this many drains, a full collection takes about 100 ms, and finds next to nothing.
_CROWD = 200
# How many collections of the middle generation come before a full one. A crowd may last, so it too has one.
_AT_REST, _IN_A_CROWD = 2, 200


async def pace_collections(drains: Callable[[], int]) -> NoReturn:
    while True:
        gc.set_threshold(_NEW_OBJECTS, _YOUNG_COLLECTIONS, _IN_A_CROWD if drains() > _CROWD else _AT_REST)
        await asyncio.sleep(1)
