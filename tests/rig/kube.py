"""A small synchronous client for the API server. Objects are plain dicts."""

from __future__ import annotations

import http.client
import json
import select
import ssl
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from tests.rig import config
from tests.rig.shell import wait_for

Object = dict[str, Any]

_KINDS = {
    "v1": "Pod Service Endpoints Event Secret ConfigMap ServiceAccount Namespace Node ResourceQuota "
    "LimitRange",
    "apps/v1": "Deployment ReplicaSet StatefulSet DaemonSet",
    "batch/v1": "Job CronJob",
    "policy/v1": "PodDisruptionBudget",
    "networking.k8s.io/v1": "Ingress IngressClass NetworkPolicy",
    "discovery.k8s.io/v1": "EndpointSlice",
    "coordination.k8s.io/v1": "Lease",
    "rbac.authorization.k8s.io/v1": "Role RoleBinding ClusterRole ClusterRoleBinding",
    "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration ValidatingWebhookConfiguration "
    "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
}
_VERSIONS = {kind.lower(): version for version, kinds in _KINDS.items() for kind in kinds.split()}
_PATCH_TYPES = {"merge": "merge-patch", "json": "json-patch", "strategic": "strategic-merge-patch"}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


def name_of(thing: Object | str) -> str:
    return thing if isinstance(thing, str) else thing["metadata"]["name"]


def is_terminating(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def is_ready(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return not is_terminating(pod) and any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def merged(base: Object, overrides: Object | None) -> Object:
    """`base` with `overrides` laid over it: dicts merge, None removes, the rest replaces."""
    result = dict(base)
    for key, value in (overrides or {}).items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def path_of(kind: str, name: str = "", ns: str | None = None, version: str | None = None) -> str:
    kind = kind.lower()
    version = version or _VERSIONS[kind]
    if kind.endswith("y"):
        plural = kind[:-1] + "ies"
    else:
        plural = kind + ("es" if kind.endswith("ss") else "" if kind.endswith("s") else "s")
    parts = ["api" if version == "v1" else "apis", version, ns and f"namespaces/{ns}", plural, name]
    return "/" + "/".join(filter(None, parts))


class Kube:
    """Safe to share between threads. Kinds are singular, in any case; `name` may be "NAME/status"."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def warnings(self) -> list[str]:
        """The admission warnings that came with this thread's last request."""
        return self._local.warnings

    def request(
        self, method: str, path: str, body: Any = None, content_type: str = "application/json", **query: Any
    ) -> Any:
        if query := {key: value for key, value in query.items() if value is not None}:
            path += "?" + urlencode(query)
        headers = {"Authorization": f"Bearer {config.ADMIN_TOKEN}", "Content-Type": content_type}
        connection = self._connection()
        try:
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except BaseException:
            connection.close()
            raise
        self._local.warnings = response.headers.get_all("Warning", [])
        reply = json.loads(text) if "json" in response.headers.get("Content-Type", "") else text
        if response.status >= 400:
            raise ApiError(response.status, reply.get("message", text) if isinstance(reply, dict) else text)
        return reply

    def _connection(self) -> http.client.HTTPSConnection:
        if not hasattr(self._local, "connection"):
            context = ssl.create_default_context(cafile=config.CA_FILE)
            self._local.connection = http.client.HTTPSConnection(
                config.NODE_IP, config.API_PORT, context=context, timeout=70
            )
        connection = self._local.connection
        if connection.sock:
            # An idle connection is readable only once the server has closed it.
            poll = select.poll()
            poll.register(connection.sock, select.POLLIN)
            if poll.poll(0):
                connection.close()
        return connection

    def get(self, kind: str, name: str, ns: str | None = None) -> Object:
        return self.request("GET", path_of(kind, name, ns))

    def find(self, kind: str, name: str, ns: str | None = None) -> Object | None:
        return self._unless_missing("GET", path_of(kind, name, ns))

    def list(
        self, kind: str, ns: str | None = None, labels: str | None = None, fields: str | None = None
    ) -> list[Object]:
        return self.request("GET", path_of(kind, ns=ns), labelSelector=labels, fieldSelector=fields)["items"]

    def create(self, thing: Object, ns: str | None = None, dry_run: bool = False) -> Object:
        """`apiVersion` may be left out for the usual kinds."""
        thing, path = self._locate(thing, "", ns)
        return self.request("POST", path, thing, dryRun="All" if dry_run else None)

    def replace(self, thing: Object, ns: str | None = None, subresource: str = "") -> Object:
        thing, path = self._locate(thing, f"{name_of(thing)}/{subresource}".rstrip("/"), ns)
        return self.request("PUT", path, thing)

    def apply(self, thing: Object, ns: str | None = None) -> Object:
        """Create or update, by server-side apply."""
        thing, path = self._locate(thing, name_of(thing), ns)
        return self.request(
            "PATCH", path, thing, "application/apply-patch+yaml", fieldManager="rig", force="true"
        )

    def patch(self, kind: str, name: str, patch: Any, ns: str | None = None, how: str = "merge") -> Object:
        return self.request("PATCH", path_of(kind, name, ns), patch, f"application/{_PATCH_TYPES[how]}+json")

    def delete(
        self, kind: str, name: str, ns: str | None = None, grace: int | None = None, dry_run: bool = False
    ) -> Object | None:
        """Does not wait. An empty name deletes all of that kind. None if it was not there."""
        options = {"gracePeriodSeconds": grace, "dryRun": ["All"] if dry_run else None}
        return self._unless_missing("DELETE", path_of(kind, name, ns), options)

    def evict(self, pod: str, ns: str) -> Object:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        return self.request("POST", path_of("pod", f"{pod}/eviction", ns), eviction)

    def wait(
        self, kind: str, name: str, ns: str | None, until: Callable[[Object], Any], timeout: float = 60
    ) -> Object:
        def check() -> Object | None:
            thing = self.find(kind, name, ns)
            return thing if thing and until(thing) else None

        return wait_for(check, f"{kind} {name} to reach the wanted state", timeout)

    def wait_gone(self, kind: str, name: str, ns: str | None = None, timeout: float = 60) -> None:
        wait_for(lambda: not self.find(kind, name, ns), f"{kind} {name} to go", timeout)

    def wait_rolled_out(self, kind: str, name: str, ns: str, timeout: float = 120) -> list[Object]:
        """Wait until a workload's pods are all current and ready, and the old ones gone."""

        def check() -> bool:
            workload = self.get(kind, name, ns)
            spec, status = workload["spec"], workload.get("status", {})
            wanted = spec.get("replicas", 1)
            updated = status.get("updatedReplicas", status.get("updatedNumberScheduled", 0))
            if workload["kind"] == "ReplicaSet":
                updated = wanted
            if status.get("observedGeneration") != workload["metadata"]["generation"] or updated != wanted:
                return False
            selector = ",".join(f"{key}={value}" for key, value in spec["selector"]["matchLabels"].items())
            pods[:] = self.list("pod", ns, selector)
            return len(pods) == wanted and all(map(is_ready, pods))

        pods: list[Object] = []
        wait_for(check, f"{kind} {ns}/{name} to roll out", timeout, interval=0.2)
        return pods

    def events(self, ns: str | None, about: Object | str | None = None, reason: str = "") -> list[Object]:
        fields = [about and f"involvedObject.name={name_of(about)}", reason and f"reason={reason}"]
        events = self.list("event", ns, fields=",".join(filter(None, fields)))
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def wait_event(
        self, ns: str | None, about: Object | str | None, reason: str, timeout: float = 30
    ) -> Object:
        return wait_for(lambda: self.events(ns, about, reason), f"a {reason} Event", timeout, 0.2)[0]

    def logs(self, pod: Object | str, ns: str, container: str | None = None, previous: bool = False) -> str:
        path = path_of("pod", f"{name_of(pod)}/log", ns)
        return self.request("GET", path, container=container, previous="true" if previous else None)

    def _unless_missing(self, method: str, path: str, body: Any = None) -> Object | None:
        try:
            return self.request(method, path, body)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    @staticmethod
    def _locate(thing: Object, name: str, ns: str | None) -> tuple[Object, str]:
        version = thing.get("apiVersion") or _VERSIONS[thing["kind"].lower()]
        path = path_of(thing["kind"], name, ns or thing["metadata"].get("namespace"), version)
        return thing | {"apiVersion": version}, path
