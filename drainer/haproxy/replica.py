"""One replica: a complete reading of all its workers, and the few writes that drainer makes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_incrementing

from drainer.core.ledger import EVERY_SLOT, Ledger
from drainer.core.servers import Address, Session, SlotKey, Stat, Target
from drainer.core.track import View, Worker
from drainer.core.writes import Write
from drainer.haproxy import protocol
from drainer.haproxy.connection import Connection, Link, Silent
from drainer.haproxy.protocol import HAProxyError, Process, word

_LONGEST_POLL = 20.0
# Each look-up by handle or by server walks all sessions. Past these, one whole dump is cheaper.
_MOST_HANDLES = 1000
_MOST_FILTERS = 200


class Replica:
    def __init__(self, name: str, link: Link) -> None:
        self.name = name
        self.version = ""
        self.master = False
        self.received = 0  # bytes in the last reading
        self._link = link
        self._connection: Connection | None = None
        self._ledgers: dict[int, Ledger] = {}
        self._parked: dict[int, protocol.Parked] = {}
        self._counted: set[int] = set()  # workers that have had a census
        self._born = (0, 0.0)  # through a stats socket: the worker's pid, and its latest possible start

    async def read(
        self, targets: Sequence[Target], backends: Collection[str], *, whole: bool, census: bool
    ) -> View:
        """Enough to count these targets' sessions. The current worker's `backends` are read in full."""
        # A reload, or an old worker's exit, ends the connection. That is routine, so try again.
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: isinstance(e, HAProxyError) and not isinstance(e, Silent)),
            stop=stop_after_attempt(3),
            wait=wait_incrementing(0, 0.1),
            reraise=True,
        )
        if census:
            self._counted.clear()
        view: View = await retrying(self._read, targets, backends, whole or census)
        return view

    async def write(self, pid: int, writes: Sequence[Write]) -> None:
        await self._command(
            pid,
            [f"set server {word(w.server.backend)}/{word(w.server.slot)} state {w.state}" for w in writes],
        )

    async def stop_frontends(self, pid: int, frontends: Sequence[str]) -> None:
        await self._command(pid, [f"shutdown frontend {word(name)}" for name in frontends])

    async def reload(self) -> None:
        """Ask for a reload. The master hangs up either way, so only a later reading can confirm it."""
        connection = Connection(await self._link.open())
        try:
            await connection.greet()
            if not connection.master:
                raise HAProxyError("a stats socket cannot reload HAProxy")
            with suppress(HAProxyError):
                await connection.ask(["reload"])
        finally:
            await connection.close()

    async def peers(self) -> Counter[Address] | None:
        try:
            async with asyncio.timeout(_LONGEST_POLL):
                table = await self._link.socket_table()
        except TimeoutError:
            raise Silent("the kernel's socket table did not come") from None
        return None if table is None else protocol.parse_socket_table(table)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Connection]:
        keep = False
        try:
            async with asyncio.timeout(_LONGEST_POLL):
                if self._connection is None:
                    self._connection = Connection(await self._link.open())
                    await self._connection.greet()
                    self.master = self._connection.master
                yield self._connection
            keep = self.master  # on a stats socket it would keep an old worker alive
        except TimeoutError:
            raise Silent(f"no complete answer in {_LONGEST_POLL:.0f}s") from None
        finally:
            if not keep:
                await self.close()

    async def _ask(self, connection: Connection, pid: int, commands: Sequence[str]) -> list[bytes]:
        return await connection.ask([f"@!{pid} {c}" for c in commands] if connection.master else commands)

    async def _processes(self, connection: Connection) -> list[Process]:
        if connection.master:
            return protocol.parse_processes(*await connection.ask(["show proc"]))
        return [protocol.parse_info(*await connection.ask(["show info"]))]

    async def _command(self, pid: int, commands: Sequence[str]) -> None:
        async with self._connected() as connection:
            if not connection.master and (await self._processes(connection))[0].pid != pid:
                raise HAProxyError("HAProxy reloaded before a write")
            replies = await self._ask(connection, pid, commands)
        for command, reply in zip(commands, replies, strict=True):
            if reply != b"\n":
                raise HAProxyError(f"`{command}` was refused: {reply.decode(errors='replace').strip()[:80]}")

    async def _read(self, targets: Sequence[Target], backends: Collection[str], whole: bool) -> View:
        whole |= self.master and self._connection is None  # after a restart, a pid may be another's
        async with self._connected() as connection:
            at, before = time.time(), connection.received
            processes = await self._processes(connection)
            blind_since = None if self.master else self._started(processes[0])
            self.version = processes[0].version
            self._ledgers = {p.pid: self._ledgers.get(p.pid) or Ledger() for p in processes}
            self._parked = {p.pid: self._parked.get(p.pid, {}) for p in processes}
            self._counted.intersection_update(self._ledgers)
            workers = []
            for process in processes:
                ledger = self._ledgers[process.pid]
                ids = None if whole else ledger.to_read(targets, backends if process.current else ())
                stat = await self._stat(connection, process, ids)
                if targets:
                    await self._attribute(connection, process, targets)
                workers.append(Worker(process.pid, process.current, ledger, stat))
            self.received = connection.received - before
        return View(
            at,
            time.time(),
            workers,
            pools_follow_slots=protocol.series(self.version) < (3, 2),
            blind_since=blind_since,
        )

    def _started(self, process: Process) -> float:
        """Uptime is in whole seconds, so each reading gives only a bound."""
        pid, known = self._born
        bound = time.time() - process.uptime
        self._born = process.pid, min(bound, known) if pid == process.pid and bound < known + 2 else bound
        return self._born[1]

    async def _stat(
        self, connection: Connection, process: Process, ids: list[tuple[int, int]] | None
    ) -> Stat:
        """These backends and slots, or everything."""
        ledger, parked = self._ledgers[process.pid], self._parked[process.pid]
        if ids is None:
            commands = ["show stat -1 7 -1"]
        else:
            # Type 4 is servers, and 2 is backends. An old worker's backend row tells of its queue. The
            # current worker's comes only with all of its servers, which is what a write relies on.
            commands = [
                f"show stat {backend} {4 if process.current and slot != EVERY_SLOT else 6} {slot}"
                for backend, slot in ids
            ]
        stat = Stat([], [], [])
        if len(parked) > 2 * len(ledger.slots):  # each use of a slot leaves an outdated entry
            parked.clear()
        for reply in await self._ask(connection, process.pid, commands):
            part = protocol.parse_stat(reply, parked)
            if ids is not None and not part.servers:  # someone has used `del server`
                return await self._stat(connection, process, None)
            stat.servers.extend(part.servers)
            stat.backends.extend(part.backends)
            stat.frontends.extend(part.frontends)
        ledger.absorb(stat, time.time(), whole=ids is None)
        return stat

    async def _attribute(self, connection: Connection, process: Process, targets: Sequence[Target]) -> None:
        """Find out whose sessions are whose, where the counters cannot tell."""
        ledger = self._ledgers[process.pid]
        if known := ledger.to_look_up(targets):
            handles = [session.handle for session in known]
            ledger.absorb_look_up(known, await self._look_up(connection, process.pid, handles))
        if keys := ledger.to_dump(targets, census=process.pid not in self._counted):
            ledger.absorb_dump(keys, await self._dump(connection, process, keys))
        self._counted.add(process.pid)

    async def _dump(self, connection: Connection, process: Process, keys: set[SlotKey]) -> list[Session]:
        if protocol.series(process.version) >= (3, 2) and len(keys) <= _MOST_FILTERS:
            commands = [f"show sess all server {word(backend)}/{word(slot)}" for backend, slot in keys]
            return await self._sessions(connection, process.pid, commands)
        (listing,) = await self._ask(connection, process.pid, ["show sess"])
        return await self._look_up(connection, process.pid, protocol.parse_listing(listing, keys))

    async def _look_up(self, connection: Connection, pid: int, handles: list[str]) -> list[Session]:
        commands = [f"show sess {h}" for h in handles] if len(handles) <= _MOST_HANDLES else ["show sess all"]
        return await self._sessions(connection, pid, commands)

    async def _sessions(self, connection: Connection, pid: int, commands: list[str]) -> list[Session]:
        replies = await self._ask(connection, pid, commands)
        return [session for reply in replies for session in protocol.parse_sessions(reply)]
