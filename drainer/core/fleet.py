"""Which pods are replicas, and how each stands in its fleet."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from drainer.core.pod import Pod
from drainer.core.report import UNLISTED

UNROUTED = "its fleet had no backend for this pod when last read, and no Ingress has changed since"


class Relief(Enum):
    """Who takes a replica's clients if it goes."""

    READY = auto()  # another replica is ready
    COMING = auto()  # another is starting
    ABSENT = auto()  # there is no other, though one may be about to be created
    BLOCKED = auto()  # no other can start until this one has gone


@dataclass(frozen=True, slots=True)
class Standing:
    relief: Relief = Relief.READY
    unready_since: float = math.inf  # a Kubernetes timestamp; minus infinity if it has never been ready


class Listing(NamedTuple):
    """The pods that match one fleet's selector."""

    namespace: str
    selector: str
    pods: Collection[Pod]
    current: bool


class Membership(NamedTuple):
    pod: Pod
    fleet: int  # its place among the listings
    standing: Standing


def replicas_of(listings: Sequence[Listing], wall: float) -> tuple[dict[str, Membership], list[str]]:
    """The replicas by UID, and the reasons why there may be others."""
    gaps = [] if listings else ["no HAProxy fleet is configured (haproxy.fleets)"]
    found = {}
    for number, listing in enumerate(listings):
        # One past its own deletionTimestamp is on a dead node, whatever its status still says.
        alive = [
            pod
            for pod in listing.pods
            if pod.running and pod.ips and (pod.deleted_at is None or wall < pod.deleted_at + 1)
        ]
        staying = [pod for pod in listing.pods if not pod.terminating]
        for pod in alive:
            unready_since = math.inf if pod.ready else pod.unready_since or -math.inf
            found[pod.uid] = Membership(pod, number, Standing(_relief(pod, staying), unready_since))
        if not listing.current:
            gaps.append(f"the replicas in {listing.namespace} {UNLISTED}")
        elif not alive:
            gaps.append(f"no running replica in {listing.namespace} matches {listing.selector}")
    return found, gaps


def _relief(pod: Pod, staying: Collection[Pod]) -> Relief:
    others = [other for other in staying if other.uid != pod.uid]
    if any(other.ready for other in others):
        return Relief.READY
    others = [other for other in others if not other.ended]
    if pod.binds_host_port:
        return Relief.COMING if any(other.node not in ("", pod.node) for other in others) else Relief.BLOCKED
    return Relief.COMING if others else Relief.ABSENT


def is_same_haproxy(before: Pod, now: Pod) -> bool:
    """A new container is a new HAProxy, though its process ids may repeat."""
    return (before.running, before.ips) == (now.running, now.ips)


def excuse(
    standing: Standing,
    namespaces: Collection[str],
    namespace: str | None,
    timeout: float,
    wall: float,
    silent_for: float = math.inf,
    unrouted: bool = False,
) -> str:
    """Why an unreadable replica holds no drain in `namespace`, or "" if it does."""
    if namespaces and namespace is not None and namespace not in namespaces:
        return f"its fleet does not route to namespace {namespace}"
    if unrouted:
        return UNROUTED
    if standing.unready_since == -math.inf:
        return "it has never been ready"
    # An unready replica may serve for long, as in its own drain. One that answered lately is not dead.
    if min(wall - standing.unready_since, silent_for) > timeout:
        return "it has been unready and silent for longer than drainTimeout"
    return ""
