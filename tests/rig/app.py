"""Deploys the test app behind the fleets."""

import urllib.request
from collections.abc import Sequence
from typing import Any

from tests.rig.cluster import Cluster
from tests.rig.collector import Collector
from tests.rig.fleet import Address, Fleet, Replica
from tests.rig.images import PYTHON
from tests.rig.kube import Object, is_ready, merged
from tests.rig.load import Load, Request, WebSocket
from tests.rig.shell import wait_for
from tests.rig.workload import Workload

PORT = 8080
DRAIN_TIMEOUT = "drainer.io/drainTimeout"
Target = Fleet | Replica | Address


def exec_hook(*args: str) -> Object:
    """A lifecycle handler that needs no shell, and shows up as a "hook" report with these args."""
    return {"exec": {"command": [PYTHON, "-S", "/rig/app.py", "hook", *args]}}


class App(Workload):
    """Its pods pass Pod Security `restricted`, with a read-only root and no shell."""

    def __init__(self, cluster: Cluster, ns: str, fleets: Sequence[Fleet], name: str = "app") -> None:
        super().__init__(cluster, ns, name, "Deployment", {"app": name})
        self.fleets = fleets
        self.host = f"{name}.{ns}.test"
        self.collector = Collector()
        self._traffic: list[Load | Request | WebSocket] = []

    def container(
        self, name: str = "app", ports: Sequence[int] = (PORT,), on_sigterm: float | str = 0, **overrides: Any
    ) -> Object:
        """`on_sigterm` is the seconds to linger, or "ignore"."""
        env = {
            "CONTAINER": name,
            "PORTS": " ".join(map(str, ports)),
            "ON_SIGTERM": str(on_sigterm),
            "COLLECTOR": self.collector.address,
        }
        container = {
            "name": name,
            "image": self.cluster.images["app"],
            "env": [
                {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                *({"name": key, "value": value} for key, value in env.items()),
            ],
            "ports": [{"containerPort": port} for port in ports],
            # With no request a pod starves first on a busy machine, and its gate with it.
            "resources": {"requests": {"cpu": "20m"}},
            "securityContext": {
                "runAsNonRoot": True,
                "readOnlyRootFilesystem": True,
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        if ports:
            probe = {
                "httpGet": {"path": "/healthz", "port": ports[0]},
                "periodSeconds": 1,
                "timeoutSeconds": 3,
            }
            container["readinessProbe"] = probe
        return merged(container, overrides)

    def deploy(
        self,
        replicas: int = 1,
        drain_timeout: str | None = None,
        *,
        kind: str = "Deployment",
        annotations: dict[str, str] | None = None,
        pod_annotations: dict[str, str] | None = None,
        strategy: Object | None = None,
        ports: Sequence[int] = (PORT,),
        on_sigterm: float | str = 0,
        container: Object | None = None,
        pod_spec: Object | None = None,
        service_spec: Object | None = None,
        ingress_annotations: dict[str, str] | None = None,
        expose: bool = True,
        wait: bool = True,
    ) -> "App":
        """Create the workload and, with `expose`, a Service and an Ingress for the first port."""
        self.kind, self._exposed = kind, expose
        if expose:
            self.add_service(self.name, ports, service_spec)
            self.add_ingress(self.name, port=ports[0], annotations=ingress_annotations)
        spec = {
            "containers": [merged(self.container("app", ports, on_sigterm), container)],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }
        annotations = merged(annotations or {}, {DRAIN_TIMEOUT: drain_timeout} if drain_timeout else None)
        workload = self.manifest(merged(spec, pod_spec), replicas, annotations)
        workload["spec"]["template"]["metadata"]["annotations"] = pod_annotations
        if strategy:
            workload["spec"]["strategy" if kind == "Deployment" else "updateStrategy"] = strategy
        self.cluster.create(workload, self.ns)
        if wait:
            self.wait_ready()
        return self

    def add_service(self, name: str, ports: Sequence[int] = (PORT,), spec: Object | None = None) -> None:
        base = {"selector": self.labels, "ports": [{"name": f"p{port}", "port": port} for port in ports]}
        self.cluster.create(
            {"kind": "Service", "metadata": {"name": name}, "spec": merged(base, spec)}, self.ns
        )

    def add_ingress(
        self, name: str, service: str = "", port: int = PORT, annotations: dict[str, str] | None = None
    ) -> str:
        """Returns its host. See tests/rig/pods/routes.py for the annotations."""
        host = f"{name}.{self.ns}.test"
        backend = {"service": {"name": service or self.name, "port": {"number": port}}}
        rule = {"host": host, "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}
        metadata = {"name": name, "annotations": annotations}
        self.cluster.create({"kind": "Ingress", "metadata": metadata, "spec": {"rules": [rule]}}, self.ns)
        return host

    def wait_ready(self) -> None:
        self.wait_rolled_out()
        if self._exposed:
            self.wait_routed()

    def wait_routed(self, backends: int = 1, timeout: float = 60) -> None:
        """Wait until every replica routes to every ready pod, in at least that many backends."""
        pods = [{entry["ip"] for entry in pod["status"]["podIPs"]} for pod in self.pods() if is_ready(pod)]

        def routes_to_all(replica: Replica) -> bool:
            ready = [s for s in replica.servers(self.ns) if s.state == "ready" and s.weight]
            return all(
                len({server.backend for server in ready if server.ip in ips}) >= backends for ips in pods
            )

        for replica in (replica for fleet in self.fleets for replica in fleet.replicas):
            wait_for(
                lambda replica=replica: routes_to_all(replica), f"{replica} to route to the app", timeout
            )

    def set_healthy(self, pod: Object, healthy: bool, port: int = PORT) -> None:
        """Make /healthz fail or pass. A restart of the container makes it pass."""
        path = "recover" if healthy else "fail"
        urllib.request.urlopen(f"http://{pod['status']['podIP']}:{port}/{path}", timeout=10).close()

    def load(self, via: Target | Sequence[Target] | None = None, host: str = "", **options: Any) -> Load:
        """Start a Load, by default over the first fleet's replicas."""
        self._traffic.append(load := Load(self._addresses(via), host or self.host, **options))
        return load

    def request(
        self,
        seconds: float = 0,
        via: Target | None = None,
        host: str = "",
        headers: dict[str, str] | None = None,
    ) -> Request:
        """Start one request, and return once a pod has it. Its `pod` says which."""
        request = Request(self._addresses(via)[0], host or self.host, seconds, headers)
        self._traffic.append(request)

        def arrived() -> str | None:
            reports = self.collector.reports("request")
            pod = next((report.pod for report in reports if report.detail["id"] == request.id), None)
            if not pod and request.done() and not request.result().ok:
                raise AssertionError(f"the request never reached a pod: {request.result()}")
            return pod

        request.pod = wait_for(arrived, "the request to reach a pod", 30, 0.01)
        return request

    def websocket(self, via: Target | None = None, host: str = "") -> WebSocket:
        self._traffic.append(session := WebSocket(self._addresses(via)[0], host or self.host))
        return session

    def _addresses(self, via: Target | Sequence[Target] | None) -> list[Address]:
        via = via or self.fleets[0]
        if isinstance(via, list):
            return [address for target in via for address in self._addresses(target)]
        return via.addresses() if isinstance(via, Fleet) else [getattr(via, "address", via)]

    def close(self) -> None:
        for traffic in self._traffic:
            traffic.abort()
        self.collector.close()
