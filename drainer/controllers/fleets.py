"""Keeps the set of replicas equal to the fleets' running pods."""

import asyncio
import time
from contextlib import ExitStack

from drainer.core.pod import Pod
from drainer.haproxy.connection import Link
from drainer.haproxy.links import ExecLink, TcpLink
from drainer.haproxy.replica import Replica
from drainer.haproxy.replicas import Replicas
from drainer.kube import pods
from drainer.kube.api import Api
from drainer.settings import FleetSettings
from drainer.tasks import race, wait_until


class Fleets:
    def __init__(self, api: Api, fleets: tuple[FleetSettings, ...], replicas: Replicas) -> None:
        self.members: dict[str, Pod] = {}
        self._api, self._replicas = api, replicas
        self._mirrors = [(f, pods.mirror(api, {"labelSelector": f.selector}, f.namespace)) for f in fleets]
        self._changed = asyncio.Event()
        self._reconcile()

    async def run(self) -> None:
        with ExitStack() as stack:
            for _, mirror in self._mirrors:
                stack.enter_context(mirror.listening(lambda *_: self._changed.set()))
            await race(self._follow(), *(mirror.run() for _, mirror in self._mirrors))

    async def _follow(self) -> None:
        while True:
            self._changed.clear()
            self._reconcile()
            await wait_until(self._changed, time.time() + 1)

    def _reconcile(self) -> None:
        gaps = [] if self._mirrors else ["no HAProxy fleet is configured (haproxy.fleets)"]
        found: dict[str, tuple[Pod, FleetSettings]] = {}
        for fleet, mirror in self._mirrors:
            # One past its own deletionTimestamp is on a dead node, whatever its status still says.
            alive = [
                pod
                for pod in mirror.items.values()
                if pod.running and pod.ips and (pod.deleted_at is None or time.time() < pod.deleted_at + 1)
            ]
            found.update((pod.uid, (pod, fleet)) for pod in alive)
            if not mirror.current:
                gaps.append(f"the replicas in {fleet.namespace} are not listed yet")
            elif not alive:
                gaps.append(f"no running replica in {fleet.namespace} matches {fleet.selector}")
        for uid, before in list(self.members.items()):
            # A new container is a new HAProxy, though its process ids may repeat.
            if uid not in found or (found[uid][0].running, found[uid][0].ips) != (before.running, before.ips):
                self._replicas.remove(uid)
                del self.members[uid]
        for uid, (pod, fleet) in found.items():
            if uid not in self.members:
                self._replicas.add(uid, Replica(str(pod), self._link(pod, fleet)), fleet)
            self.members[uid] = pod
        self._replicas.set_gaps(gaps)

    def _link(self, pod: Pod, fleet: FleetSettings) -> Link:
        if fleet.transport == "tcp":
            return TcpLink(pod.ips[0], fleet.port or 0)
        return ExecLink(self._api, pod.namespace, pod.name, fleet.container or "", fleet.socket or "")
