"""Every replica of every fleet, and the drains that wait on them."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from drainer.core import writes
from drainer.core.drain import Release, Wait
from drainer.core.endpoints import Endpoints
from drainer.core.pace import share_idle_rate
from drainer.core.track import View
from drainer.core.writes import Claim
from drainer.haproxy.order import Cluster, Order
from drainer.haproxy.poller import Poller
from drainer.haproxy.protocol import HAProxyError
from drainer.haproxy.replica import Replica
from drainer.settings import FleetSettings
from drainer.steps import Work
from drainer.tasks import SYSTEM_CLOCK, Clock

# A claim outlives its last use by this, for the EndpointSlices to catch up with a slot's new owner.
_CLAIM_LINGERS = 10.0
_RELOAD_SHOWS = 15.0


class Replicas:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        cluster: Cluster,
        *,
        idle: float,
        read_only: bool,
        endpoints: Endpoints | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.clock = clock
        self.pollers: dict[str, Poller] = {}
        self.gaps: list[str] = []  # why there may be replicas that are not here
        self.on_reading: Callable[[Poller, View], Work[None] | None] = lambda *_: None
        self._tasks, self._cluster, self._idle, self._read_only = tasks, cluster, idle, read_only
        self._running: dict[str, asyncio.Task[None]] = {}
        self._orders: dict[Order, None] = {}
        self._endpoints, self._reloading = endpoints, asyncio.Lock()

    def add(self, uid: str, replica: Replica, settings: FleetSettings) -> None:
        poller = self.pollers[uid] = Poller(
            uid,
            replica,
            settings,
            self._cluster,
            idle=self._idle,
            read_only=self._read_only,
            claims_for=self._claims_for,
            on_unwatched=self._ask_the_rest,
            on_reading=self._on_sweep,
            endpoints=self._endpoints,
            clock=self.clock,
        )
        self._running[uid] = self._tasks.create_task(poller.run())
        for order in self._orders:
            self._assign(order)

    def remove(self, uid: str) -> None:
        self._running.pop(uid).cancel()
        for order, track in self.pollers.pop(uid).orders.items():
            track.note(self.clock.now(), "the replica stopped")
            order.departed.append(order.tracks.pop(uid))
            if order.watch.drop(track):
                self._ask_the_rest(order)
            order.changed.set()

    def set_gaps(self, gaps: list[str]) -> None:
        if gaps != self.gaps:
            self.gaps = gaps
            for order in self._orders:
                order.changed.set()

    def gaps_for(self, order: Order) -> list[str]:
        return [] if order.own else self.gaps

    @contextmanager
    def following(self, order: Order) -> Iterator[None]:
        self._orders[order] = None
        self._assign(order)
        try:
            yield
        finally:
            del self._orders[order]
            for poller in self.pollers.values():
                poller.orders.pop(order, None)

    async def until_release(self, order: Order, verdict: Callable[[], Release | Wait]) -> Release:
        """Follow the order, and ask for a verdict whenever one could differ."""
        with self.following(order):
            while True:
                order.changed.clear()
                answer = verdict()
                if isinstance(answer, Release):
                    return answer
                for poller in self.pollers.values():
                    if poller.replica.name in answer.confirm:
                        poller.ask(order)
                await self.clock.wait_until(order.changed, answer.until)

    async def reload(self, poller: Poller) -> str:
        """One replica at a time. Returns once a new worker has been read, or with the reason why none was."""
        async with self._reloading:
            before = poller.view and poller.view.current.pid
            for track in poller.orders.values():
                track.note(self.clock.now(), "drainer asked for a reload")
            try:
                await poller.replica.reload()
            except HAProxyError as error:
                return str(error)
            until = self.clock.now() + _RELOAD_SHOWS
            while self.clock.now() < until and poller.uid in self.pollers:
                poller.hurry()
                await asyncio.sleep(0.1)
                if poller.view and poller.view.current.pid != before:
                    return ""
            return "no new worker appeared"

    async def freshen(self, within: float) -> None:
        """Sweep the idle replicas that are too large or too many to have been swept lately."""
        now = self.clock.now()

        def stale() -> list[Poller]:
            idle = (poller for poller in self.pollers.values() if poller.view and not poller.orders)
            return [poller for poller in idle if poller.pace.swept < now - self._idle]

        for poller in stale():
            poller.want_sweep()
        while stale() and self.clock.now() < now + within:
            await asyncio.sleep(0.05)

    def spent_claims(self) -> set[Claim]:
        """Claims whose slots have been seen to need nothing more, or whose replica has gone."""
        spent, now = set(), self.clock.now()
        for claim in self._cluster.claims:
            poller = self.pollers.get(claim.replica)
            if poller is None:
                spent |= set() if self.gaps else {claim}
            elif poller.view and poller.view.at - poller.needed.setdefault(claim, now) > _CLAIM_LINGERS:
                del poller.needed[claim]
                spent.add(claim)
        return spent

    def _on_sweep(self, poller: Poller, view: View) -> Work[None] | None:
        share_idle_rate([each.pace for each in self.pollers.values() if each.view and not each.orders])
        return self.on_reading(poller, view)

    def _assign(self, order: Order) -> None:
        if order.uid in self.pollers and not order.own:
            order.own = True
            order.tracks.clear()
            for poller in self.pollers.values():
                poller.orders.pop(order, None)
        for uid, poller in self.pollers.items():
            if uid not in order.tracks and (uid == order.uid or not order.own):
                poller.follow(order)
        order.changed.set()

    def _ask_the_rest(self, order: Order) -> None:
        for poller in self.pollers.values():
            if (track := poller.orders.get(order)) and track.sessions:
                poller.ask(order)

    def _claims_for(self, orders: Collection[Order]) -> set[Claim]:
        """These pods' live slots on every replica, so that one API write serves the whole drain."""
        return {
            Claim(uid, *server.key)
            for uid, poller in self.pollers.items()
            if poller.view
            for order in orders
            for server in writes.addressed(poller.view.current.ledger, order.target)
            if not server.maint and not order.foreign(server.address)
        }
