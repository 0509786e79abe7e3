"""The leader's present knowledge, for the command line and for metrics."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from drainer.controllers.drains import Drain, Drains
from drainer.controllers.drift import Drift
from drainer.controllers.reach import Reach
from drainer.controllers.world import World
from drainer.core import report
from drainer.core.drain import blockers, trace_id
from drainer.core.objects import Model
from drainer.haproxy.replicas import Replicas
from drainer.steps import Work, at_once, stepwise
from drainer.telemetry import metrics

# A policy may word its refusal anew for each pod.
_MOST_REFUSALS = 20
_DRAINS_A_STEP = 200
# The command line waits 5 s for a report.
_FOR_SWEEPS = 2.0
# One takes 1 kB, and a crowd has one for each drain and replica. Most are alike.
_track_report = lru_cache(maxsize=1024)(report.TrackReport)


@dataclass(frozen=True)
class Reports:
    identity: str
    replicas: Replicas
    drains: Drains
    check: Drift
    world: World
    reach: Reach | None = None

    async def gather(self, name: str) -> Model:
        """The report of that name, without holding the event loop for long."""
        if name == "status":
            return await stepwise(self._status())
        await self.replicas.freshen(_FOR_SWEEPS)
        if name == "drift":
            return await stepwise(self.check.report_in_steps())
        return await stepwise(self._routes())

    def status(self) -> report.StatusReport:
        return at_once(self._status())

    def _status(self) -> Work[report.StatusReport]:
        drains = []
        for number, drain in enumerate((*self.drains.active.values(), *self.drains.refused.values()), 1):
            if number % _DRAINS_A_STEP == 0:
                yield
            if drain.pod.uid in self.drains.active or drain.pod.uid in self.drains.refused:  # still
                drains.append(self._drain(drain))
        replicas = [
            report.ReplicaReport(
                name=poller.replica.name,
                reachable=poller.view is not None,
                error=poller.error,
                version=poller.replica.version,
                master=poller.replica.master,
                old_workers=len(poller.view.workers) - 1 if poller.view else 0,
            )
            for poller in self.replicas.pollers.values()
        ]
        return report.StatusReport(
            leader=self.identity,
            gaps=self.replicas.gaps,
            replicas=sorted(replicas, key=lambda replica: replica.name),
            drains=drains,
            webhooks=self.reach.fault if self.reach else None,
        )

    def _drain(self, drain: Drain) -> report.DrainReport:
        now = self.replicas.clock.now()
        tracks = sorted(drain.order.tracks.values(), key=lambda track: track.replica)
        if drain.refusal:  # no replica is read for it any more
            tracks, waiting_for = [], f"its release, which is refused: {drain.refusal}"
        else:
            waiting_for = blockers(drain.terms, tracks, self.replicas.gaps_for(drain.order), now)
        return report.DrainReport(
            namespace=drain.pod.namespace,
            name=drain.pod.name,
            armed=drain.pod.arming is not None,
            seconds=round(now - drain.terms.start, 1),
            seconds_left=round(max(drain.terms.deadline - now, 0), 1),
            waiting_for=waiting_for,
            refusal=drain.refusal,
            trace_id=trace_id(drain.pod),
            replicas=[
                _track_report(
                    replica=t.replica,
                    sessions=t.sessions,
                    routed=t.routed,
                    waiting_for=t.waiting_for,
                    streams=t.streams,
                    excused=t.excused,
                )
                for t in tracks
            ],
        )

    def drift(self) -> report.DriftReport:
        return self.check.report()

    def routes(self) -> report.RoutesReport:
        return at_once(self._routes())

    def _routes(self) -> Work[report.RoutesReport]:
        ips: set[str] = set()
        for view in [poller.view for poller in self.replicas.pollers.values() if poller.view]:
            ips.update(s.server.address.ip for s in view.current.ledger.slots.values() if not s.server.maint)
            yield
        return report.RoutesReport(
            addresses=sorted(ips),
            by_cluster_ip=[
                report.ServiceReport(namespace=namespace, name=name, selector=service.spec.selector or {})
                for (namespace, name), service in self.world.services.items()
                if not ips.isdisjoint(service.spec.cluster_ips)
            ],
        )

    def publish(self, fleets: list[str]) -> None:
        """Bring the leader's gauges up to date, for a scrape."""
        pollers = self.replicas.pollers.values()
        found = Counter((p.settings.namespace, "reachable" if p.view else "unreachable") for p in pollers)
        for fleet in fleets:
            for state in ("reachable", "unreachable"):
                metrics.REPLICAS.labels(fleet, state).set(found[fleet, state])
        metrics.DRAINS_ACTIVE.set(len(self.drains.active))
        metrics.RELEASES_REFUSED.clear()
        refusals = Counter(drain.refusal for drain in self.drains.refused.values())
        for refusal, pods in refusals.most_common(_MOST_REFUSALS):
            metrics.RELEASES_REFUSED.labels(refusal).set(pods)
        self.check.publish()
