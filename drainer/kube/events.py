"""Kubernetes Events, each recorded once however many leaders try."""

import asyncio
import contextvars
import hashlib
import logging
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from drainer.core.pod import Pod
from drainer.kube.api import Api, ApiError, path
from drainer.telemetry import metrics

log = logging.getLogger(__name__)

_VERSIONS = {"Ingress": "networking.k8s.io/v1"}
_MOST_WAITING, _SENDERS = 10_000, 4
# A caller waits this long to hear whether its Event is new. The Event itself is tried for far longer.
_CALLER_WAITS, _TRIED_FOR = 2.0, 600.0


class Subject(NamedTuple):
    kind: str
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, pod: Pod) -> "Subject":
        return cls("Pod", pod.namespace, pod.name, pod.uid)


@dataclass(slots=True)
class _Event:
    subject: Subject
    name: str
    reason: str
    message: str
    warning: bool
    at: float
    new: asyncio.Future[bool]
    give_up: float | None = None  # set by its first failure


class Events:
    """They wait in a bounded queue, behind releases, and are tried again while the API server is busy."""

    def __init__(self, api: Api, instance: str) -> None:
        self._api, self._instance = api, instance
        self._waiting: deque[_Event] = deque()
        self._admitted = 0  # of those waiting, how many have let the releases go first
        self._senders: set[asyncio.Task[None]] = set()

    async def record(
        self, subject: Subject, reason: str, message: str, *, once: object, warning: bool = False
    ) -> bool:
        """`once` identifies the occasion. False if it is known to be on record already. Never raises."""
        digest = hashlib.sha256(f"{subject.uid}/{once}".encode()).hexdigest()[:16]
        name, new = f"{subject.name[:200].rstrip('.-')}.{digest}", asyncio.get_running_loop().create_future()
        event = _Event(subject, name, reason, message[:1024], warning, self._api.wall(), new)
        if len(self._waiting) >= _MOST_WAITING:
            self._drop(event, f"{_MOST_WAITING} others are waiting")
        else:
            self._waiting.append(event)
            self._senders = {sender for sender in self._senders if not sender.done()}
            if len(self._senders) < _SENDERS:
                self._senders.add(asyncio.create_task(self._send_all(), context=contextvars.Context()))
            if (await asyncio.wait([new], timeout=_CALLER_WAITS))[0] and not new.result():
                return False
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s %s/%s: %s", reason, subject.namespace, subject.name, message)
        return True

    async def _send_all(self) -> None:
        while self._waiting:
            if not self._admitted:  # all at once, as releases that are refused never stop coming
                await self._api.after_releases()
                self._admitted = self._admitted or len(self._waiting)
                continue
            event, self._admitted = self._waiting.popleft(), self._admitted - 1
            try:
                await self._send(event)
            except ApiError as error:
                if error.status == 409:  # after a failure, it may be the earlier try that landed
                    event.new.set_result(event.give_up is not None)
                    continue
                event.give_up = event.give_up or time.monotonic() + _TRIED_FOR
                if (error.status in (0, 429) or error.status >= 500) and time.monotonic() < event.give_up:
                    await asyncio.sleep(error.retry_after or 1)
                    self._waiting.append(event)
                    continue
                self._drop(event, str(error))
            event.new.set_result(True)

    async def _send(self, event: _Event) -> None:
        subject, at = event.subject, datetime.fromtimestamp(event.at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"name": event.name},
            "involvedObject": {"apiVersion": _VERSIONS.get(subject.kind, "v1"), **subject._asdict()},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "drainer"},
            "reportingComponent": "drainer",
            "reportingInstance": self._instance,
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        }
        await self._api.request("POST", path("events", subject.namespace), body=body)

    def _drop(self, event: _Event, why: str) -> None:
        metrics.EVENTS_DROPPED.inc()
        # A namespace that is going takes no new objects, which is nobody's fault.
        level = logging.DEBUG if "being terminated" in why else logging.WARNING
        log.log(level, "dropping the %s Event of %s: %s", event.reason, event.subject.name, why)
