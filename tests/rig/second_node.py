"""A second node that a test can cut off or kill. Only pods with TOLERATION run there."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.rig import config, node, node2
from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.fleet import Fleet
from tests.rig.kube import ApiError, Object, is_ready, name_of
from tests.rig.shell import run, wait_for

TOLERATION = {"tolerations": [{"key": node2.TAINT, "operator": "Exists"}]}
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc")
# Otherwise this controller is off. Both kubelets renew their Leases every second.
_LIFECYCLE = """--leader-elect=false --secure-port=0 --controllers=node-lifecycle-controller
    --node-monitor-period=1s --node-monitor-grace-period=10s"""


class SecondNode:
    name = node2.NAME

    def __init__(self, cluster: Cluster, pid: int) -> None:
        self._cluster, self._pid = cluster, pid

    def load(self, *references: str) -> None:
        """Copy images from the first node."""
        file, ctr = node2.FOLDER / "images.tar", ("ctr", "--namespace=k8s.io", "images")
        run(*ctr, "export", file, *references)
        inside = ("nsenter", f"--target={self._pid}", *_NAMESPACES)
        wait_for(lambda: run(*inside, *ctr, "list"), "its containerd", ignore=(RigError,))
        run(*inside, *ctr, "import", file)
        file.unlink()

    def add_replica(self, fleet: Fleet) -> Object:
        """One more ready replica of the fleet, here. No ReplicaSet owns it."""
        template = self._cluster.get(fleet.kind, fleet.name, fleet.ns)["spec"]["template"]
        metadata = {"name": f"on-{self.name}", "labels": fleet.labels}
        spec = template["spec"] | TOLERATION | {"nodeName": self.name}
        self._cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec}, fleet.ns)
        return self._cluster.wait("pod", metadata["name"], fleet.ns, is_ready)

    def cut(self) -> None:
        """All keeps running, and no packet comes or goes."""
        run("ip", "link", "set", self.name, "nomaster", check=False)

    def reconnect(self) -> None:
        run("ip", "link", "set", self.name, "master", "cni0")

    def kill(self) -> None:
        """As a loss of power does, with no connection closed."""
        self.cut()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)


@contextlib.contextmanager
def _process(log: str, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    with (config.LOGS / f"{log}.log").open("a") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _forget(cluster: Cluster) -> None:
    run("ip", "link", "delete", node2.NAME, check=False)
    cluster.delete("node", node2.NAME)
    for pod in cluster.list("pod", fields=f"spec.nodeName={node2.NAME}"):
        ns = pod["metadata"]["namespace"]
        cluster.delete("pod", name_of(pod), ns, grace=0)
        with contextlib.suppress(ApiError):
            cluster.patch("pod", name_of(pod), {"metadata": {"finalizers": None}}, ns)
    shutil.rmtree(node2.FOLDER)


@contextlib.contextmanager
def second_node(cluster: Cluster) -> Iterator[SecondNode]:
    """It can run the app and the stand-in controller. It is for `alone` tests."""
    node2.FOLDER.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget, cluster)
        unshare = ("unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc")
        launcher = stack.enter_context(_process(node2.NAME, *unshare, sys.executable, "-m", node2.__name__))
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        pid = int(wait_for(children.read_text, "its first process", interval=0.02))
        run("ip", "link", "add", node2.NAME, "type", "veth", "peer", "name", node2.UPLINK, "netns", pid)
        run("ip", "link", "set", node2.NAME, "master", "cni0", "up")
        # An earlier second node had these addresses, on other interfaces.
        run("ip", "neigh", "flush", "to", f"{node2.IP}/24")
        lifecycle = f"{node.FAST_CLIENT} {_LIFECYCLE}".split()
        stack.enter_context(_process("node-lifecycle", "kube-controller-manager", *lifecycle))
        second = SecondNode(cluster, pid)
        second.load(node.PAUSE_IMAGE, cluster.images["app"], cluster.images["ingress"])
        cluster.wait(
            "node", second.name, None, lambda n: is_ready(n) and len(n["spec"].get("taints", [])) == 1
        )
        yield second
