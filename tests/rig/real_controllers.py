"""The arguments, permissions and objects that a real ingress controller's image needs in the rig.

Only what the rig needs differs from each controller's defaults: it serves Ingresses that have no class,
and it leaves their status alone unless a test asks it to publish.
"""

from dataclasses import dataclass

from tests.rig.kube import Object

_READ = ["get", "list", "watch"]
_CORE = ["configmaps", "endpoints", "namespaces", "nodes", "pods", "secrets", "services"]
RULES = [
    {"apiGroups": [""], "resources": _CORE, "verbs": _READ},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]},
    {"apiGroups": ["apps"], "resources": ["daemonsets", "deployments", "replicasets"], "verbs": _READ},
    {"apiGroups": ["apiextensions.k8s.io"], "resources": ["customresourcedefinitions"], "verbs": _READ},
    {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]},
    {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": _READ},
    {"apiGroups": ["networking.k8s.io"], "resources": ["ingresses", "ingressclasses"], "verbs": _READ},
    {"apiGroups": ["networking.k8s.io"], "resources": ["ingresses/status"], "verbs": ["update", "patch"]},
]
_POD_FIELDS = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace", "POD_IP": "status.podIP"}
# Left alone, each HAProxy would size itself to the whole machine.
_SMALL = {
    "haproxytech": {"nbthread": "2", "maxconn": "4000"},
    "haproxy-ingress": {"nbthread": "2", "max-connections": "4000"},
}


@dataclass(frozen=True)
class RealController:
    preset: str
    image: str
    ns: str
    name: str
    watch_namespace: str
    publish_service: str
    settings: dict[str, str]

    @property
    def _config_namespace(self) -> str:
        # haproxy-ingress sees nothing outside the namespace that it watches, not even its own ConfigMap.
        return self.watch_namespace or self.ns

    def config_map(self) -> Object:
        metadata = {"name": self.name, "namespace": self._config_namespace}
        return {"kind": "ConfigMap", "metadata": metadata, "data": _SMALL[self.preset] | self.settings}

    def container(self) -> Object:
        user = 1000 if self.preset == "haproxytech" else 99
        return {
            "image": self.image,
            "imagePullPolicy": "Never",
            "args": self._arguments(),
            "env": [
                {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in _POD_FIELDS.items()
            ],
            "securityContext": {"runAsUser": user, "runAsGroup": user},
        }

    def _arguments(self) -> list[str]:
        arguments = [f"--configmap={self._config_namespace}/{self.name}"]
        if self.preset == "haproxytech":
            watch, no_status = "--namespace-whitelist", "--disable-ingress-status-update"
        else:
            watch, no_status = "--watch-namespace", "--update-status=false"
            arguments.append("--watch-ingress-without-class")
        if self.watch_namespace:
            arguments.append(f"{watch}={self.watch_namespace}")
        publish = f"--publish-service={self.ns}/{self.publish_service}"
        return [*arguments, publish if self.publish_service else no_status]
