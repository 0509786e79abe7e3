"""Gathers what the checks need, and runs them in order. One that cannot be made does not stop the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from drainer.cli import installation, refusals
from drainer.cli.doctor import (
    admission,
    clocks,
    exempt,
    fleets,
    gates,
    network,
    permissions,
    trial,
    workloads,
)
from drainer.cli.doctor.findings import Finding, failure, ok, skipped, warning
from drainer.cli.doctor.network import Party
from drainer.cli.doctor.selectors import matches
from drainer.cli.installation import Installation, Json, NoLeader, objects
from drainer.cli.output import CommandError, some
from drainer.core.pod import PodObject
from drainer.core.report import DriftReport, RoutesReport
from drainer.core.track import count
from drainer.kube.api import Api, ApiError, path

_MOST_TRIALS = 5


async def examine(api: Api, namespace: str | None, drainer_namespace: str | None) -> list[Finding]:
    return await _Examination(await installation.find(api, drainer_namespace), namespace).run()


def judge_deployment(deployment: Json) -> Finding:
    name, home = deployment["metadata"]["name"], deployment["metadata"]["namespace"]
    wanted, ready = deployment["spec"].get("replicas", 1), deployment["status"].get("readyReplicas", 0)
    message = f"{home}/{name} has {ready} of {count(wanted, 'pod')} ready"
    if ready >= max(wanted, 2):
        return ok("drainer", message)
    fix = f"kubectl -n {home} describe pods -l app.kubernetes.io/name=drainer"
    if ready >= wanted:
        fix = "set replicaCount=2, so that gates and admission are answered while one restarts"
    return (warning if ready else failure)("drainer", message, fix)


class _Examination:
    def __init__(self, found: Installation, namespace: str | None) -> None:
        self._found, self._api, self._settings, self._scope = found, found.api, found.settings, namespace
        self._findings: list[Finding] = []
        self._protected: list[workloads.Protected] = []
        self._namespaces: dict[str, dict[str, str]] = {}
        self._probed = False

    @contextmanager
    def _attempt(self, check: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            self._findings.append(skipped(check, str(error)))

    async def run(self) -> list[Finding]:
        found, settings, findings = self._found, self._settings, self._findings
        findings.append(judge_deployment(found.deployment))
        with self._attempt("namespaces"):
            async for item in objects(self._api, path("namespaces")):
                self._namespaces[item["metadata"]["name"]] = item["metadata"].get("labels") or {}
            if self._scope and self._scope not in self._namespaces:
                raise CommandError(f'namespace "{self._scope}" not found')
        about_pods: list[Finding] = []
        with self._attempt("pods"):
            self._protected = await workloads.gather(found, self._scope)
            about_pods += workloads.judge(self._protected, settings.observing, settings.gate.image)
        with self._attempt("webhooks"):
            await self._admission()
        with self._attempt("permissions"):
            findings += await permissions.check(found)
        with self._attempt("fleets"):
            findings += await fleets.check(found)
        with self._attempt("exempt"):
            findings += await exempt.check(found, self._scope)
        with self._attempt("replicas"):
            await self._leader()
        with self._attempt("clock"):
            replicas = [PodObject.model_validate(raw).slim() for raw in await self._own_pods()]
            findings += await clocks.check(found, replicas)
        longest = max((each.timeout for each in self._protected), default=0)
        for fleet in settings.haproxy.fleets:
            with self._attempt("hard-stop-after"):
                findings += await fleets.check_hard_stop(self._api, fleet, longest)
        findings += about_pods
        with self._attempt("gate policies"):
            findings.append(await gates.check_policies(found))
        with self._attempt("gate files"):
            findings += await gates.check_files(self._api, self._protected, self._scope)
        with self._attempt("gate"):
            findings += await gates.run_some(found, self._protected)
        with self._attempt("network"):
            await self._network()
        return findings

    async def _admission(self) -> None:
        found, settings, findings = self._found, self._settings, self._findings
        hooks = await admission.webhooks(found)
        used = {each.pod.namespace for each in self._protected} & self._namespaces.keys()
        used -= set(settings.exempt_namespaces)  # a fleet there has a webhook of its own
        findings += admission.judge_webhooks(hooks, settings, {name: self._namespaces[name] for name in used})
        findings.append(await admission.check_reach(found))
        self._probed = findings[-1].level != "skipped"
        with self._attempt("certificate"):
            pem = await admission.certificate(found)
            findings.append(admission.judge_certificate(pem, hooks.values(), settings, datetime.now(UTC)))
        arming = hooks.get(admission.ARMING)
        if settings.observing or (found.inside and arming is None):
            return
        if found.inside and arming:
            findings += await trial.directly(found, arming)
            return
        selector = (arming or {}).get("namespaceSelector")
        seen = [
            name
            for name, labels in self._namespaces.items()
            if matches(selector, labels) and name not in settings.exempt_namespaces
        ]
        spare = seen[:1] if seen and self._api.namespace not in seen else [self._api.namespace]
        for namespace in [self._scope] if self._scope else sorted(used)[:_MOST_TRIALS] or spare:
            if namespace in settings.exempt_namespaces:
                findings.append(
                    skipped("dry run", f"drainer arms nothing in {namespace}", "name another with -n")
                )
            else:
                findings.append(await trial.through_api_server(found, namespace))

    async def _leader(self) -> None:
        found, findings = self._found, self._findings
        try:
            status = await found.settled_status()
            drift = await found.ask(DriftReport, "drift")
            routes = await found.ask(RoutesReport, "routes")  # last, as a large fleet is read by then
        except NoLeader as error:
            fix = f"{found.kubectl} logs deploy/{found.names.name}\n"
            fix += f"if it leads, a firewall or NetworkPolicy closes TCP {self._settings.ports.metrics}"
            findings.append(failure("leader", str(error), fix + ": set networkPolicy.apiServerCIDRs"))
            return
        if status.webhooks and not self._probed and admission.judge_reach(status.webhooks) not in findings:
            findings.append(admission.judge_reach(status.webhooks))
        findings += fleets.judge_replicas(status, len(self._settings.haproxy.fleets))
        for refusal in refusals.describe(d for d in status.drains if self._scope in (None, d.namespace)):
            fix = f"let {found.names.username} update pods; drainer then releases them by itself"
            findings.append(failure("releases", refusal, fix))
        if drifted := [b.backend for b in drift.backends if b.drifted and self._scope in (None, b.namespace)]:
            fix = "see `drainer drift`; drift.repair=true corrects it"
            findings.append(
                warning("drift", f"replicas differ from the EndpointSlices in {some(drifted)}", fix)
            )
        if status.replicas and all(replica.reachable for replica in status.replicas):
            findings += workloads.judge_routes(self._protected, routes, [r.name for r in status.replicas])

    async def _own_pods(self) -> list[Json]:
        labels = self._found.deployment["spec"]["selector"]["matchLabels"]
        query = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
        return [raw async for raw in objects(self._api, path("pods", self._found.names.namespace), query)]

    async def _network(self) -> None:
        home = self._found.names.namespace
        apps = [
            Party(each.pod.namespace, self._namespaces.get(each.pod.namespace, {}), each.labels, each.pod.ips)
            for each in self._protected
            if each.pod.host_ports is None  # policies do not apply to a hostNetwork pod
        ]
        drainers = [
            Party(
                home,
                self._namespaces.get(home, {}),
                raw["metadata"]["labels"],
                tuple(entry["ip"] for entry in raw["status"]["podIPs"]),
                on_host=bool(raw["spec"].get("hostNetwork")),
            )
            for raw in await self._own_pods()
            if raw["status"].get("podIPs")
        ]
        places = {self._scope, home} if self._scope else {None}
        policies = [p for place in places async for p in objects(self._api, path("networkpolicies", place))]
        self._findings += network.judge(policies, apps, drainers, self._settings.ports.gate)
