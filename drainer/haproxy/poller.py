"""The loop that polls one replica on behalf of every drain."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import Context
from typing import NoReturn, TypeVar

from drainer.core import writes
from drainer.core.ledger import Ledger
from drainer.core.servers import Address, Server
from drainer.core.track import FrontTrack, ServerTrack, Track, View
from drainer.core.writes import Claim, Write
from drainer.haproxy.order import Cluster, Order
from drainer.haproxy.protocol import HAProxyError
from drainer.haproxy.replica import Replica
from drainer.settings import FleetSettings
from drainer.tasks import wait_until
from drainer.telemetry import metrics

log = logging.getLogger(__name__)
_T = TypeVar("_T")

# HAProxy spends about 23 ms on a megabyte of `show stat`, so this pace costs it about 2% of a core.
_BYTES_A_SECOND = 900_000
_SHORTEST_PAUSE = 0.02  # two readings must be apart to be two samples
_LONGEST_PAUSE = 0.5
_WORTH_SPLITTING = 0.15
# Every reload takes the master socket away for a moment.
_RELOAD_GAP = 3.0
_CLAIM_RETRY = 1.0


class Poller:
    def __init__(
        self,
        uid: str,
        replica: Replica,
        settings: FleetSettings,
        cluster: Cluster,
        *,
        idle: float,
        read_only: bool,
        claims_for: Callable[[Collection[Order]], set[Claim]],
        on_reading: Callable[["Poller", View], None],
    ) -> None:
        self.uid, self.replica, self.settings = uid, replica, settings
        self.view: View | None = None  # None while unreachable
        self.error = "not read yet"
        self.stale: set[tuple[str, Address]] = set()  # what drift repair wants out of service
        self.needed: dict[Claim, float] = {}  # when each claim last had a use
        self.orders: dict[Order, Track] = {}
        self._cluster, self._idle, self._read_only = cluster, idle, read_only
        self._claims_for, self._on_reading = claims_for, on_reading
        self._wake = asyncio.Event()
        self._census = False
        self._confirming: set[Order] = set()
        # What drainer took out of service and the replica still has. A reload would put it back.
        self._withdrawn: set[tuple[str, Address]] = set()
        self._whole_due = self._claim_due = 0.0

    def follow(self, order: Order) -> None:
        track = FrontTrack(self.replica.name) if order.own else ServerTrack(self.replica.name)
        order.tracks[self.uid] = self.orders[order] = track
        self._census = True
        self.hurry()

    def hurry(self) -> None:
        self._wake.set()

    def confirm(self, order: Order) -> None:
        """The order lacks only one more reading of this replica."""
        self._confirming.add(order)
        self.hurry()

    async def run(self) -> NoReturn:
        failures, failing_since = 0, 0.0
        try:
            while True:
                self._wake.clear()
                self._confirming.clear()
                began = time.time()
                try:
                    await self._poll(dict(self.orders))
                    await self._pace(began)
                except HAProxyError as error:
                    failing_since = failing_since if failures else began
                    self._lose(str(error), failing_since)
                    failures = min(failures + 1, 5)
                    await asyncio.sleep(0.05 * 2**failures)
                    if self.view:
                        self.hurry()
                else:
                    failures = 0
                await wait_until(self._wake, self._next_poll(began))
        finally:
            await self.replica.close()

    async def _pace(self, began: float) -> None:
        """Rest in proportion to the reading's cost. A long rest is split by a cheap confirmation."""
        until = began + min(self.replica.received / _BYTES_A_SECOND, _LONGEST_PAUSE)
        if self.orders and until - time.time() > _WORTH_SPLITTING:
            await asyncio.sleep((until - time.time()) / 2)
            if ready := {o: t for o, t in self.orders.items() if o in self._confirming and t.clear_since}:
                await self._poll(ready, confirming=True)
        await asyncio.sleep(max(until - time.time(), _SHORTEST_PAUSE) if self.orders else 0)

    def _next_poll(self, last: float) -> float:
        busy = (
            self.stale or self._withdrawn or any(claim.replica == self.uid for claim in self._cluster.claims)
        )
        idle = last + (min(1.0, self._idle) if busy else self._idle)
        return min([idle, *(track.next_poll for track in self.orders.values())])

    def _lose(self, reason: str, since: float) -> None:
        """Drains stop believing the replica at once. The operator hears only if it lasts."""
        self._census = True
        for track in self.orders.values():
            track.lose(time.time(), reason)
        if self.view is None or time.time() - since >= _RELOAD_GAP:
            if self.view or self.error == "not read yet":
                log.warning("cannot read replica %s: %s", self.replica.name, reason)
            self.view, self.error = None, reason

    async def _poll(self, orders: dict[Order, Track], *, confirming: bool = False) -> None:
        """A drain that joins meanwhile is not in `orders`, and waits for its own census."""
        servers = {o: t for o, t in orders.items() if isinstance(t, ServerTrack)}
        recounting = [track for track in servers.values() if track.recount_at <= time.time()]
        census = bool(recounting)
        if not confirming:
            census, self._census = census or self._census, False
        due = not confirming and time.time() >= self._whole_due
        whole = census or due or not servers or len(servers) < len(orders)
        claimed = {claim.backend for claim in self._cluster.claims if claim.replica == self.uid}
        claimed |= {backend for backend, _ in self.stale | self._withdrawn}
        view = await self.replica.read(
            [order.target for order in servers],
            lambda pid: claimed.union(*(track.backends(pid) for track in servers.values())),
            whole=whole,
            census=census,
        )
        if self.view is None:
            log.info("reading replica %s, HAProxy %s", self.replica.name, self.replica.version)
        self.view, self.error = view, ""
        for recounted in recounting:
            recounted.recounted()
        for order, track in orders.items():
            if isinstance(track, ServerTrack):
                track.observe(view, order.target, order.start)
            elif isinstance(track, FrontTrack):
                track.observe(view, self.settings.internal_proxies, order.close_at)
            if track.clear_since and all(other.clear_since for other in order.tracks.values()):
                order.changed.set()
        if not (self._read_only or confirming):
            await self._write(view, orders)
        if asking := {order: track for order, track in servers.items() if track.needs_sockets}:
            peers = await self.replica.peers()
            for order, track in asking.items():
                track.observe_sockets(peers, order.target)
        if whole:
            self._whole_due = view.at + 1
            self._on_reading(self, view)

    async def _write(self, view: View, orders: dict[Order, Track]) -> None:
        ledger = view.current.ledger
        owners: dict[Server, Order | None] = {}
        for order, track in orders.items():
            if order not in self.orders:  # released during the poll
                continue
            if isinstance(track, FrontTrack) and track.to_close:
                await self._attempt(self.replica.stop_frontends, view, track.to_close)
                track.note(time.time(), f"sending kept-alive clients away from {', '.join(track.to_close)}")
            elif track.routed:
                for server in writes.addressed(ledger, order.target):
                    # One that the ingress controller has drained itself needs no head start.
                    due = view.at >= order.write_at or server.draining or not server.weight
                    if due and not order.foreign(server.address):
                        owners[server] = order
        for server in self._unwanted(ledger):
            owners.setdefault(server, None)
        planned, spared = writes.withdraw(ledger, owners)
        for server in spared:
            if owner := owners[server]:
                orders[owner].waiting_for += f", as the last working server of {server.backend}"
        wanted = {Claim(self.uid, *write.server.key): write for write in planned}
        self.needed.update(dict.fromkeys(wanted, view.at))
        unclaimed = wanted.keys() - self._cluster.claims
        sending = [write for claim, write in wanted.items() if claim not in unclaimed]
        sending += self._corrections(view)
        # A backend that a partial reading left out may have changed since it was last seen.
        fresh = {backend.name for backend in view.current.stat.backends}
        sending = [write for write in sending if write.server.backend in fresh]
        if sending and await self._attempt(self.replica.write, view, sending):
            for write in sending:
                owner = owners.get(write.server)
                context = owner.context if owner else Context()
                context.run(log.info, "%s (%s) on replica %s", write, write.server.address, self.replica.name)
                metrics.HAPROXY_WRITES.labels(write.state).inc()
                if write.state == "maint" and not write.server.address.placeholder:
                    self._withdrawn.add((write.server.backend, write.server.address))
                if owner:
                    orders[owner].note(time.time(), str(write))
            self.hurry()  # read back
        if unclaimed and time.time() >= self._claim_due:
            # Storing takes time, in which a slot may change hands. So the write waits for a new reading.
            involved = {owner for claim in unclaimed if (owner := owners[wanted[claim].server])}
            if await self._cluster.claim(unclaimed | self._claims_for(involved)):
                self.hurry()
            else:
                self._claim_due = time.time() + _CLAIM_RETRY

    def _unwanted(self, ledger: Ledger) -> list[Server]:
        """Servers to keep out of service though no drain asks for it."""
        listed = self.stale | self._withdrawn
        servers = [slot.server for slot in ledger.slots.values()] if listed else []
        found = [
            s for s in servers if (s.backend, s.address) in listed and not self._cluster.is_ready(s.address)
        ]
        self._withdrawn &= {(server.backend, server.address) for server in found}
        return found

    def _corrections(self, view: View) -> list[Write]:
        found = []
        for claim in self._cluster.claims:
            slot = claim.replica == self.uid and view.current.ledger.slots.get((claim.backend, claim.slot))
            if slot:
                write = writes.correct(slot.server, self._cluster.is_leaving, self._cluster.is_ready)
                found += [write] if write else []
                if write or self._cluster.is_leaving(slot.server.address):
                    self.needed[claim] = view.at
        return found

    async def _attempt(
        self, write: Callable[[int, list[_T]], Awaitable[None]], view: View, what: list[_T]
    ) -> bool:
        """A refused write leaves the reading good, and the next poll plans it again."""
        try:
            await write(view.current.pid, what)
        except HAProxyError as error:
            log.warning("cannot write to replica %s: %s", self.replica.name, error)
            await asyncio.sleep(_LONGEST_PAUSE)
            return False
        return True
