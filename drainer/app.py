"""The wiring of `drainer run`, and its start and stop order."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack
from functools import partial
from importlib.resources import files

from aiohttp import web

from drainer.controllers.certificates import Certificates
from drainer.controllers.contact import Contact
from drainer.controllers.gates import Gates
from drainer.controllers.leader import Leader
from drainer.core.drain import is_draining, start_of
from drainer.core.gate_file import ARCHITECTURES
from drainer.core.objects import Service
from drainer.garbage import pace_collections
from drainer.kube import pods
from drainer.kube.api import Api, ApiError, path
from drainer.kube.install import Install
from drainer.kube.lease import Elector
from drainer.kube.mirror import persistently
from drainer.kube.nodes import Nodes
from drainer.kube.peers import Peers
from drainer.kube.policies import Policies
from drainer.kube.programs import Programs
from drainer.settings import Settings
from drainer.tasks import Clock, race
from drainer.telemetry import metrics, server
from drainer.telemetry.traces import Traces
from webhooks import reapply
from webhooks.annotations import AnnotationCheck
from webhooks.answered import marking
from webhooks.arming import Arm, gate_urls
from webhooks.deletion import DeletionHold
from webhooks.gate import Gate
from webhooks.ingress import StatusKeeper
from webhooks.server import Admission

log = logging.getLogger(__name__)

# After SIGTERM, the API server and kube-proxy send to this pod until they see its endpoint go.
_LINGER = 4.0
# Long enough for a deletion hold to end.
_LAST_REQUESTS = 27.0


class App:
    def __init__(self, api: Api, settings: Settings, identity: str) -> None:
        self._api, self._settings, self._identity = api, settings, identity
        self._install = Install(api, settings.namespace, settings.name)
        self._traces = Traces(settings.tracing, identity)
        self._pods = pods.mirror(api, pods.MARKED)
        self._policies = Policies(api, settings)
        self._nodes = Nodes(api)
        built = files("webhooks") / "programs"
        self._programs = Programs(api, {name: (built / name).read_bytes() for name in ARCHITECTURES})
        self._urls = ""
        self._certificates = Certificates(api, self._install, settings.certificates)
        clock = Clock(wall=api.wall)
        self._leader = Leader(
            api, self._install, settings, identity, self._pods, self._policies, self._traces, clock=clock
        )
        self._admission, self._contact = Admission(), Contact(api)
        self._gate = Gate(api, settings, self._pods, self._traces, identity)
        self._selector: dict[str, str] = {}  # of drainer's own pods
        self._unready = "starting"
        self._stop = asyncio.Event()

    async def run(self) -> None:
        """Returns after SIGTERM. If any part fails, so does the process, and the kubelet restarts it."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        parts = (self._pods, self._policies, self._nodes, self._programs, self._certificates)
        try:
            await race(*(part.run() for part in parts), self._serve())
        finally:
            self._traces.close()

    async def _serve(self) -> None:
        settings, leader = self._settings, self._leader
        reports = {f"/{name}": partial(leader.report, name) for name in ("status", "drift", "routes")}
        async with AsyncExitStack() as stack:
            monitoring = server.application(
                lambda: self._unready, self._publish, reports, lambda: self._contact.connected
            )
            await self._listen(stack, monitoring, settings.ports.metrics)
            await race(self._start(stack), self._stop.wait())
            if self._stop.is_set():
                return
            self._unready = ""
            log.info("ready, in %s mode", settings.mode)
            gc.freeze()  # what has been imported stays, so no collection needs to walk it again
            # The Lease goes first, so that another drainer replica carries on while this one lingers.
            peers = Peers(
                self._api, settings.namespace, self._selector, self._identity, settings.ports.metrics
            )
            elector = Elector(self._api, self._install, self._identity, peers)
            await race(
                elector.run(self._lead),
                peers.run(),
                pace_collections(leader.unreleased),
                self._contact.run(peers, self._on_contact),
                self._stop.wait(),
            )
            log.info("stopping")
            self._unready, self._admission.closing = "stopping", True
            await asyncio.sleep(_LINGER)

    def _on_contact(self) -> None:
        aside = self._admission.closing = self._contact.aside
        self._unready = "cut off from the API server" if aside else ""
        self._gate.step_aside(aside)

    async def _lead(self) -> None:
        settings = self._settings
        keep = self._programs.name if settings.gate.delivery == "file" and not settings.observing else ""
        gates = Gates(self._api, self._pods, self._nodes, self._programs, self._urls, keep)
        await race(self._leader.lead(), gates.run())

    async def _start(self, stack: AsyncExitStack) -> None:
        api, settings, install, admission = self._api, self._settings, self._install, self._admission
        self._unready = "listing the armed pods"
        await self._pods.synced.wait()
        self._unready = "reading drainer's Service"
        await persistently("read drainer's Service")(self._read_service)
        self._unready = f"waiting for a trusted certificate in Secret {install.secret}"
        await self._certificates.ready.wait()
        keeper = StatusKeeper(settings, install.username, api.wall)
        arm = Arm(settings, self._policies, self._urls, self._programs, self._nodes).review
        admission.add("pods", arm if settings.observing else marking(arm))
        admission.add("updates", reapply.review)
        admission.add(
            "deletions", DeletionHold(api, settings, self._pods, self._policies, self._traces).review
        )
        admission.add("annotations", AnnotationCheck(settings).review)
        admission.add("ingresses", keeper.review)
        await self._listen(stack, admission.application, settings.ports.webhook, tls=True)
        await stack.enter_async_context(self._gate.serving(settings.ports.gate))

    async def _read_service(self) -> None:
        service = await self._api.get(Service, path("services", self._install.namespace, self._install.name))
        if service is None or not service.spec.cluster_ips:
            raise ApiError(404, f"Service {self._install.name} does not exist")
        self._urls = gate_urls(service.spec.cluster_ips[0], self._install.host)
        self._selector = service.spec.selector or {}

    async def _listen(
        self, stack: AsyncExitStack, app: web.Application, port: int, tls: bool = False
    ) -> None:
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=_LAST_REQUESTS, handler_cancellation=True
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(
            runner, None, port, ssl_context=self._certificates.listener if tls else None
        ).start()

    def _publish(self) -> None:
        # From the watch, not from the leader, so that it also shows when nobody leads.
        now, known = self._api.wall(), self._pods.items.values()
        ages = [now - start_of(pod, now).at for pod in known if is_draining(pod)]
        metrics.OLDEST_HOLD.set(max(ages, default=0))
        metrics.LONGEST_DRAIN.set(self._settings.max_drain_timeout)
        metrics.ARMED.set(sum(1 for pod in known if pod.arming))
        if self._leader.reports:
            self._leader.reports.publish([fleet.namespace for fleet in self._settings.haproxy.fleets])
