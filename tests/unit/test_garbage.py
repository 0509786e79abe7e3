"""Full collections wait for a crowd of drains to end."""

import asyncio
import gc

from drainer.garbage import pace_collections
from tests.simulation.loop import VirtualLoop


def test_a_growing_heap_is_collected_whole_only_once_the_crowd_has_gone() -> None:
    drains, heap = [2000], []

    def full_collections_while_growing() -> int:
        before = gc.get_stats()[2]["collections"]
        # Python waits for a heap to grow by a quarter.
        heap.extend([] for _ in range(max(len(gc.get_objects()) // 2, 200_000)))
        return gc.get_stats()[2]["collections"] - before

    async def scene() -> list[int]:
        pacing, counts = asyncio.create_task(pace_collections(lambda: drains[0])), []
        gc.collect()
        for drains[0] in (2000, 0):
            await asyncio.sleep(2)
            counts.append(full_collections_while_growing())
        pacing.cancel()
        await asyncio.wait([pacing])
        return counts

    loop, thresholds = VirtualLoop(), gc.get_threshold()
    try:
        in_the_crowd, afterwards = loop.run_until_complete(scene())
    finally:
        gc.set_threshold(*thresholds)
        loop.close()
    assert in_the_crowd == 0 < afterwards
