"""One conversation with HAProxy's command line, over any byte stream."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from drainer.haproxy.protocol import HAProxyError
from drainer.steps import next_step

SILENCE = 3.0
# `show sess all` is about 3 kB a session.
LARGEST_REPLY = 128 * 2**20
# HAProxy reads commands into a 16 kB buffer, and misbehaves when it is full.
_LARGEST_WRITE = 4096
# When a worker exits before it answers, the master's prompt comes with nothing before it.
_BARE_PROMPT = re.compile(rb"((?:master(?:\[ReloadFailed\])?)?> )")
# A pattern of its own, as one that starts with a literal scans a large reply many times faster.
_PROMPT = re.compile(rb"\n" + _BARE_PROMPT.pattern)
# A sink is handed about this much at a time, which takes a few milliseconds to parse.
_PIECE = 131_072

# Takes whole lines from the start of a long reply as they come, so that it is never held all at once.
Sink = Callable[[bytes], None]


class Silent(HAProxyError):
    """No answer in time. Unlike a closed connection, this is not worth a second try at once."""


class Hung(HAProxyError):
    """The worker answered, but the master sent no prompt.

    Before a fix in 3.2, that can happen whenever the reader is behind as a large reply ends. The master then
    keeps the connection, one of its ten, until it reloads. It does not happen on one that is half closed.
    """


class Stream(Protocol):
    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes:
        """Some bytes, or none at the end. Raises HAProxyError."""

    async def close(self) -> None: ...


class Link(Protocol):
    """A way to reach one replica."""

    async def open(self, sending: int = 0) -> Stream:
        """With `sending`, the stream takes one message of that many bytes, and is then half closed."""

    async def socket_table(self, ipv6: bool = True) -> bytes | None:
        """The replica's /proc/net/tcp and, if asked, tcp6, where this link can read them."""


def batches(commands: Sequence[str]) -> Iterator[list[str]]:
    """As many at a time as HAProxy can take."""
    batch: list[str] = []
    size = 0
    for command in commands:
        if batch and size + len(command) >= _LARGEST_WRITE:
            yield batch
            batch, size = [], 0
        batch.append(command)
        size += len(command) + 1
    if batch:
        yield batch


def message(commands: Sequence[str]) -> bytes:
    """A line each, as `;` prompts differently by version."""
    return "".join(f"{command}\n" for command in commands).encode()


class Connection:
    def __init__(self, stream: Stream, on_bytes: Callable[[int], None] = lambda _: None) -> None:
        self._stream, self._on_bytes = stream, on_bytes
        self.master = False
        self.received = 0
        self.stalled = False  # an answer is overdue

    async def greet(self) -> None:
        await self._stream.send(b"prompt\n")
        greeting = b""
        while not greeting.endswith(b"> "):
            greeting += await self._receive()
            if len(greeting) > 256:
                raise HAProxyError(f"this is not HAProxy's command line: {greeting[:40]!r}")
        self.master = b"master" in greeting

    async def ask(self, commands: Sequence[str], sink: Sink | None = None) -> list[bytes]:
        """One reply for each command, less what the `sink` has had."""
        return [reply for batch in batches(commands) for reply in await self.exchange(batch, sink)]

    async def stirs(self) -> bool:
        """Wait a while for a stalled connection to answer or end."""
        self.stalled = False
        with suppress(HAProxyError):
            await self._receive()
        return not self.stalled

    async def close(self) -> None:
        await self._stream.close()

    async def exchange(self, commands: Sequence[str], sink: Sink | None = None) -> list[bytes]:
        """As `ask`, in one message."""
        await self._stream.send(message(commands))
        replies: list[bytes] = []
        buffer, start, total = bytearray(), 0, 0
        while len(replies) < len(commands):
            if found := _BARE_PROMPT.match(buffer) or _PROMPT.search(buffer, start):
                replies.append(bytes(memoryview(buffer)[: found.start(1)]))
                del buffer[: found.end()]
                start = 0
                continue
            # The last line stays, as it shows whether the reply is complete.
            while sink and len(buffer) > _PIECE and (cut := buffer.rfind(b"\n", 0, _PIECE - 32) + 1):
                await next_step()
                sink(bytes(memoryview(buffer)[:cut]))
                del buffer[:cut]
            start = max(len(buffer) - 32, 0)
            try:
                data = await self._receive()
            except Silent:
                if self.master and buffer.endswith(b"\n\n"):
                    raise Hung("the master did not end its reply") from None
                raise
            buffer += data
            total += len(data)
            if total > LARGEST_REPLY:
                raise Silent(f"a reply is larger than {LARGEST_REPLY // 2**20} MiB")
        self.received += total
        return replies

    async def _receive(self) -> bytes:
        try:
            async with asyncio.timeout(SILENCE):
                data = await self._stream.receive()
        except TimeoutError:
            self.stalled = True
            raise Silent(f"no answer for {SILENCE:.0f}s") from None
        if not data:
            raise HAProxyError("HAProxy closed the connection")
        self._on_bytes(len(data))
        return data
