"""The loop that reads one replica on behalf of every drain, and writes to it. The core says what."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextvars import Context
from functools import partial
from typing import NoReturn, TypeVar

from drainer.core.agenda import Agenda, Turn, next_reading
from drainer.core.endpoints import Endpoints
from drainer.core.fleet import UNROUTED, Standing, excuse
from drainer.core.handover import Duty, Handover, Inflow
from drainer.core.pace import Pace, rest
from drainer.core.plan import Charge, Placement, Plan, Pods, plan_in_steps
from drainer.core.report import UNREAD
from drainer.core.reuse import Reuse
from drainer.core.routing import Witness
from drainer.core.servers import Address
from drainer.core.track import FrontTrack, ServerTrack, Track, View
from drainer.core.writes import Claim, Write
from drainer.haproxy.order import Cluster, Order
from drainer.haproxy.protocol import HAProxyError
from drainer.haproxy.replica import Replica
from drainer.settings import FleetSettings
from drainer.steps import Work, in_steps, next_step
from drainer.tasks import SYSTEM_CLOCK, Clock, race
from drainer.telemetry import metrics

log = logging.getLogger(__name__)
_T = TypeVar("_T")

# Every reload takes the master socket away for a moment.
_RELOAD_GAP = 3.0
_CLAIM_RETRY = 1.0
_WRITE_RETRY = 0.5
_BETWEEN_SOCKET_TABLES = 0.25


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
        on_reading: Callable[["Poller", View], Work[None] | None],
        endpoints: Endpoints | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.uid, self.replica, self.settings = uid, replica, settings
        self.view: View | None = None  # None while unreachable
        self.witness: Witness | None = None  # outlasts `view`
        self.avoids: Callable[[Order], bool] = lambda _: False  # its fleet is known not to route to the pod
        self.error = UNREAD
        self.stale: set[Placement] = set()  # what drift repair wants out of service
        self.needed: dict[Claim, float] = {}  # when each claim last had a use
        self._agenda = Agenda[Order](Pace(idle), {*settings.internal_proxies, *settings.health_frontends})
        self.orders, self.pace = self._agenda.orders, self._agenda.pace
        self._cluster, self._read_only, self._clock = cluster, read_only, clock
        self._pods = Pods(cluster.is_ready, cluster.is_leaving, endpoints or Endpoints())
        self._claims_for, self._on_unwatched, self._on_reading = claims_for, on_unwatched, on_reading
        self._standing = Standing()
        self._failure = ""  # of the last reading
        self._read_at = -math.inf
        self._inflow = Inflow()
        self._withdrawn: set[Placement] = set()
        self._to_claim: dict[Claim, Order | None] = {}
        self._own_claims: tuple[frozenset[Claim], frozenset[Claim]] = frozenset(), frozenset()
        self._write_at = 0.0
        self._wake, self._claims_due, self._sockets_due = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def follow(self, order: Order) -> None:
        name = self.replica.name
        track = FrontTrack(name, handover=Handover(self._inflow)) if order.own else ServerTrack(name)
        order.tracks[self.uid] = self.orders[order] = track
        if self.view is None:
            self._give_up(order, track)
        self._agenda.census = True
        if len(self.orders) == 1 or not self._agenda.hurried:  # else a reading is due as soon as can be
            self.hurry()

    def hurry(self) -> None:
        """Read for every drain, as soon as the pace allows."""
        self._agenda.hurried = True
        self._wake.set()

    def want_sweep(self) -> None:
        self.pace.wanted = True
        self._wake.set()

    def ask(self, order: Order) -> None:
        """The order's release may lack only a new reading of this replica."""
        self._agenda.asked[order] = None
        self._wake.set()

    def stand(self, standing: Standing) -> None:
        """Take in how the replica stands in its fleet."""
        before, self._standing = self._standing, standing
        if standing.unready_since != before.unready_since:
            for order, track in self.orders.items():
                if track.sessions is None:  # where its fleet routes is costly to tell, and has not changed
                    self._give_up(order, track, unrouted=track.excused == UNROUTED)

    async def run(self) -> NoReturn:
        """Whatever needs the API server runs beside the readings, so that it can delay none."""
        try:
            while True:
                await race(self._read(), self._store_claims(), self._count_sockets())
        finally:
            self.view = self.witness = None  # whoever still holds this poller must not hold its ledgers
            self.replica.forget()
            await self.replica.close()

    async def _read(self) -> NoReturn:
        failures, failing_since = 0, 0.0
        while True:
            self._wake.clear()
            ledger = self.view.current.ledger if self.view else None
            tended = {claim.backend for claim in self._claims()} | {
                b for b, _ in self.stale | self._withdrawn
            }
            turn = next_reading(self._agenda, ledger, tended, self._pods.endpoints, self._clock.now())
            if not isinstance(turn, Turn):
                await self._clock.wait_until(self._wake, turn)
                continue
            try:
                await self._take(turn)
            except HAProxyError as error:
                failing_since = failing_since if failures else turn.at
                await self._lose(str(error), failing_since)
                failures = min(failures + 1, 5)
                await asyncio.sleep(0.05 * 2**failures)
                if self.view or self.orders:
                    self.hurry()
                else:
                    await self._clock.wait_until(self._wake, turn.at + self.pace.idle)
            else:
                failures = 0
                await asyncio.sleep(rest(len(self.orders)))

    async def _take(self, turn: Turn[Order]) -> None:
        self._agenda.begin(turn)
        before, view = self.view, await self.replica.take(turn.reading)
        if before is None:
            log.info("reading replica %s, HAProxy %s", self.replica.name, self.replica.version)
        elif view.current.pid != before.current.pid and not (turn.routine and turn.orders == self.orders):
            self.hurry()  # the reload may have put other pods back
        self.view, self.error, self._failure, self._read_at = view, "", "", view.done
        self._agenda.end(turn, view.at, self.replica.received)
        self.witness = Witness(view, self.pace.swept)
        reuse = Reuse(self._pods.endpoints)
        async for some in in_steps(turn.orders):
            for order in some:
                self._observe(view, turn, order, reuse)
        if turn.routine and not self._read_only:
            await self._hand_over(view, turn)
            await self._write(view, turn)
        if turn.sweep:
            self._inflow.see(view.at, view.accepted(self._agenda.internal))
            for _ in self._on_reading(self, view) or ():
                await next_step()
        if turn.routine:
            self.pace.took(turn.at, self._clock.now(), len(self.orders))

    def _observe(self, view: View, turn: Turn[Order], order: Order, reuse: Reuse) -> None:
        track, cutoff, old_by = turn.orders[order], order.stream_cutoff(turn.at), order.old_at_start
        if isinstance(track, ServerTrack):
            covered, among = order in turn.covered, partial(reuse.open_to, order.namespace)
            track.observe(
                view, order.target, order.start, covered=covered, cutoff=cutoff, old_by=old_by, among=among
            )
            if track.needs_sockets:
                self._sockets_due.set()
            if order.watch.update(track):
                self._on_unwatched(order)
        elif isinstance(track, FrontTrack):
            duty = Duty(order.start, order.deadline, self._standing.relief, self.settings.health_frontends)
            track.observe(
                view, turn.reading.internal, order.close_at, duty=duty, cutoff=cutoff, old_by=old_by
            )
        if track.clear_since and order.clear:
            self._agenda.asked.pop(order, None)  # it asks again, if this reading was not enough
            order.changed.set()

    async def _lose(self, reason: str, since: float) -> None:
        """Drains stop believing the replica. The operator hears only if it lasts."""
        self._failure = reason
        self._agenda.fail()
        if self.view is None or self._clock.now() - since >= _RELOAD_GAP:
            if self.view or self.error == UNREAD:
                log.warning("cannot read replica %s: %s", self.replica.name, reason)
            self.view, self.error = None, reason
        async for some in in_steps(self.orders):
            for order in some:
                if track := self.orders.get(order):
                    self._give_up(order, track)

    def _give_up(self, order: Order, track: Track, *, unrouted: bool | None = None) -> None:
        """Tell a track that the replica cannot be read, if that is so."""
        if not self._failure:
            return
        namespace, timeout = None if order.own else order.namespace, order.deadline - order.start
        wall, now = self._clock.wall(), self._clock.now()
        silent_for, namespaces = now - self._read_at, self.settings.namespaces
        unrouted = self.avoids(order) if unrouted is None else unrouted
        if why := excuse(self._standing, namespaces, namespace, timeout, wall, silent_for, unrouted):
            track.excuse(now, why)
            order.changed.set()
        else:
            track.lose(now, self._failure)
        if order.watch.drop(track):
            self._on_unwatched(order)

    async def _hand_over(self, view: View, turn: Turn[Order]) -> None:
        replica = self.replica
        for order, track in turn.orders.items():
            if isinstance(track, FrontTrack) and order in self.orders:
                for command, frontends, what in (
                    (
                        replica.stop_frontends,
                        track.to_close,
                        "refusing new clients, and sending others away, on",
                    ),
                    (replica.enable_frontends, track.to_restore, "passing health checks again on"),
                    (replica.disable_frontends, track.to_fail, "failing health checks on"),
                ):
                    if frontends and await self._attempt(command, view, frontends):
                        track.note(self._clock.now(), f"{what} {', '.join(frontends)}")

    async def _write(self, view: View, turn: Turn[Order]) -> None:
        charge = Charge(self.uid, self._claims(), self._withdrawn, self.stale)
        plan = Plan[Order]()
        for _ in plan_in_steps(plan, view, self.orders, charge, self._pods):
            await next_step()
        if not charge.claims <= self._claims():  # one was dropped meanwhile, and no write may rest on it
            plan.writes.clear()
            self.hurry()
        self._withdrawn, self._agenda.watchful = plan.withdrawn, plan.watchful
        self.needed.update(dict.fromkeys(plan.needed, view.at))
        for order, why in plan.kept.items():
            if order in turn.orders:
                turn.orders[order].waiting_for += f", {why}"
        self._to_claim = plan.to_claim
        if plan.to_claim:
            self._claims_due.set()
        if not plan.writes or not await self._attempt(self.replica.write, view, list(plan.writes)):
            return
        async for some in in_steps(plan.writes):
            for write in some:
                self._wrote(write, plan.writes[write])
        self.hurry()  # read back

    def _wrote(self, write: Write, owner: Order | None) -> None:
        context = owner.context if owner else Context()
        context.run(log.info, "%s (%s) on replica %s", write, write.server.address, self.replica.name)
        metrics.HAPROXY_WRITES.labels(write.state).inc()
        if write.state != "ready" and not write.server.address.placeholder:
            self._withdrawn.add((write.server.backend, write.server.address))
        if owner and (track := self.orders.get(owner)):
            track.note(self._clock.now(), str(write))

    async def _attempt(
        self, write: Callable[[int, list[_T]], Awaitable[None]], view: View, what: list[_T]
    ) -> bool:
        """A refused write leaves the reading good, and a later one plans it again."""
        if self._clock.now() < self._write_at:
            return False
        try:
            await write(view.current.pid, what)
        except HAProxyError as error:
            log.warning("cannot write to replica %s: %s", self.replica.name, error)
            self._write_at = self._clock.now() + _WRITE_RETRY
            return False
        return True

    def _claims(self) -> frozenset[Claim]:
        if (stored := self._cluster.claims) is not self._own_claims[0]:
            self._own_claims = stored, frozenset(claim for claim in stored if claim.replica == self.uid)
        return self._own_claims[1]

    async def _store_claims(self) -> NoReturn:
        """A slot may change hands meanwhile, so its write waits for a new reading."""
        while True:
            await self._claims_due.wait()
            self._claims_due.clear()
            if wanted := self._to_claim.keys() - self._claims():
                involved = {owner for claim in wanted if (owner := self._to_claim[claim])}
                async for some in in_steps(involved):
                    wanted |= self._claims_for(some)
                if await self._cluster.claim(wanted):
                    self.hurry()
                else:
                    await asyncio.sleep(_CLAIM_RETRY)

    async def _count_sockets(self) -> NoReturn:
        while True:
            await self._sockets_due.wait()
            self._sockets_due.clear()
            asking = [
                (order, track, track.quiet_since)
                for order, track in self.orders.items()
                if isinstance(track, ServerTrack) and track.needs_sockets
            ]
            # A pooled connection serves a slot of its own family, and each table costs a process.
            ipv6 = not self.view or any(worker.ledger.has_ipv6 for worker in self.view.workers)
            try:
                peers = await self.replica.peers(ipv6) if asking else None
            except HAProxyError as error:
                log.warning("cannot read the sockets of replica %s: %s", self.replica.name, error)
            else:
                by_ip: dict[str, dict[Address, int]] = defaultdict(dict)
                for peer, number in (peers or {}).items():
                    by_ip[peer.ip][peer] = number
                for order, track, quiet_since in asking:
                    if track.needs_sockets and track.quiet_since == quiet_since:
                        own = {peer: n for ip in order.target.ips for peer, n in by_ip[ip].items()}
                        track.observe_sockets(None if peers is None else own, order.target)
                self._wake.set()
                if not any(track.needs_sockets for _, track, _ in asking):
                    continue
            await asyncio.sleep(_BETWEEN_SOCKET_TABLES)
