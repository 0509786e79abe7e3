"""HAProxy fleets: a Deployment or DaemonSet of ingress controllers, and a handle on each replica."""

import contextlib
import json
import os
import re
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.dialects import CONTROL_PORT, DIALECTS, Dialect
from tests.rig.kube import Object, is_ready, merged, name_of
from tests.rig.real_controllers import RULES, RealController
from tests.rig.shell import wait_for
from tests.rig.workload import Workload

DEFAULT_FLEETS = (("ingress-ht", "haproxytech", 3), ("ingress-jm", "haproxy-ingress", 1))
Address = tuple[str, int]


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
        if self.dialect.preset not in self.cluster.images:
            self._control(reload=True)
            return
        before = self.workers()[0]
        with contextlib.suppress(ConnectionResetError):
            self.master("reload")
        wait_for(lambda: self.workers()[0] != before, "a new worker", ignore=(OSError, IndexError))

    def _control(self, reset: bool = False, **request: object) -> None:
        if self.dialect.preset in self.cluster.images:
            raise RigError("only the stand-in controller has knobs")
        with socket.create_connection((self.ip, CONTROL_PORT), timeout=60) as control:
            control.sendall(json.dumps(request | {"reset": reset}).encode() + b"\n")
            if not control.recv(16):
                raise RigError(f"{self.name} did not take {request}")

    def _process(self) -> Path:
        if not Path(f"/proc/{self._pid}").exists():
            self._pid = self.cluster.container_pid(self.pod, self.dialect.container)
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
            if len(row) > 18 and row[1].removeprefix("_tcp_").startswith(f"{ns}_") and row[4] != "127.0.0.1":
                admin = int(row[6])
                state = "maint" if admin & 0x23 else "drain" if admin & 0x18 else "ready"
                servers.append(Server(row[1], row[3], row[4], int(row[18]), state, int(row[7])))
        return servers

    def routed(self, ns: str) -> set[str]:
        """The addresses that the current worker balances over."""
        return {server.ip for server in self.servers(ns) if server.state == "ready" and server.weight}

    def pause(self) -> None:
        """SIGSTOP HAProxy's master and workers. Every test feels this, so it is for `alone` ones."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        namespace = os.readlink(self._process() / "ns/pid")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (
                    os.readlink(process / "ns/pid") == namespace
                    and (process / "comm").read_text() == "haproxy\n"
                ):
                    os.kill(int(process.name), number)

    def logs(self) -> str:
        return self.cluster.logs(self.pod, self.pod["metadata"]["namespace"], self.dialect.container)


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
    ) -> None:
        """Only a real controller takes `settings`, for its ConfigMap, and `publish_service`."""
        self.dialect = DIALECTS[preset]
        super().__init__(
            cluster, ns, self.dialect.label, kind, {"app.kubernetes.io/name": self.dialect.label}
        )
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
        workload = self.manifest(
            merged({"containers": [container]}, self.pod_spec), self.size, self.annotations
        )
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

    def _stand_in(self) -> tuple[Object, list[Object]]:
        """The container, and the other objects that it needs."""
        env = {"PRESET": self.preset, "WATCH_NAMESPACE": self.watch_namespace, "MAXCONN": str(self.maxconn)}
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
