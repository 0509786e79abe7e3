"""`haproxy.reloadPools`: reloads a replica whose pooled connections alone hold drains."""

import asyncio
from collections.abc import Mapping

from drainer.core import names
from drainer.core.pace import stretch
from drainer.core.pod import Pod
from drainer.core.pools import AFTER_A_FAILURE, held_by_pools, next_reload
from drainer.core.track import count
from drainer.haproxy.poller import Poller
from drainer.haproxy.replicas import Replicas
from drainer.kube.events import Events, Subject
from drainer.telemetry import metrics


class Pools:
    def __init__(self, members: Mapping[str, Pod], replicas: Replicas, events: Events) -> None:
        self._members, self._replicas, self._events = members, replicas, events
        self._clock = replicas.clock

    async def run(self) -> None:
        last: dict[str, float] = {}
        async with asyncio.TaskGroup() as reports:
            while True:
                pollers = self._replicas.pollers
                last = {uid: at for uid, at in last.items() if uid in pollers}
                tracks = {
                    uid: poller.orders.values()
                    for uid, poller in pollers.items()
                    if poller.view and poller.replica.master
                }
                if uid := next_reload(tracks, last, self._clock.now()):
                    failed = await self._reload(pollers[uid], reports)
                    last[uid] = self._clock.now() + failed * AFTER_A_FAILURE
                else:
                    await asyncio.sleep(0.2 * stretch(max(map(len, tracks.values()), default=0)))

    async def _reload(self, poller: Poller, reports: asyncio.TaskGroup) -> bool:
        """True if it failed."""
        subject = Subject.of(self._members[poller.uid])
        held = count(len(held_by_pools(poller.orders.values())), "terminating pod")
        failure = await self._replicas.reload(poller)
        metrics.RELOADS.labels("failed" if failure else "pooled").inc()
        message = (
            f"{'Tried to reload' if failure else 'Reloaded'} HAProxy {poller.replica.version}, which had "
            f"kept connections to {held} for new requests{failure and ': '}{failure}"
        )
        record = self._events.record
        reports.create_task(
            record(subject, names.POOLS_RELOADED, message, once=self._clock.now(), warning=bool(failure))
        )
        return bool(failure)
