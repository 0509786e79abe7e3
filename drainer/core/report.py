"""What the leader tells the command line, at /status, /drift and /routes."""

from drainer.core.objects import Model
from drainer.core.reach import Fault

# What a new leader says of a replica, and of a fleet, until its first attempt has ended.
UNREAD, UNLISTED = "not read yet", "are not listed yet"


class TrackReport(Model):
    replica: str
    sessions: int | None
    routed: bool
    waiting_for: str
    streams: int = 0  # sessions past `streamAfter`, which are left to the app
    excused: str = ""  # why this replica holds nothing, though it cannot be read


class DrainReport(Model):
    namespace: str
    name: str
    armed: bool
    seconds: float
    seconds_left: float
    waiting_for: str
    trace_id: str
    replicas: list[TrackReport]
    refusal: str = ""  # the API server's words, while it will not let the finalizer go


class ReplicaReport(Model):
    name: str  # namespace/pod
    reachable: bool
    error: str
    version: str
    master: bool  # False through a stats socket, which cannot see old workers
    old_workers: int


class StatusReport(Model):
    leader: str
    gaps: list[str]
    replicas: list[ReplicaReport]
    drains: list[DrainReport]
    webhooks: Fault | None = None  # why the API server does not reach them, or why that is not known

    @property
    def provisional(self) -> bool:
        """It would call a replica or a fleet faulty that has not been tried."""
        return any(r.error == UNREAD for r in self.replicas) or any(g.endswith(UNLISTED) for g in self.gaps)


class LiveReport(Model):
    replica: str
    live: list[str]
    stale: list[str]
    missing: list[str]
    drifted: bool  # the difference has lasted long enough not to be lag


class BackendReport(Model):
    backend: str
    namespace: str
    service: str
    expected: list[str]
    replicas: list[LiveReport]

    @property
    def drifted(self) -> bool:
        return any(replica.drifted for replica in self.replicas)


class UnjudgedReport(Model):
    backend: str
    namespace: str  # "" where its name does not tell
    reason: str


class DriftReport(Model):
    gaps: list[str]
    unreachable: list[str]
    backends: list[BackendReport]
    unjudged: tuple[UnjudgedReport, ...] = ()


class ServiceReport(Model):
    namespace: str
    name: str
    selector: dict[str, str]


class RoutesReport(Model):
    addresses: list[str]  # every IP that some replica sends to
    by_cluster_ip: list[ServiceReport]  # HAProxy never sees the pods behind these
