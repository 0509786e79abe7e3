"""The pods and the objects that the engine reads and writes, and a leader made of the shipping parts."""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from drainer.controllers.drains import Drains
from drainer.controllers.outcomes import Outcomes
from drainer.controllers.world import World
from drainer.core import names
from drainer.core.endpoints import Member, Slice
from drainer.core.objects import Document, Meta, Object, Owner
from drainer.core.pod import Arming, Hold, Pod
from drainer.core.servers import Address
from drainer.haproxy.replica import Replica
from drainer.haproxy.replicas import Replicas
from drainer.kube import pods
from drainer.kube.api import ApiError
from drainer.kube.events import Events
from drainer.kube.install import Install
from drainer.kube.policies import Policies
from drainer.settings import FleetSettings, Settings, TracingSettings
from drainer.tasks import Clock, race
from drainer.telemetry.traces import Traces
from tests.simulation.master import Master

EPOCH, GRACE = 1_800_000_000.0, 30
HEAD_START, SLOW_HEAD_START = 0.5, 5.0
_SETTINGS = {
    start: Settings.model_validate({"haproxy": {"headStart": start}})
    for start in (HEAD_START, SLOW_HEAD_START)
}
_FLEET = FleetSettings(namespace="ingress", preset="haproxytech")
_TRACES = Traces(TracingSettings(exporter="none"), "simulation")
_OWNER = Owner.model_validate({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "app", "uid": "app"})


@dataclass(eq=False)
class App:
    """One pod: what is true of it, and the object that drainer sees."""

    address: Address
    object: Pod
    deleted_at: float = math.inf  # or held
    released_at: float = math.inf
    reprieved_at: float = -math.inf
    running: bool = True

    @property
    def leaving(self) -> bool:
        return self.running and self.deleted_at < math.inf

    @property
    def endpoint(self) -> bool:
        """A held pod still is one."""
        return self.running and not self.object.terminating


@dataclass
class Cluster:
    """It is also the `Api` that the engine is given."""

    loop: asyncio.AbstractEventLoop
    on_patch: Callable[[App, dict], None]
    on_endpoints: Callable[[], None]
    on_outcome: Callable[..., None]
    head_start: float = HEAD_START
    apps: dict[str, App] = field(default_factory=dict)
    # drainTimeout on the workload, and on the namespace.
    timeouts: dict[str, float] = field(default_factory=dict)
    stream_after: float | None = None
    min_drain: float = 0.0
    delays: dict[str, float] = field(default_factory=dict)  # of writes, by resource
    state: dict[str, str] | None = None
    events: dict[str, dict] = field(default_factory=dict)
    wall_step: float = 0.0
    changed_at: float = -math.inf  # the endpoints
    listed_at: float = 0.0  # when the leader first has the endpoints
    world: World | None = None
    engine: Replicas | None = None
    drains: Drains | None = None
    in_cluster: bool = False
    remember: float = 0.0  # a workload's annotations, by the real clock
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def wall(self) -> float:
        return EPOCH + self.loop.time() + self.wall_step

    def create(self, address: Address, *, armed: bool) -> App:
        name = f"pod{next(self._numbers)}"
        pod = Pod("shop", name, name, owner=_OWNER, ips=(address.ip,), running=(("app", name),))
        if armed:
            arming = Arming(self.timeouts.get("statefulsets", 1.0), self.min_drain, GRACE, self.stream_after)
            pod = replace(pod, arming=arming, mark=names.ARMED, finalizers=(names.FINALIZER,))
        app = self.apps[name] = App(address, pod)
        self.update(app)
        return app

    def hold(self, app: App) -> None:
        until = self.wall() + self.timeouts["statefulsets"]
        record = Hold.model_construct(since=self.wall(), until=until, min_drain=self.min_drain, queue="")
        self.update(app, hold=record, mark=names.HELD, finalizers=(names.FINALIZER,))

    def terminate(self, app: App) -> None:
        grace = GRACE + math.ceil(app.object.arming.timeout if app.object.arming else 0)
        self.update(app, deleted_at=math.floor(self.wall()) + grace, deletion_grace=grace)

    def update(self, app: App, **changes: object) -> None:
        app.object = replace(app.object, **changes)
        self.changed_at = self.loop.time()
        self._tell(app)
        self.on_endpoints()

    def _tell(self, *apps: App) -> None:
        if self.world:
            for app in apps:
                self.world.pods._store(app.object.uid, app.object if app.object.mark else None)
        if self.world and self.loop.time() >= self.listed_at:
            members = tuple(
                Member(app.address, "http", app.object.uid, app.endpoint, not app.endpoint)
                for app in self.apps.values()
                if app.running
            )
            self.world.slice_mirror._store("slice", Slice("shop", "app", members))
            self.world.slice_mirror.synced.set()

    async def lead(self, masters: list[Master]) -> None:
        """As `Leader.lead`, with the watches fed directly."""
        clock, settings = Clock(self.loop.time, self.wall), _SETTINGS[self.head_start]
        world = self.world = World(self, Install(self, "drainer", "drainer"), pods.mirror(self, None))
        for mirror in (world.service_mirror, world.slice_mirror):
            mirror.run, mirror.current = asyncio.Event().wait, True
        self._tell(*self.apps.values())
        self.loop.call_at(self.listed_at + 0.001, self._tell)
        report = self.on_outcome

        class Witnessed(Outcomes):
            async def ended(self, pod, terms, order, release):
                report(pod, order, release, clock)
                await super().ended(pod, terms, order, release)

        async with asyncio.TaskGroup() as tasks:
            replicas = self.engine = Replicas(
                tasks, world, idle=5.0, read_only=False, endpoints=world.endpoints, clock=clock
            )
            outcomes = Witnessed(Events(self, "simulation"), _TRACES, clock)
            drains = self.drains = Drains(
                self, settings, world, replicas, Policies(self, settings, remember=self.remember), outcomes
            )
            for master in masters:
                replicas.add(master.haproxy.name, Replica(master.haproxy.name, master, clock), _FLEET)
            await race(world.run(), drains.run(), world.drop_spent(replicas.spent_claims))

    async def get(self, model, at: str, **_):
        resource = at.split("/")[-2]
        if model is Document:
            return self.state and Document(
                metadata=Meta.model_construct(resource_version="1"), data=self.state
            )
        if resource not in self.timeouts:
            return None
        annotations = {
            names.DRAIN_TIMEOUT: f"{self.timeouts[resource]}s",
            names.MIN_DRAIN: f"{self.min_drain}s",
        }
        annotations[names.STREAM_AFTER] = f"{self.stream_after or 0}s"
        meta = {"uid": "app", "annotations": annotations, "labels": {}}
        return Object.model_construct(metadata=Meta.model_construct(**meta))

    async def after_releases(self) -> None:
        """No write queues here."""

    async def request(self, method: str, at: str, *, body: dict, query: dict | None = None, **_) -> bytes:
        """A write lands after its delay, even if its leader has died."""
        resource, *name = at.split("/")[5:]
        assert (method, resource) in (("POST", "events"), ("PATCH", "pods")) or resource == "configmaps"
        if query and "dryRun" in query:
            return await asyncio.sleep(self.delays.get(resource, 0.01), b"{}")
        answer = self.loop.create_future()
        self.loop.call_later(self.delays.get(resource, 0.01), self._land, resource, name, body, answer)
        return await answer

    def _land(self, resource: str, name: list[str], body: dict, answer: asyncio.Future) -> None:
        conflict = False
        if resource == "events":
            conflict = self.events.setdefault(body["metadata"]["name"], body) is not body
        elif resource == "pods":
            self.on_patch(self.apps[name[0]], body)
        elif not answer.done():  # a dead leader's would meet the next one's resourceVersion
            self.state = body["data"]
        if answer.done():
            return
        if conflict:
            answer.set_exception(ApiError(409, "already exists"))
        else:
            answer.set_result(b'{"metadata": {"resourceVersion": "1"}}')
