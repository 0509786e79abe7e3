"""All that runs while this process holds the Lease. Each term starts afresh from the cluster."""

import asyncio
import logging
from dataclasses import dataclass

from drainer.controllers import drift
from drainer.controllers.drains import Drains
from drainer.controllers.fleets import Fleets
from drainer.controllers.ingresses import Ingresses
from drainer.controllers.observer import Observer
from drainer.controllers.outcomes import Outcomes
from drainer.controllers.pools import Pools
from drainer.controllers.reach import Reach
from drainer.controllers.repair import Repair
from drainer.controllers.reports import Reports
from drainer.controllers.routing import Routing
from drainer.controllers.world import World
from drainer.core.objects import Model
from drainer.core.pod import Pod
from drainer.haproxy.replicas import Replicas
from drainer.kube import pods
from drainer.kube.api import Api, ApiError
from drainer.kube.events import Events
from drainer.kube.install import Install
from drainer.kube.mirror import Mirror
from drainer.kube.policies import Policies
from drainer.settings import Settings
from drainer.tasks import SYSTEM_CLOCK, Clock
from drainer.telemetry import metrics
from drainer.telemetry.traces import Traces

log = logging.getLogger(__name__)

# The census lists every unarmed pod in the cluster, so it runs seldom.
_CENSUS_EVERY = 300.0


@dataclass
class Leader:
    api: Api
    install: Install
    settings: Settings
    identity: str
    pods: Mirror[Pod]
    policies: Policies
    traces: Traces
    reports: Reports | None = None  # while leading
    clock: Clock = SYSTEM_CLOCK

    async def lead(self) -> None:
        api, settings = self.api, self.settings
        events = Events(api, self.identity)
        world = World(api, self.install, self.pods)
        metrics.LEADER.set(1)
        try:
            async with asyncio.TaskGroup() as tasks:
                replicas = Replicas(
                    tasks,
                    world,
                    idle=drift.interval(settings.drift),
                    read_only=settings.observing,
                    endpoints=world.endpoints,
                    clock=self.clock,
                )
                routing = None if settings.observing else Routing(api, world, replicas)
                fleets = Fleets(api, settings.haproxy.fleets, replicas, routing)
                outcomes = Outcomes(events, self.traces, self.clock)
                drains = Drains(api, settings, world, replicas, self.policies, outcomes)
                check = drift.Drift(settings.drift, world, fleets, replicas, events, api)
                reach = Reach(self.install, settings.ports.webhook, self.clock)
                self.reports = Reports(self.identity, replicas, drains, check, world, reach)
                work = [world.run(), fleets.run(), drains.run(), check.run(), self._census()]
                work.append(world.drop_spent(replicas.spent_claims))
                work.append(reach.run())
                if settings.observing:
                    work.append(Observer(api, settings, world, replicas, events).run())
                else:
                    if settings.haproxy.reload_pools:
                        work.append(Pools(fleets.members, replicas, events).run())
                    if settings.drift.repair:
                        work.append(Repair(world, fleets, replicas, check, events).run())
                    if settings.ingress_status.enabled:
                        work.append(Ingresses(api, settings.ingress_status, world, events).run())
                for coroutine in work:
                    tasks.create_task(coroutine)
        finally:
            self.reports = None
            metrics.REPLICAS.clear()
            metrics.RELEASES_REFUSED.clear()
            for gauge in (metrics.LEADER, metrics.DRAINS_ACTIVE, metrics.UNARMED):
                gauge.set(0)

    async def report(self, name: str) -> Model | None:
        """None unless this process led all the while."""
        reports = self.reports
        found = await reports.gather(name) if reports else None
        return found if self.reports is reports else None

    def unreleased(self) -> int:
        """Leaves out those whose release is refused, which may stay for days."""
        return self.reports.drains.unreleased - len(self.reports.drains.refused) if self.reports else 0

    async def _census(self) -> None:
        """Counts the pods that need a restart, and finds any with the finalizer but not the label."""
        await asyncio.sleep(5)  # a new leader's drains come first
        while True:
            try:
                unarmed = 0
                async for pod, wanted in self.policies.unmarked():
                    if pod.has_finalizer:
                        await pods.rearm(self.api, pod)
                    else:
                        unarmed += wanted
                metrics.UNARMED.set(unarmed)
            except ApiError as error:
                log.warning("cannot count the unarmed pods: %s", error)
            await asyncio.sleep(_CENSUS_EVERY)
