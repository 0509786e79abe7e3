"""The objects of one installation, by name."""

from dataclasses import dataclass
from typing import Any

from drainer.core.objects import Object
from drainer.kube.api import Api, ApiError, path

WEBHOOK_CONFIGURATIONS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")


@dataclass(frozen=True)
class Install:
    api: Api
    namespace: str
    name: str  # of the Deployment, Service, ConfigMap, Lease and both webhook configurations

    @property
    def secret(self) -> str:
        return f"{self.name}-tls"

    @property
    def state(self) -> str:
        return f"{self.name}-state"

    @property
    def host(self) -> str:
        return f"{self.name}.{self.namespace}.svc"

    @property
    def username(self) -> str:
        return f"system:serviceaccount:{self.namespace}:{self.name}"

    async def metadata(self, name: str) -> dict[str, Any]:
        """For an object that drainer creates. Its Deployment owns it, so it goes with an uninstall."""
        owner = await self.api.get(Object, path("deployments", self.namespace, self.name), metadata_only=True)
        if owner is None and self.api.in_cluster:
            raise ApiError(404, f"Deployment {self.name} has been deleted")
        reference = {"apiVersion": "apps/v1", "kind": "Deployment", "name": self.name}
        return {
            "name": name,
            "labels": {"app.kubernetes.io/name": "drainer"},
            "ownerReferences": [{**reference, "uid": owner.metadata.uid}] if owner else [],
        }
