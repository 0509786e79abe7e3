"""Reads the workloads, their pods, and what the leader knows of them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace

from drainer.cli.doctor.workloads import Protected
from drainer.cli.installation import Installation, NoLeader, objects
from drainer.cli.output import CommandError
from drainer.core.objects import Object
from drainer.core.pod import PodObject
from drainer.core.protection import Candidate, Route, Routing, blindness
from drainer.core.report import DriftReport, RoutesReport, StatusReport
from drainer.core.workload import RESOURCES, Workload
from drainer.kube.api import Api, path
from drainer.settings import Settings

# Long enough for a reload or a change of leader.
_PATIENCE = 20.0
# The leader's routes are up to 5 s old, so it may not know one that is newer.
_SWEEP = 6.0


@dataclass(frozen=True)
class Selection:
    namespace: str | None
    names: tuple[tuple[str, str], ...]  # kind and name
    labels: str | None

    @property
    def kinds(self) -> set[str]:
        return {kind for kind, _ in self.names} or set(RESOURCES)


async def read_workload(api: Api, kind: str, namespace: str | None, name: str) -> Workload:
    found = await api.get(Workload, path(RESOURCES[kind], namespace, name))
    if found is None:
        raise CommandError(f'{kind.lower()} "{name}" not found in namespace {namespace}')
    return found


async def read_pods(
    api: Api, namespace: str | None, *, labels: str = "", deployments: bool
) -> Mapping[str, list[Protected]]:
    """The pods that have neither ended nor begun to, by their workload's UID. Selectors may overlap."""
    query = {"labelSelector": labels, "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
    owned: dict[str, list[Protected]] = defaultdict(list)
    async for raw in objects(api, path("pods", namespace), query):
        pod = PodObject.model_validate(raw).slim()
        if pod.owner and not pod.terminating:
            owned[pod.owner.uid].append(Protected.of(raw, pod, 0))
    if deployments:  # after the pods, so that every pod's ReplicaSet is there
        at = path("replicasets", namespace)
        async for each in api.each(Object, at, {"labelSelector": labels}, metadata_only=True):
            if owner := each.metadata.controller:
                owned[owner.uid] += owned.pop(each.metadata.uid, [])
    return owned


async def _workloads(api: Api, selection: Selection) -> AsyncIterator[Workload]:
    for kind, name in selection.names:
        yield await read_workload(api, kind, selection.namespace, name)
    for kind, resource in () if selection.names else RESOURCES.items():
        query = {"labelSelector": selection.labels or ""}
        async for workload in api.each(Workload, path(resource, selection.namespace), query):
            if not workload.metadata.deletion_timestamp:
                yield workload.model_copy(update={"kind": kind})


async def _namespaces(api: Api, name: str | None) -> dict[str, Mapping[str, str]]:
    if name is None:
        everyone = api.each(Object, path("namespaces"), metadata_only=True)
        return {each.metadata.name: each.metadata.annotations async for each in everyone}
    found = await api.get(Object, path("namespaces", name=name), metadata_only=True)
    if found is None:
        raise CommandError(f'namespace "{name}" not found')
    return {name: found.metadata.annotations}


async def _routing(found: Installation) -> Routing:
    """A replica that cannot be read may be the only one that sends to some workload."""
    give_up = time.monotonic() + _PATIENCE
    while True:
        try:
            routes, drift = await found.ask(RoutesReport, "routes"), await found.ask(DriftReport, "drift")
            status = await found.ask(StatusReport, "status")
            if not (reason := blindness(status) or ", ".join(f"cannot read {r}" for r in drift.unreachable)):
                return Routing(status, routes, drift)
        except NoLeader as error:
            reason = str(error)
        if time.monotonic() >= give_up:
            raise CommandError(f"drainer could not drain a pod now: {reason}; run `drainer doctor`")
        await asyncio.sleep(1)


def _exempt(settings: Settings, namespace: str, route: Route) -> bool:
    opted_in = any(f.protect_in_kube_system and f.namespace == namespace for f in settings.haproxy.fleets)
    return namespace in settings.exempt_namespaces and not (opted_in and route is Route.OWN)


async def survey(found: Installation, selection: Selection) -> list[Candidate]:
    api = found.api
    namespaces = await _namespaces(api, selection.namespace)
    routing = await _routing(found)
    workloads = [workload async for workload in _workloads(api, selection)]
    owned = await read_pods(api, selection.namespace, deployments="Deployment" in selection.kinds)
    candidates = []
    for workload in sorted(workloads, key=lambda each: (each.metadata.namespace, str(each))):
        namespace, members = workload.metadata.namespace, owned.get(workload.metadata.uid, [])
        pods = tuple(member.pod for member in members)
        route = routing.of(workload, pods)
        exempt = _exempt(found.settings, namespace, route)
        if selection.namespace or not exempt:
            sleeps = any(member.sleeps for member in members)
            candidates.append(Candidate(workload, pods, route, namespaces.get(namespace, {}), exempt, sleeps))
    if not any(each.pods and each.route is Route.NONE for each in candidates):
        return candidates
    await asyncio.sleep(_SWEEP)
    routing = await _routing(found)
    return [
        replace(each, route=routing.of(each.workload, each.pods)) if each.route is Route.NONE else each
        for each in candidates
    ]
