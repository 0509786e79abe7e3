"""Compares each whole reading of a replica with the EndpointSlices, and reports what lasts."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from drainer.controllers.fleets import Fleets
from drainer.controllers.gateway import Routes
from drainer.controllers.world import World
from drainer.core import names
from drainer.core.drift import Comparison, Difference, Persistence, Unjudged, describe, judge
from drainer.core.report import BackendReport, DriftReport, LiveReport, UnjudgedReport
from drainer.core.track import View
from drainer.haproxy.poller import Poller
from drainer.haproxy.replicas import Replicas
from drainer.kube.api import Api
from drainer.kube.events import Events, Subject
from drainer.settings import DriftSettings
from drainer.steps import Work, at_once
from drainer.tasks import race
from drainer.telemetry import metrics

_MOST_SERIES = 100
_BACKENDS_A_STEP = 100


def interval(settings: DriftSettings) -> float:
    """How often an idle replica is read."""
    return min(settings.after / 3, 5.0)


@dataclass
class Findings:
    checked_at: float = 0.0
    clocks: Persistence = field(default_factory=Persistence)
    lasting: list[Difference] = field(default_factory=list)


class Drift:
    def __init__(
        self,
        settings: DriftSettings,
        world: World,
        fleets: Fleets,
        replicas: Replicas,
        events: Events,
        api: Api | None = None,
    ) -> None:
        """Without `api`, backends that are named after a Gateway API route are not compared."""
        self._routes = Routes(api) if api else None
        self.findings: dict[str, Findings] = {}
        self._settings, self._world, self._fleets = settings, world, fleets
        self._replicas, self._events = replicas, events
        self._news: asyncio.Queue[tuple[Subject, str, str, float]] = asyncio.Queue()

    async def run(self) -> None:
        self._replicas.on_reading = self._on_reading
        try:
            await race(self._announce(), *([self._routes.run()] if self._routes else []))
        finally:
            metrics.DRIFT.clear()

    async def _announce(self) -> None:
        while True:
            subject, backend, text, since = await self._news.get()
            message = f"Replica {subject.name}, backend {backend}: {text}"
            await self._events.record(
                subject, names.BACKEND_DRIFT, message, once=(message, since), warning=True
            )

    def _judge(self, poller: Poller) -> Iterable[Comparison | Unjudged]:
        if poller.view is None:
            return ()
        ledger, world = poller.view.current.ledger, self._world
        backends = ledger.backends()
        rules = self._routes.rules if self._routes else lambda: None
        naming = poller.settings.backend_names
        return judge(backends, naming, world.services, world.endpoints, world.is_leaving, rules)

    def comparisons(self, poller: Poller) -> list[Comparison]:
        return [found for found in self._judge(poller) if isinstance(found, Comparison)]

    def report(self) -> DriftReport:
        return at_once(self.report_in_steps())

    def report_in_steps(self) -> Work[DriftReport]:
        backends: dict[str, BackendReport] = {}
        unjudged: set[Unjudged] = set()
        pollers = sorted(self._replicas.pollers.values(), key=lambda poller: poller.replica.name)
        unreachable = []
        for poller in pollers:
            if poller.view is None:
                unreachable.append(poller.replica.name)
            lasting = set(self.findings.get(poller.uid, Findings()).lasting)
            for number, found in enumerate(self._judge(poller)):
                if number % _BACKENDS_A_STEP == 0:
                    yield
                if isinstance(found, Unjudged):
                    unjudged.add(found)
                    continue
                if found.backend not in backends:
                    backends[found.backend] = BackendReport(
                        backend=found.backend,
                        namespace=found.service.metadata.namespace,
                        service=found.service.metadata.name,
                        expected=[str(address) for address in sorted(found.expected)],
                        replicas=[],
                    )
                backends[found.backend].replicas.append(
                    LiveReport(
                        replica=poller.replica.name,
                        live=[str(address) for address in sorted(found.live)],
                        stale=[str(d.address) for d in found.differences if d.kind == "stale"],
                        missing=[str(d.address) for d in found.differences if d.kind == "missing"],
                        drifted=not lasting.isdisjoint(found.differences),
                    )
                )
        return DriftReport(
            gaps=self._replicas.gaps,
            unreachable=unreachable,
            backends=[backends[name] for name in sorted(backends)],
            unjudged=tuple(UnjudgedReport(**found._asdict()) for found in sorted(unjudged)),
        )

    def publish(self) -> None:
        """Bring the metric up to date."""
        self.findings = {uid: f for uid, f in self.findings.items() if uid in self._replicas.pollers}
        series = (
            (self._replicas.pollers[uid].replica.name, d.backend, d.kind, str(d.address))
            for uid, findings in self.findings.items()
            for d in findings.lasting
        )
        metrics.DRIFT.clear()
        for labels in islice(series, _MOST_SERIES):
            metrics.DRIFT.labels(*labels).set(1)

    def _on_reading(self, poller: Poller, view: View) -> Work[None]:
        pod = self._fleets.members.get(poller.uid)
        if pod is None or pod.terminating or not self._world.current:
            self.findings.pop(poller.uid, None)
            return
        findings = self.findings.setdefault(poller.uid, Findings())
        if time.time() - findings.checked_at < interval(self._settings) / 2:
            return
        findings.checked_at = time.time()
        differences = []
        for number, judged in enumerate(self._judge(poller), 1):
            if number % _BACKENDS_A_STEP == 0:
                yield
            differences += judged.differences if isinstance(judged, Comparison) else []
        known = set(findings.lasting)
        findings.lasting = findings.clocks.lasting(differences, view.at, self._settings.after)
        grouped: dict[str, list[Difference]] = defaultdict(list)
        for difference in findings.lasting:
            grouped[difference.backend].append(difference)
        for backend, found in grouped.items():
            if not known.issuperset(found):
                since = max(findings.clocks.since[difference] for difference in found)
                self._news.put_nowait((Subject.of(pod), backend, describe(found), since))
