"""The loop that polls one replica on behalf of every drain."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import Context
from typing import NoReturn, TypeVar

from drainer.core import writes
from drainer.core.ledger import Ledger
from drainer.core.pace import Pace, rest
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

# Every reload takes the master socket away for a moment.
_RELOAD_GAP = 3.0
_CLAIM_RETRY = 1.0
_WRITE_RETRY = 0.5
# How often to look at what drainer has written, or wants to, when no drain asks.
_UPKEEP = 1.0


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
        on_unwatched: Callable[[Order], None],
        on_reading: Callable[["Poller", View], None],
    ) -> None:
        self.uid, self.replica, self.settings = uid, replica, settings
        self.view: View | None = None  # None while unreachable
        self.error = "not read yet"
        self.stale: set[tuple[str, Address]] = set()  # what drift repair wants out of service
        self.needed: dict[Claim, float] = {}  # when each claim last had a use
        self.orders: dict[Order, Track] = {}
        self._cluster, self._pace, self._read_only = cluster, Pace(idle), read_only
        self._claims_for, self._on_unwatched, self._on_reading = claims_for, on_unwatched, on_reading
        self._wake = asyncio.Event()
        self._census = self._hurried = False
        self._asked: set[Order] = set()
        # What drainer took out of service and the replica still has. A reload would put it back.
        self._withdrawn: set[tuple[str, Address]] = set()
        self._kept_up = self._claim_due = 0.0

    def follow(self, order: Order) -> None:
        track = FrontTrack(self.replica.name) if order.own else ServerTrack(self.replica.name)
        order.tracks[self.uid] = self.orders[order] = track
        self._census = True
        self.hurry()

    def hurry(self) -> None:
        """Read for every drain, as soon as the pace allows."""
        self._hurried = True
        self._wake.set()

    def ask(self, order: Order) -> None:
        """The order's release may lack only a new reading of this replica."""
        self._asked.add(order)
        self._wake.set()

    async def run(self) -> NoReturn:
        failures, failing_since = 0, 0.0
        try:
            while True:
                self._wake.clear()
                began = time.time()
                try:
                    due = await self._step(began)
                except HAProxyError as error:
                    failing_since = failing_since if failures else began
                    self._lose(str(error), failing_since)
                    failures = min(failures + 1, 5)
                    await asyncio.sleep(0.05 * 2**failures)
                    if self.view or self.orders:
                        self.hurry()
                    else:
                        await wait_until(self._wake, began + self._pace.idle)
                else:
                    if due is None:
                        failures = 0
                        await asyncio.sleep(rest(len(self.orders)))
                    else:
                        await wait_until(self._wake, due)
        finally:
            await self.replica.close()

    async def _step(self, now: float) -> float | None:
        """Take the reading that is due. If none is, say when one will be."""
        pace = self._pace
        asked = {order: self.orders[order] for order in self._asked if order in self.orders}
        wakeful = {order: track for order, track in self.orders.items() if not order.watch.spares(track)}
        upkeep = self._kept_up + _UPKEEP if self._tended() else math.inf
        wanted_at = 0 if self._hurried else min([upkeep, *(track.next_poll for track in wakeful.values())])
        routine_at = max(wanted_at, pace.routine_at) if self.orders else wanted_at
        sweep_at = pace.sweep_at(draining=bool(self.orders))
        due = min(routine_at, sweep_at)
        if now < due and not asked:
            return due
        self._asked.clear()
        if now < due:
            await self._poll(asked, sweep=False, routine=False)
            return None
        sweep = now >= sweep_at or self._census or not self.orders
        orders = dict(self.orders) if sweep or self._hurried else wakeful | asked
        self._hurried, self._kept_up = False, now
        whole = await self._poll(orders, sweep=sweep, routine=True)
        if orders and now < sweep_at:
            pace.read_routinely(now, self.replica.received, whole=whole)
        return None

    def _tended(self) -> set[str]:
        """The backends that drainer has written to, or wants to, whether or not a drain is under way."""
        claimed = {claim.backend for claim in self._cluster.claims if claim.replica == self.uid}
        return claimed | {backend for backend, _ in self.stale | self._withdrawn}

    def _lose(self, reason: str, since: float) -> None:
        """Drains stop believing the replica at once. The operator hears only if it lasts."""
        self._census = True
        self._pace.routine_at = 0.0  # the back-off paces it
        for track in self.orders.values():
            track.lose(time.time(), reason)
        if self.view is None or time.time() - since >= _RELOAD_GAP:
            if self.view or self.error == "not read yet":
                log.warning("cannot read replica %s: %s", self.replica.name, reason)
            self.view, self.error = None, reason

    async def _poll(self, orders: dict[Order, Track], *, sweep: bool, routine: bool) -> bool:
        """True if everything had to be read. A drain that joins meanwhile waits for its own census."""
        servers = {o: t for o, t in orders.items() if isinstance(t, ServerTrack)}
        recounting = [track for track in servers.values() if track.recount_at <= time.time()]
        census = bool(recounting)
        if sweep:
            census, self._census = census or self._census, False
        whole = sweep or census or len(servers) < len(orders)
        before, backends = self.view, self._tended() if routine else set()
        if before and routine:
            routed = (order.target for order, track in servers.items() if track.routed)
            backends |= {s.backend for t in routed for s in writes.addressed(before.current.ledger, t)}
        view = await self.replica.read(
            [order.target for order in servers], backends, whole=whole, census=census
        )
        if before is None:
            log.info("reading replica %s, HAProxy %s", self.replica.name, self.replica.version)
        elif view.current.pid != before.current.pid and len(orders) < len(self.orders):
            self.hurry()  # the reload may have put other drains' pods back
        self.view, self.error = view, ""
        for recounted in recounting:
            recounted.recounted()
        for order, track in orders.items():
            self._observe(view, order, track)
        if routine and not self._read_only:
            await self._write(view, orders)
        if asking := {order: track for order, track in servers.items() if track.needs_sockets}:
            peers = await self.replica.peers()
            for order, track in asking.items():
                track.observe_sockets(peers, order.target)
        if sweep:
            self._pace.read_everything(view.at, self.replica.received)
            self._on_reading(self, view)
        return whole

    def _observe(self, view: View, order: Order, track: Track) -> None:
        if isinstance(track, ServerTrack):
            track.observe(view, order.target, order.start)
            if order.watch.update(track):
                self._on_unwatched(order)
        elif isinstance(track, FrontTrack):
            track.observe(view, self.settings.internal_proxies, order.close_at)
        if track.clear_since and all(other.clear_since for other in order.tracks.values()):
            order.changed.set()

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
            await asyncio.sleep(_WRITE_RETRY)
            return False
        return True
