"""Whether one pod is clear on one replica, worked out from poll after poll."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from drainer.core.ledger import SETTLE, Ledger
from drainer.core.servers import Address, SlotKey, Stat, Target

# The most notes that one replica adds to a trace; a reload loop could otherwise add thousands.
_MOST_NOTES = 64
# A census misses a slot whose only session is in a connect retry. So it is taken again, within SETTLE.
RECOUNT = 1.05


@dataclass(frozen=True, slots=True)
class Worker:
    pid: int
    current: bool
    ledger: Ledger
    stat: Stat


@dataclass(frozen=True, slots=True)
class View:
    """One complete poll of a replica. `at` is when it began, and `done` when it ended."""

    at: float
    done: float
    workers: list[Worker]
    pools_follow_slots: bool = False  # before 3.2, a pooled connection survives a change of address
    blind_since: float | None = None  # through a stats socket: when the only visible worker started

    @property
    def current(self) -> Worker:
        return next(worker for worker in self.workers if worker.current)


@dataclass(slots=True)
class Track:
    """What a drain knows of one replica."""

    replica: str
    waiting_for: str = "not read yet"  # empty when clear
    sessions: int | None = None  # None is "unknown"
    routed: bool = False
    seen_at: float | None = None
    clear_since: float | None = None
    next_poll: float = 0.0
    notes: list[tuple[float, str]] = field(default_factory=list)

    def note(self, at: float, text: str) -> None:
        if len(self.notes) < _MOST_NOTES and not (self.notes and self.notes[-1][1] == text):
            self.notes.append((at, text))

    def lose(self, at: float, reason: str) -> None:
        """A poll failed. Not knowing is never zero."""
        self.waiting_for, self.sessions, self.clear_since = f"unknown: {reason}", None, None
        self.note(at, self.waiting_for)

    def _conclude(self, view: View, sessions: int, waiting_for: str, pause: float) -> None:
        if not sessions and self.sessions != 0 and not self.routed:
            self.note(view.at, "sessions reached zero")
        self.sessions, self.waiting_for = sessions, waiting_for
        self.seen_at, self.next_poll = view.at, view.at + pause
        if waiting_for:
            self.clear_since = None
        elif self.clear_since is None:
            self.clear_since = view.done


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


@dataclass(slots=True)
class ServerTrack(Track):
    """A pod behind the replica."""

    quiet_since: float = 0.0
    sent: int = 0  # requests seen to arrive since the first poll
    pooled: int | None = None  # connections that the kernel has to the pod; None until it is asked
    needs_sockets: bool = False
    recount_at: float = math.inf  # the first poll to begin after this must be a census
    pid: int | None = None
    arrivals: dict[tuple[int, SlotKey], int] = field(default_factory=dict)
    backend: str = ""  # the first that the pod was seen in

    def observe(self, view: View, target: Target, start: float) -> None:
        if self.pid not in (None, view.current.pid):
            self.note(view.at, "HAProxy reloaded")
        first, self.pid = self.pid is None, view.current.pid
        if first:
            self.recount_at = view.done + RECOUNT
        routed, sessions, arrivals = self._share(view, target)
        arrived = sum(abs(total - self.arrivals.get(key, 0)) for key, total in arrivals.items())
        if first or routed or self.routed or arrived:
            self.quiet_since, self.pooled = view.done, None
        if not routed and (first or self.routed):
            self.note(view.at, "routing stopped")
            self.sessions = None
        self.sent += 0 if first else arrived
        self.routed, self.arrivals = routed, arrivals
        settle = self.quiet_since + SETTLE - view.at
        pooled = (
            view.pools_follow_slots
            and self.pooled != 0
            and not (routed or sessions)
            and any(worker.ledger.pool_may_reach(target) for worker in view.workers)
        )
        if self.pooled and not pooled:
            self.pooled = None
        self.needs_sockets = pooled and settle < SETTLE / 2
        if view.blind_since is not None and view.blind_since > start:
            # `routed` is still true to the current worker, so that it is still written to.
            self.lose(view.at, "HAProxy reloaded, and a stats socket cannot see the old worker")
            self.seen_at, self.next_poll = view.at, view.at + (0.1 if routed else 0.5)
        elif routed:
            self._conclude(view, sessions, f"still routed, {count(sessions, 'session')}", 0.1)
        elif sessions:
            self._conclude(view, sessions, count(sessions, "session"), 0.05)
        elif settle > 0:
            self._conclude(view, 0, "settling", min(settle, 0.3))
        elif pooled:
            self._conclude(view, 0, "a pooled connection that followed a re-addressed slot", 0.25)
        else:
            self._conclude(view, 0, "", 0.5)

    @property
    def needs_recount(self) -> bool:
        return self.recount_at < math.inf

    def recounted(self) -> None:
        self.recount_at = math.inf

    def observe_sockets(self, peers: Mapping[Address, int] | None, target: Target) -> None:
        """The kernel's connections by peer, or None where the transport cannot read them."""
        self.pooled = sum(number for peer, number in (peers or {}).items() if peer in target)
        if peers is None and self.seen_at is not None:
            self.note(self.seen_at, "this transport cannot check for pooled connections to the pod")
        if not self.pooled:
            self.next_poll = 0.0

    def _share(self, view: View, target: Target) -> tuple[bool, int, dict[tuple[int, SlotKey], int]]:
        routed, sessions, arrivals = False, 0, {}
        for worker in view.workers:
            for slot in worker.ledger.of(target):
                server = slot.server
                self.backend = self.backend or server.backend
                sessions += slot.sessions(target)
                if server.address not in target:
                    continue
                arrivals[worker.pid, server.key] = server.arrivals
                if worker.current:
                    routed |= not server.maint
                elif server.working:  # an old worker refuses writes, and still serves its queue
                    sessions += worker.ledger.queues.get(server.backend, 0)
        return routed, sessions, arrivals


@dataclass(slots=True)
class FrontTrack(Track):
    """The replica's own pod. Its clients are waited for, and its kept-alive ones sent away."""

    quiet_since: float = 0.0
    requests: int = -1
    to_close: list[str] = field(default_factory=list)

    def observe(self, view: View, internal: Collection[str], close_at: float) -> None:
        stats = [worker.stat for worker in view.workers]
        fronts = [f for stat in stats for f in stat.frontends if f.name not in internal]
        in_flight = sum(max(b.current, b.queued) for s in stats for b in s.backends if b.name not in internal)
        connections = sum(front.current for front in fronts)
        requests = sum(front.requests for front in fronts)
        if requests != self.requests or in_flight:  # a client may ask again as soon as a response ends
            self.requests, self.quiet_since = requests, view.done
        # A stopped frontend answers "Connection: close" (or GOAWAY), which is how kept-alive clients
        # leave without an error. It also stops accepting, so this waits for the balancer to notice.
        own = [f for f in view.current.stat.frontends if f.name not in internal]
        due = view.at >= close_at and any(front.current for front in own)
        self.to_close = [front.name for front in own if front.open] if due else []
        if view.at < close_at:
            self._conclude(view, in_flight, "the load balancer in front", min(close_at - view.at, 0.5))
        elif in_flight:
            self._conclude(view, in_flight, count(in_flight, "client request"), 0.05)
        elif connections and (self.to_close or view.at - self.quiet_since < SETTLE):
            self._conclude(view, 0, count(connections, "kept-alive client"), 0.1)
        else:
            self._conclude(view, 0, "", 0.1)
