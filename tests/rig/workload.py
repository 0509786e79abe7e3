"""What apps and fleets have in common: a Deployment, StatefulSet, DaemonSet or ReplicaSet."""

from datetime import UTC, datetime

from tests.rig.cluster import Cluster
from tests.rig.kube import Object, is_terminating, name_of


class Workload:
    RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"

    def __init__(self, cluster: Cluster, ns: str, name: str, kind: str, labels: dict[str, str]) -> None:
        self.cluster, self.ns, self.name, self.kind, self.labels = cluster, ns, name, kind, labels

    def manifest(self, pod_spec: Object, replicas: int, annotations: dict[str, str]) -> Object:
        spec = {
            "selector": {"matchLabels": self.labels},
            "template": {"metadata": {"labels": self.labels}, "spec": pod_spec},
        }
        if self.kind != "DaemonSet":
            spec["replicas"] = replicas
        if self.kind == "StatefulSet":
            spec |= {"serviceName": self.name, "podManagementPolicy": "Parallel"}
        return {"kind": self.kind, "metadata": {"name": self.name, "annotations": annotations}, "spec": spec}

    def pods(self, terminating: bool = False) -> list[Object]:
        """By name. Terminating ones are left out unless asked for."""
        selector = ",".join(f"{key}={value}" for key, value in self.labels.items())
        pods = self.cluster.list("pod", self.ns, selector)
        return [pod for pod in pods if terminating or not is_terminating(pod)]

    def patch(self, patch: Object) -> Object:
        return self.cluster.patch(self.kind, self.name, patch, self.ns)

    def annotate(self, annotations: dict[str, str | None]) -> None:
        """Annotate the workload itself, which rolls nothing."""
        self.patch({"metadata": {"annotations": annotations}})

    def scale(self, replicas: int, wait: bool = True) -> None:
        self.patch({"spec": {"replicas": replicas}})
        if wait:
            self.wait_rolled_out()

    def restart(self, wait: bool = True, timeout: float = 180) -> list[Object]:
        """Do what `kubectl rollout restart` does. Returns the old pods, by default once they are gone."""
        old = self.pods()
        mark = {self.RESTARTED_AT: datetime.now(UTC).isoformat()}
        self.patch({"spec": {"template": {"metadata": {"annotations": mark}}}})
        if wait:
            self.wait_rolled_out(timeout)
        return old

    def wait_rolled_out(self, timeout: float = 180) -> list[Object]:
        return self.cluster.wait_rolled_out(self.kind, self.name, self.ns, timeout)

    def events(self, pod: Object | str | None = None, reason: str = "") -> list[Object]:
        return self.cluster.events(self.ns, pod and name_of(pod), reason)
