"""One worker's part of a reading: its counters, and as much of its sessions as they leave unsaid."""

import math
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from drainer.core.agenda import Reading
from drainer.core.clients import Clients, Totals
from drainer.core.ledger import EVERY_SLOT, Ledger
from drainer.core.servers import Session, SlotKey, Stat
from drainer.core.track import Worker, needs_idle_count
from drainer.haproxy import protocol
from drainer.haproxy.connection import Sink
from drainer.haproxy.protocol import Process, word
from drainer.steps import next_step
from drainer.tasks import Clock


class Ask(Protocol):
    def __call__(self, commands: Sequence[str], sink: Sink | None = None) -> Awaitable[list[bytes]]: ...


# How many backends' replies are held at a time.
_MOST_AT_ONCE = 100
# Parsing or absorbing this many takes a few milliseconds.
_REPLIES_A_STEP, _ROWS_A_STEP = 20, 1000
# Each look-up by handle or by server walks all sessions. Past these, one whole dump is cheaper.
_MOST_HANDLES = 1000
_MOST_FILTERS = 200


@dataclass
class WorkerReader:
    """Lives as long as its worker does."""

    clock: Clock
    counted: bool = False  # it has had the census that was last asked for
    _ledger: Ledger = field(default_factory=Ledger)
    _clients: Clients = field(default_factory=Clients)

    async def read(self, ask: Ask, process: Process, reading: Reading) -> Worker:
        ledger = self._ledger
        backends = {*reading.scope, *(reading.backends if process.current else ())}
        ids = None if reading.whole else ledger.to_read(reading.targets, backends)
        stat = await self._stat(ask, process, ids)
        if reading.targets:
            await self._attribute(ask, process, reading)
        counts_idle = not process.current and (
            any(needs_idle_count(ledger, t, reading.streams.get(t, -math.inf)) for t in reading.targets)
            or any(ledger.pool_may_reach(target) for target in reading.pooled)
        )
        proxies = stat
        if counts_idle and not stat.frontends:
            proxies = protocol.parse_stat((await ask(["show stat -1 3 -1"]))[0])
        totals = Totals.of(proxies, reading.internal)
        if self.clock.now() >= self._clients.list_at and (
            (counts_idle and self._clients.idle(totals) is None)
            or (reading.clients_aged is not None and self._clients.to_age(totals, reading.clients_aged))
            or ledger.to_age(reading.aged, current=process.current)
        ):
            (reply,) = await ask(["show sess"])
            arrivals = ledger.last_arrival if protocol.series(process.version) < (3, 0) else None
            listing = protocol.parse_listed(reply)
            began = self._clients.absorb(
                listing, totals, self.clock.now(), len(reply), arrivals, current=process.current
            )
            ledger.absorb_ages(reading.aged, began)
        idle = self._clients.idle(totals) if counts_idle else None
        return Worker(process.pid, process.current, ledger, stat, idle, self._clients.ages)

    async def _stat(self, ask: Ask, process: Process, ids: list[tuple[int, int]] | None) -> Stat:
        """These backends and slots, or everything. The servers go to the ledger, and the rest is returned."""
        parser, began = protocol.StatParser(), self.clock.now()
        stat = parser.stat
        if ids is None:
            parser.finish(*await ask(["show stat -1 7 -1"], parser.feed))
        for start in range(0, len(ids or ()), _MOST_AT_ONCE):
            some = (ids or [])[start : start + _MOST_AT_ONCE]
            # Type 4 is servers, and 2 is backends. An old worker's backend row tells of its queue. The
            # current worker's comes only with all of its servers, which is what a write relies on.
            commands = [
                f"show stat {backend} {4 if process.current and slot != EVERY_SLOT else 6} {slot}"
                for backend, slot in some
            ]
            for number, ((_, slot), reply) in enumerate(zip(some, await ask(commands), strict=True), 1):
                if number % _REPLIES_A_STEP == 0:
                    await next_step()
                before = len(stat.servers)
                parser.finish(reply)
                # The server may have been deleted, and its id perhaps used again.
                if slot != EVERY_SLOT and not any(s.key in self._ledger.slots for s in stat.servers[before:]):
                    return await self._stat(ask, process, None)
        if len(stat.servers) > _ROWS_A_STEP:
            await next_step()
        full = {backend for backend, slot in ids or () if slot == EVERY_SLOT}
        self._ledger.absorb(
            stat, self.clock.now(), whole=ids is None, full=full, runs=parser.runs, began=began
        )
        return stat._replace(servers=[])

    async def _attribute(self, ask: Ask, process: Process, reading: Reading) -> None:
        """Find out whose sessions are whose, where the counters cannot tell."""
        ledger = self._ledger
        if known := ledger.to_look_up(reading.targets, reading.streams):
            ledger.absorb_look_up(known, await _look_up(ask, [session.handle for session in known]))
        if keys := ledger.to_dump(reading.targets, census=not self.counted, backends=reading.scope):
            sessions = sum(ledger.slots[key].server.load for key in keys)
            ledger.absorb_dump(keys, await _dump(ask, process, keys, sessions))
        self.counted = True


async def _dump(ask: Ask, process: Process, keys: set[SlotKey], sessions: int) -> list[Session]:
    if protocol.series(process.version) >= (3, 2) and len(keys) <= _MOST_FILTERS:
        return await _sessions(ask, [f"show sess all server {word(b)}/{word(slot)}" for b, slot in keys])
    if sessions > _MOST_HANDLES:
        return await _sessions(ask, ["show sess all"])
    (listing,) = await ask(["show sess"])
    return await _look_up(ask, protocol.parse_listing(listing, keys))


async def _look_up(ask: Ask, handles: list[str]) -> list[Session]:
    few = len(handles) <= _MOST_HANDLES
    return await _sessions(ask, [f"show sess {handle}" for handle in handles] if few else ["show sess all"])


async def _sessions(ask: Ask, commands: list[str]) -> list[Session]:
    return [session for reply in await ask(commands) for session in protocol.parse_sessions(reply)]
