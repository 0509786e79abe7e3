"""One replica: a complete reading of all its workers, and the few writes that drainer makes."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_incrementing

from drainer.core.agenda import Reading
from drainer.core.servers import Address, Target
from drainer.core.track import View
from drainer.core.writes import Write
from drainer.haproxy import protocol
from drainer.haproxy.connection import SILENCE, Connection, Hung, Link, Silent, Sink, batches, message
from drainer.haproxy.protocol import HAProxyError, Process, word
from drainer.haproxy.worker import WorkerReader
from drainer.tasks import SYSTEM_CLOCK, Clock

_LONGEST_POLL = 20.0
# Overload slows every reading, and the next would be no faster. So each so many bytes earn a second more.
_SLOWEST_REPLY = 50_000
# A replica that was read this lately is likely just reloading, and one reload may follow another.
_LATELY, _RETRIES_IF_LATELY_READ, _RETRIES = 5.0, 12, 2
# A reply can hang the master once it fills the socket's buffer, which is 208 KiB by default.
_LARGE_REPLY = 100_000
# What HAProxy says when a frontend is as the command would leave it.
_DONE_ALREADY = (b"All sockets are already ", b"Frontend was ")


class _Exited(HAProxyError):
    """The worker has gone since it was listed."""


def _kind(commands: Sequence[str]) -> tuple[str, int]:
    """What their replies' size depends on."""
    return commands[0].partition(" 0x")[0], len(commands).bit_length()


class Replica:
    def __init__(self, name: str, link: Link, clock: Clock = SYSTEM_CLOCK) -> None:
        self.name = name
        self.version = ""
        self.master = False
        self.received = 0  # bytes in the last reading
        self._link, self._clock = link, clock
        self._connection: Connection | None = None
        self._read_over: Connection | None = None  # the last reading's
        self._speaking = asyncio.Lock()  # a reload is asked for beside the readings
        self._limit: asyncio.Timeout | None = None  # of whoever is speaking
        self._workers: dict[int, WorkerReader] = {}
        # The master takes few connections, and one that waits for a frozen worker keeps its place even
        # once closed. So it is kept, by pid, and that worker is asked nothing more until it answers.
        self._stalled: dict[int, Connection] = {}
        # Once the master has hung, whatever last had a large reply is asked on a half-closed connection.
        self._hung = False
        self._large: set[tuple[str, int]] = set()
        self._read_at = -math.inf
        self._born = (0, 0.0)  # through a stats socket: the worker's pid, and its latest possible start

    async def take(self, reading: Reading) -> View:
        for worker in self._workers.values():
            worker.counted &= not reading.census
        try:
            view = await self._read(reading)
        except Silent:
            raise
        except HAProxyError:  # a reload, or an old worker's exit, ends the connection, which is routine
            lately = self._clock.now() - self._read_at < _LATELY
            view = await AsyncRetrying(
                retry=retry_if_exception(lambda e: isinstance(e, HAProxyError) and not isinstance(e, Silent)),
                stop=stop_after_attempt(_RETRIES_IF_LATELY_READ if lately else _RETRIES),
                wait=wait_incrementing(0, 0.02, 0.06),
                reraise=True,
            )(self._read, reading)
        self._read_at = view.done
        return view

    async def read(
        self, targets: Sequence[Target], backends: Collection[str], *, whole: bool, census: bool
    ) -> View:
        """Enough to count these targets' sessions. The current worker's `backends` are read in full."""
        return await self.take(Reading(targets, backends, whole or census, census))

    async def write(self, pid: int, writes: Sequence[Write]) -> None:
        await self._command(
            pid,
            [f"set server {word(w.server.backend)}/{word(w.server.slot)} state {w.state}" for w in writes],
        )

    async def disable_frontends(self, pid: int, frontends: Sequence[str]) -> None:
        """Refuse new connections, and keep those that are open."""
        await self._command(pid, [f"disable frontend {word(name)}" for name in frontends])

    async def enable_frontends(self, pid: int, frontends: Sequence[str]) -> None:
        await self._command(pid, [f"enable frontend {word(name)}" for name in frontends])

    async def stop_frontends(self, pid: int, frontends: Sequence[str]) -> None:
        """Also send kept-alive clients away. `shutdown` alone would leave new ones hanging on the master."""
        await self.disable_frontends(pid, frontends)
        await self._command(pid, [f"shutdown frontend {word(name)}" for name in frontends])

    async def reload(self) -> None:
        """Ask for a reload. The master hangs up either way, so only a later reading can confirm it."""
        # The readings' connection saves an exec. If it has ended unnoticed, it would lose the command.
        with suppress(HAProxyError):
            async with self._connected() as connection:
                await self._processes(connection)
        async with self._connected() as connection:
            if not connection.master:
                raise HAProxyError("a stats socket cannot reload HAProxy")
            with suppress(HAProxyError):
                await connection.ask(["reload"])
            await self._hang_up()

    async def peers(self, ipv6: bool = True) -> Counter[Address] | None:
        try:
            async with asyncio.timeout(_LONGEST_POLL):
                table = await self._link.socket_table(ipv6)
        except TimeoutError:
            raise Silent("the kernel's socket table did not come") from None
        return None if table is None else protocol.parse_socket_table(table)

    def forget(self) -> None:
        """Free all that is known of its workers."""
        self._workers = {}

    async def close(self) -> None:
        await self._hang_up()
        while self._stalled:
            await self._stalled.popitem()[1].close()

    async def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Connection]:
        async with self._speaking:
            keep, began = False, self._clock.now()
            try:
                async with asyncio.timeout(_LONGEST_POLL) as self._limit:
                    if (connection := self._connection) is None:
                        connection = self._connection = Connection(await self._link.open(), self._extend)
                        await connection.greet()
                        self.master = connection.master
                    yield connection
                keep = self.master  # on a stats socket it would keep an old worker alive
            except TimeoutError:
                raise Silent(f"no complete answer in {self._clock.now() - began:.0f}s") from None
            finally:
                self._limit = None
                if not keep:
                    await self._hang_up()

    def _extend(self, received: int) -> None:
        if self._limit and (due := self._limit.when()) and not self._limit.expired():
            self._limit.reschedule(due + received / _SLOWEST_REPLY)

    async def _ask(
        self, connection: Connection, pid: int, commands: Sequence[str], sink: Sink | None = None
    ) -> list[bytes]:
        if not connection.master:
            return await connection.ask(commands, sink)
        if not commands:
            return []
        kind, addressed = _kind(commands), [f"@!{pid} {command}" for command in commands]
        before = connection.received
        try:
            if self._hung and kind in self._large:
                replies = []
                for batch in batches(addressed):
                    replies += await self._ask_once(connection, pid, batch, sink)
            else:
                replies = await connection.ask(addressed, sink)
        except Hung:
            self._hung = True
            self._large.add(kind)
            raise
        except Silent:
            if connection.stalled:
                self._stalled[pid], self._connection = connection, None
            raise
        (self._large.add if connection.received - before >= _LARGE_REPLY else self._large.discard)(kind)
        if any(reply.startswith(b"Can't find the target PID") for reply in replies):
            raise _Exited(f"worker {pid} has exited")
        return replies

    async def _ask_once(
        self, main: Connection, pid: int, commands: Sequence[str], sink: Sink | None
    ) -> list[bytes]:
        commands = ["prompt", *commands]
        connection = Connection(await self._link.open(len(message(commands))), self._extend)
        try:
            return (await connection.exchange(commands, sink))[1:]
        finally:
            main.received += connection.received
            if connection.stalled:
                self._stalled[pid] = connection
            else:
                await connection.close()

    async def _outwait_stalled(self, alive: Collection[int]) -> None:
        for pid, connection in list(self._stalled.items()):
            if pid in alive and not await connection.stirs():
                raise Silent(f"no answer from worker {pid} for over {SILENCE:.0f}s")
            del self._stalled[pid]
            await connection.close()

    async def _processes(self, connection: Connection) -> list[Process]:
        if connection.master:
            return protocol.parse_processes(*await connection.ask(["show proc"]))
        return [protocol.parse_info(*await connection.ask(["show info"]))]

    async def _command(self, pid: int, commands: Sequence[str]) -> None:
        if pid in self._stalled:
            raise Silent(f"worker {pid} does not answer")
        async with self._connected() as connection:
            if not connection.master and (await self._processes(connection))[0].pid != pid:
                raise HAProxyError("HAProxy reloaded before a write")
            replies = await self._ask(connection, pid, commands)
        for command, reply in zip(commands, replies, strict=True):
            if reply != b"\n" and not reply.startswith(_DONE_ALREADY):
                raise HAProxyError(f"`{command}` was refused: {reply.decode(errors='replace').strip()[:80]}")

    async def _read(self, reading: Reading) -> View:
        async with self._connected() as connection:
            if self.master and connection is not self._read_over:  # after a restart, a pid may be another's
                reading = replace(reading, whole=True)
            at, before = self._clock.now(), connection.received
            processes = await self._processes(connection)
            blind_since = None if self.master else self._started(processes[0])
            self.version = processes[0].version
            self._workers = {p.pid: self._workers.get(p.pid) or WorkerReader(self._clock) for p in processes}
            await self._outwait_stalled(self._workers)
            workers = []
            for process in processes:
                with suppress(*() if process.current else (_Exited,)):
                    ask = partial(self._ask, connection, process.pid)
                    workers.append(await self._workers[process.pid].read(ask, process, reading))
            self.received, self._read_over = connection.received - before, connection
        return View(
            at,
            self._clock.now(),
            workers,
            pools_follow_slots=protocol.pools_follow_slots(self.version),
            blind_since=blind_since,
        )

    def _started(self, process: Process) -> float:
        """Uptime is in whole seconds, so each reading gives only a bound."""
        pid, known = self._born
        bound = self._clock.now() - process.uptime
        self._born = process.pid, min(bound, known) if pid == process.pid and bound < known + 2 else bound
        return self._born[1]
