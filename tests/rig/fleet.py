"""HAProxy fleets: a Deployment or DaemonSet of ingress controllers, and a handle on each replica."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.dialects import BY_PRESET, CONTROL_PORT, Dialect
from tests.rig.kube import Object, is_ready, merged, name_of
from tests.rig.real_controllers import RULES, RealController
from tests.rig.shell import wait_for
from tests.rig.workload import Workload

DEFAULT_FLEETS = (("ingress-ht", "haproxytech", 3), ("ingress-jm", "haproxy-ingress", 1))
Address = tuple[str, int]
SIDECAR = "haproxy"


@dataclass(frozen=True)
class Server:
    backend: str
    slot: str
    ip: str
    port: int
    state: str  # ready, drain or maint
    weight: int


class Replica:
    """One HAProxy pod. Knobs apply to the backends of one namespace, and need the stand-in."""

    def __init__(self, cluster: Cluster, dialect: Dialect, pod: Object) -> None:
        self.cluster, self.dialect, self.pod = cluster, dialect, pod
        self.name: str = name_of(pod)
        self.ip: str = pod["status"]["podIP"]
        self.address: Address = (self.ip, dialect.http_port)
        self.health_address: Address = (self.ip, dialect.healthz_port)
        self._containers = [container["name"] for container in pod["spec"]["containers"]]
        self._has_knobs = dialect.preset not in cluster.images and not pod["spec"].get("hostNetwork")
        self._pid = 0

    def __repr__(self) -> str:
        return f"Replica({self.name})"

    def lag(self, ns: str, seconds: float, stale_file: bool = False) -> None:
        self._control(namespace=ns, lag=seconds, stale_file=stale_file)

    def freeze(self, ns: str, stale_file: bool = False) -> None:
        """Send no more runtime commands. With `stale_file`, a reload does not help either."""
        self._control(namespace=ns, frozen=True, stale_file=stale_file)

    def freeze_standalone(self, ns: str) -> None:
        self._control(namespace=ns, skip_standalone=True)

    def skip_slots(self, ns: str, count: int) -> None:
        """Leave the first slots empty from now on, so that replicas number the same pod differently."""
        self._control(namespace=ns, skip_slots=count)

    def thaw(self, ns: str) -> None:
        """Reset every knob and catch up."""
        self._control(namespace=ns, reset=True)

    def reload(self) -> None:
        """Reload as for an unrelated Ingress: runtime state is lost, but lags and freezes stay."""
        if self._has_knobs:
            self._control(reload=True)
            return
        before = self.workers()[0]
        with contextlib.suppress(ConnectionResetError):
            self.master("reload")
        wait_for(lambda: self.workers()[0] != before, "a new worker", ignore=(OSError, IndexError))

    def _control(self, reset: bool = False, **request: object) -> None:
        if not self._has_knobs:
            raise RigError("only the stand-in controller has knobs, and not on the host's network")
        with socket.create_connection((self.ip, CONTROL_PORT), timeout=60) as control:
            control.sendall(json.dumps(request | {"reset": reset}).encode() + b"\n")
            if not control.recv(16):
                raise RigError(f"{self.name} did not take {request}")

    def _process(self) -> Path:
        if not Path(f"/proc/{self._pid}").exists():
            self._pid = self.cluster.container_pid(self.pod, SIDECAR if SIDECAR in self._containers else None)
        return Path(f"/proc/{self._pid}")

    def master(self, command: str) -> str:
        """Send one line to the master CLI. Start it with "@1 " to reach the current worker."""
        root, path = self._process() / "root", self.dialect.master_socket
        # An absolute link would be resolved outside the container.
        path = path.removeprefix("/var") if (root / "var/run").is_symlink() else path
        with socket.socket(socket.AF_UNIX) as master:
            master.settimeout(10)
            master.connect(f"{root}{path}")
            master.sendall(f"{command}\n".encode())
            master.shutdown(socket.SHUT_WR)
            return master.makefile().read()

    def _ask(self, command: str, expected: str) -> str:
        # Any test may cause a reload, which cuts the master's connections.
        def complete() -> str | None:
            reply = self.master(command)
            return reply if expected in reply and reply.endswith("\n") else None

        return wait_for(complete, f"{self.name} to answer {command}", 20, 0.05, ignore=(OSError,))

    def workers(self) -> list[int]:
        """Pids inside the container: the current worker, then the old ones."""
        return [int(pid) for pid in re.findall(r"^(\d+)\s+worker", self._ask("show proc", "# workers"), re.M)]

    def servers(self, ns: str) -> list[Server]:
        """The current worker's servers for a namespace, without the free slots."""
        servers = []
        for row in map(str.split, self._ask("@1 show servers state", "# be_id").splitlines()):
            if len(row) > 18 and re.match(f"(_tcp_|hug_)?{ns}_", row[1]) and row[4] != "127.0.0.1":
                admin = int(row[6])
                state = "maint" if admin & 0x23 else "drain" if admin & 0x18 else "ready"
                servers.append(Server(row[1], row[3], row[4], int(row[18]), state, int(row[7])))
        return servers

    def reloads(self) -> int:
        return int(re.findall(r"^\d+\s+master\s+(\d+)", self._ask("show proc", "# workers"), re.M)[0])

    def routed(self, ns: str) -> set[str]:
        """The addresses that the current worker balances over."""
        return {server.ip for server in self.servers(ns) if server.state == "ready" and server.weight}

    def accepting(self) -> bool:
        """Whether the current worker listens for clients. Connecting to find out would be a new client."""
        rows = [line.split(",") for line in self._ask("@1 show stat -1 1 -1", "# pxname").splitlines()]
        return any(row[:1] == [self.dialect.http_frontend] and row[17] == "OPEN" for row in rows)

    def pause(self, stay_ready: bool = False) -> None:
        """SIGSTOP HAProxy's master and workers. Every test feels this, so it is for `alone` ones.

        The readiness probe gives up on it some 9 s later. With `stay_ready` only the master stops:
        drainer hears nothing, while the workers serve clients and the probe.
        """
        self._signal(signal.SIGSTOP, master_only=stay_ready)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int, master_only: bool = False) -> None:
        parents = self._haproxies()
        for pid, parent in parents.items():
            if not (master_only and parent in parents):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _haproxies(self) -> dict[int, int]:
        """The pid of each HAProxy process, and of its parent."""
        namespace, found = os.readlink(self._process() / "ns/pid"), {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/pid") == namespace:
                    pid, name, _, parent, *_ = (process / "stat").read_text().split()
                    if name == "(haproxy)":
                        found[int(pid)] = int(parent)
        return found

    def logs(self) -> str:
        return self.cluster.logs(self.pod, self.pod["metadata"]["namespace"], self._containers[0])


class Fleet(Workload):
    def __init__(
        self,
        cluster: Cluster,
        ns: str,
        preset: str = "haproxytech",
        replicas: int = 1,
        *,
        kind: str = "Deployment",
        watch_namespace: str = "",
        annotations: dict[str, str] | None = None,
        pod_spec: Object | None = None,
        maxconn: int = 4000,
        settings: dict[str, str] | None = None,
        publish_service: str = "",
        labels: dict[str, str] | None = None,
        container: Object | None = None,
        strategy: Object | None = None,
        host_network: bool = False,
        sidecar: bool = False,
        start_delay: float = 0,
    ) -> None:
        """Only a real controller takes `settings`, for its ConfigMap, and `publish_service`.

        Only the stand-in takes `start_delay`, and `sidecar`, which runs HAProxy in a second container.
        `container` is laid over the controller's.
        """
        self.dialect = BY_PRESET[preset]
        labels = labels or {"app.kubernetes.io/name": self.dialect.label}
        super().__init__(cluster, ns, self.dialect.label, kind, labels)
        self.container, self.strategy = container, strategy
        self.host_network, self.sidecar, self.start_delay = host_network, sidecar, start_delay
        self.preset, self.size, self.watch_namespace, self.maxconn = (
            preset,
            replicas,
            watch_namespace,
            maxconn,
        )
        self.annotations, self.pod_spec = annotations or {}, pod_spec
        self.settings, self.publish_service = settings or {}, publish_service

    @property
    def real(self) -> bool:
        return self.preset in self.cluster.images

    def deploy(self, wait: bool = True) -> "Fleet":
        """Create the fleet, or undo whatever has been changed in it."""
        if not self.cluster.find("serviceaccount", "default", self.ns):
            self.cluster.create_namespace(self.ns)
        real_image = self.cluster.images.get(self.preset)
        container, supporting = self._real_controller(real_image) if real_image else self._stand_in()
        container |= {
            "name": self.dialect.container,
            "ports": [{"name": "http", "containerPort": self.dialect.http_port}],
            "resources": {"requests": {"cpu": "20m"}},
            "readinessProbe": {
                "httpGet": {"path": "/healthz", "port": self.dialect.healthz_port},
                "periodSeconds": 1,
                "timeoutSeconds": 3,
            },
        }
        service = {"selector": self.labels, "ports": [{"name": "http", "port": 80, "targetPort": "http"}]}
        for thing in [*supporting, {"kind": "Service", "metadata": {"name": self.name}, "spec": service}]:
            ns = thing["metadata"].get("namespace", self.ns)
            self.cluster.apply(thing, None if thing["kind"].startswith("Cluster") else ns)
        container = merged(container, self.container)
        spec = self._with_sidecar(container) if self.sidecar else {"containers": [container]}
        spec |= {"hostNetwork": True} if self.host_network else {}
        workload = self.manifest(merged(spec, self.pod_spec), self.size, self.annotations)
        if self.strategy:
            workload["spec"]["strategy" if self.kind == "Deployment" else "updateStrategy"] = self.strategy
        if existing := self.cluster.find(self.kind, self.name, self.ns):
            # Keeping the mark of a restart saves rolling the fleet once more.
            marks = existing["spec"]["template"]["metadata"].get("annotations", {})
            kept = {key: value for key, value in marks.items() if key == self.RESTARTED_AT}
            workload["spec"]["template"]["metadata"]["annotations"] = kept
            self.cluster.replace(workload, self.ns)
        else:
            self.cluster.create(workload, self.ns)
        if wait:
            self.wait_rolled_out()
        return self

    def roll_to(self, annotations: dict[str, str] | None = None, sleep: int = 0) -> list[Object]:
        """Start a rollout to pods with these annotations and this preStop sleep. Returns the old pods."""
        old, at = self.pods(), "/spec/template"
        marks = {**(annotations or {}), self.RESTARTED_AT: str(time.time())}
        hook = {"preStop": {"sleep": {"seconds": sleep}}} if sleep else {}
        changes = {f"{at}/metadata/annotations": marks}
        changes |= {f"{at}/spec/containers/{n}/lifecycle": hook for n in range(1 + self.sidecar)}
        patch = [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
        self.cluster.patch(self.kind, self.name, patch, self.ns, how="json")
        return old

    def _stand_in(self) -> tuple[Object, list[Object]]:
        """The container, and the other objects that it needs."""
        env = {"PRESET": self.preset, "WATCH_NAMESPACE": self.watch_namespace, "MAXCONN": str(self.maxconn)}
        env |= {"HOST_NETWORK": "true"} if self.host_network else {}
        env |= {"START_DELAY": str(self.start_delay)} if self.start_delay else {}
        container = {
            "image": self.cluster.images["ingress"],
            "env": [{"name": name, "value": value} for name, value in env.items()],
        }
        rule = {
            "apiGroups": ["", "networking.k8s.io", "discovery.k8s.io"],
            "resources": ["services", "ingresses", "endpointslices"],
            "verbs": ["list", "watch"],
        }
        return container, self._permissions("rig-ingress", [rule])

    def _with_sidecar(self, container: Object) -> Object:
        """The two share the configuration and the sockets. The ports and the probe go with HAProxy."""
        socket_path, file = self.dialect.master_socket, "/etc/haproxy/haproxy.cfg"
        folders = {"config": os.path.dirname(file), "sockets": os.path.dirname(socket_path)}
        both = container | {"volumeMounts": [{"name": n, "mountPath": at} for n, at in folders.items()]}
        start = f"until [ -f {file} ]; do sleep 0.05; done; exec haproxy -W -db -S {socket_path} -f {file}"
        own = {"args": [f"--master-socket={socket_path}"], "ports": None, "readinessProbe": None}
        return {
            "containers": [merged(both, own), both | {"name": SIDECAR, "command": ["/bin/sh", "-c", start]}],
            "volumes": [{"name": name, "emptyDir": {}} for name in folders],
        }

    def _real_controller(self, image: str) -> tuple[Object, list[Object]]:
        """As _stand_in, for the image given to --controller."""
        real = RealController(
            self.preset, image, self.ns, self.name, self.watch_namespace, self.publish_service, self.settings
        )
        return real.container(), [real.config_map(), *self._permissions("rig-real-ingress", RULES)]

    def _permissions(self, name: str, rules: list[Object]) -> list[Object]:
        role = {"kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}
        binding = {
            "kind": "ClusterRoleBinding",
            "metadata": {"name": f"{name}-{self.ns}"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": self.ns}],
        }
        return [role, binding]

    @property
    def replicas(self) -> list[Replica]:
        """The ready replicas as of now, by name."""
        return [Replica(self.cluster, self.dialect, pod) for pod in self.pods() if is_ready(pod)]

    def addresses(self) -> list[Address]:
        return [replica.address for replica in self.replicas]

    def service_address(self) -> Address:
        """The way in through kube-proxy."""
        return self.cluster.get("service", self.name, self.ns)["spec"]["clusterIP"], 80

    def new_service_address(self) -> Address:
        """A way in through kube-proxy that nothing has used.

        The kernel remembers an unanswered connection for two minutes, and sends a later one from the same
        port to the same dead end. So one scene's losses would turn up in the next, and so would the probes
        that come before kube-proxy's rules. Those go to a port of their own.
        """
        ports = [{"name": f"p{port}", "port": port, "targetPort": "http"} for port in (80, 81)]
        spec = {"selector": self.labels, "ports": ports}
        service = {"kind": "Service", "metadata": {"generateName": "way-in-"}, "spec": spec}
        ip = self.cluster.create(service, self.ns)["spec"]["clusterIP"]
        wait_for(lambda: socket.create_connection((ip, 81), 0.3).close() or True, ip, ignore=(OSError,))
        return ip, 80

    def restore(self) -> None:
        """Undo what a test did to this fleet. Cheap when it did nothing."""
        self.deploy(wait=False)
        for pod in self.pods():
            if pod["metadata"].get("finalizers") and not self.annotations:
                # Armed by an annotation that is gone now.
                self.cluster.patch("pod", name_of(pod), {"metadata": {"finalizers": None}}, self.ns)
                self.cluster.delete("pod", name_of(pod), self.ns, grace=1)
            elif "podIP" in pod["status"]:
                with contextlib.suppress(OSError, KeyError):
                    Replica(self.cluster, self.dialect, pod).resume()


def default_fleets(cluster: Cluster) -> list[Fleet]:
    return [Fleet(cluster, *settings) for settings in DEFAULT_FLEETS]
