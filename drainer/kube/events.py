"""Kubernetes Events, each recorded once however many leaders try."""

import hashlib
import logging
from datetime import UTC, datetime
from typing import NamedTuple

from drainer.core.pod import Pod
from drainer.kube.api import Api, ApiError, path

log = logging.getLogger(__name__)

_VERSIONS = {"Ingress": "networking.k8s.io/v1"}


class Subject(NamedTuple):
    kind: str
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, pod: Pod) -> "Subject":
        return cls("Pod", pod.namespace, pod.name, pod.uid)


class Events:
    def __init__(self, api: Api, instance: str) -> None:
        self._api, self._instance = api, instance

    async def record(
        self, subject: Subject, reason: str, message: str, *, once: object, warning: bool = False
    ) -> bool:
        """`once` identifies the occasion. False if it is on record already. Never raises."""
        digest = hashlib.sha256(f"{subject.uid}/{once}".encode()).hexdigest()[:16]
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"name": f"{subject.name[:200].rstrip('.-')}.{digest}"},
            "involvedObject": {"apiVersion": _VERSIONS.get(subject.kind, "v1"), **subject._asdict()},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "drainer"},
            "reportingComponent": "drainer",
            "reportingInstance": self._instance,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.request("POST", path("events", subject.namespace), body=body, timeout=2)
        except ApiError as error:
            if error.status == 409:
                return False
            if "being terminated" not in str(error):  # a namespace that is going takes no new objects
                log.warning("cannot record the %s Event: %s", reason, error)
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s %s/%s: %s", reason, subject.namespace, subject.name, message)
        return True
