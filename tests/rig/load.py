"""Clients that never retry: an open-loop load, and single requests. Each runs in a thread of its own."""

import asyncio
import concurrent.futures
import random
import re
import select
import socket
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field

Address = tuple[str, int]
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# How much longer than it asked for a request may take before it counts as failed.
PATIENCE = 30


@dataclass
class Outcome:
    target: Address
    seconds: float
    started: float
    ended: float = 0
    status: int | None = None
    pod: str = ""
    error: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == 200 and not self.error

    @property
    def cause(self) -> str:
        return self.error or f"HTTP {self.status}"


@dataclass(repr=False)
class Result:
    outcomes: list[Outcome]

    @property
    def sent(self) -> int:
        return len(self.outcomes)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.ok]

    def busiest_share(self, window: float = 3) -> float:
        """The largest share of the requests that one pod answered, in any whole `window` of seconds."""
        first = min(outcome.started for outcome in self.outcomes)
        windows: dict[float, Counter[str]] = defaultdict(Counter)
        for outcome in self.outcomes:
            windows[(outcome.started - first) // window][outcome.pod] += 1
        del windows[max(windows)]
        return max(max(pods.values()) / pods.total() for pods in windows.values())

    def __repr__(self) -> str:
        causes = Counter(f"{failure.cause} via {failure.target[0]}" for failure in self.failures)
        return f"{len(self.failures)} of {self.sent} failed {dict(causes)}"


async def post(
    target: Address, host: str, seconds: float, headers: dict[str, str], idle: list[Connection] | None = None
) -> Outcome:
    """One POST /work. With `idle`, the connection comes from that pool and returns to it."""
    outcome = Outcome(target, seconds, time.time())
    headers = {
        "Host": host,
        "Content-Length": "2",
        **({"Connection": "close"} if idle is None else {}),
        **headers,
    }
    lines = [f"POST /work?seconds={seconds} HTTP/1.1", *(f"{key}: {value}" for key, value in headers.items())]
    writer = None
    try:
        async with asyncio.timeout(seconds + PATIENCE):
            reader, writer = _reusable(idle) or await asyncio.open_connection(*target)
            writer.write("\r\n".join([*lines, "", "{}"]).encode())
            status, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            outcome.status = int(status.split()[1])
            outcome.headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in fields)}
            body = await reader.readexactly(int(outcome.headers.get("content-length", 0)))
        outcome.pod = body.decode() if outcome.ok else ""
        if idle is not None and outcome.headers.get("connection") != "close":
            idle.append((reader, writer))
            writer = None
    except (OSError, EOFError) as error:
        outcome.error = "connection closed" if isinstance(error, EOFError) else type(error).__name__
    finally:
        if writer:
            writer.close()
    outcome.ended = time.time()
    return outcome


def _reusable(idle: list[Connection] | None) -> Connection | None:
    # As curl and urllib3 do, ask the kernel: a busy event loop may not have heard of the server's close.
    while idle:
        reader, writer = idle.pop()
        if not writer.is_closing() and not _readable(writer):
            return reader, writer
        writer.close()
    return None


def _readable(writer: asyncio.StreamWriter) -> bool:
    poll = select.poll()
    poll.register(writer.get_extra_info("socket"), select.POLLIN)
    return bool(poll.poll(0))


class WebSocket:
    """A session that lasts until it is closed. After the handshake the app echoes raw bytes."""

    def __init__(self, target: Address, host: str) -> None:
        self._socket = socket.create_connection(target, timeout=10)
        lines = ["GET /work HTTP/1.1", f"Host: {host}", "Connection: upgrade", "Upgrade: websocket"]
        lines += ["Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==", "", ""]
        self._socket.sendall("\r\n".join(lines).encode())
        reply = self._socket.recv(65536).decode()
        if not (found := re.search(r"x-pod: (\S+)", reply, re.IGNORECASE)):
            self.close()
            raise AssertionError(f"the upgrade was refused: {reply}")
        self.pod = found[1]

    def alive(self) -> bool:
        try:
            self._socket.sendall(b"?")
            return self._socket.recv(1) == b"?"
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()

    abort = close


class Background:
    """Runs one coroutine on its own event loop."""

    def __init__(self, coroutine: Coroutine) -> None:
        self._future: concurrent.futures.Future = concurrent.futures.Future()
        started = threading.Event()

        async def main() -> None:
            self._task = asyncio.current_task()
            started.set()
            try:
                self._future.set_result(await coroutine)
            except asyncio.CancelledError:
                self._future.cancel()
            except Exception as error:
                self._future.set_exception(error)

        self._thread = threading.Thread(target=lambda: asyncio.run(main()), daemon=True)
        self._thread.start()
        started.wait()

    def done(self) -> bool:
        return self._future.done()

    def abort(self) -> None:
        """Close every connection now."""
        try:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        except RuntimeError:
            return  # It had finished, and its loop is closed.
        self._thread.join()


class Request(Background):
    def __init__(
        self, target: Address, host: str, seconds: float, headers: dict[str, str] | None = None
    ) -> None:
        self.id = uuid.uuid4().hex
        self.pod = ""
        super().__init__(post(target, host, seconds, {"X-Request-Id": self.id, **(headers or {})}))

    def result(self, timeout: float | None = None) -> Outcome:
        return self._future.result(timeout)


class Load(Background):
    """Starts at once. Requests go out on schedule, however slowly earlier ones are answered.

    As a context manager it stops at the end of the block, and `result` is then complete.
    """

    def __init__(
        self,
        targets: Sequence[Address],
        host: str,
        *,
        rate: float = 60,
        seconds: float = 0.05,
        long_share: float = 0,
        long_seconds: float = 8,
        keep_alive: bool = False,
        headers: dict[str, str] | None = None,
        seed: int = 1,
        duration: float = 400,
    ) -> None:
        self.targets = list(targets)
        self.result = Result([])
        self._stopping = False
        pools: dict[Address, list[Connection]] = defaultdict(list)

        async def send(target: Address, length: float) -> None:
            idle = pools[target] if keep_alive else None
            self.result.outcomes.append(await post(target, host, length, headers or {}, idle))

        async def generate() -> None:
            chance, start = random.Random(seed), time.monotonic()
            try:
                async with asyncio.TaskGroup() as requests:
                    for number in range(int(rate * duration)):
                        await asyncio.sleep(start + number / rate - time.monotonic())
                        if self._stopping:
                            break
                        length = long_seconds if chance.random() < long_share else seconds
                        requests.create_task(send(chance.choice(self.targets), length))
            finally:
                for pool in pools.values():
                    for _, writer in pool:
                        writer.close()

        super().__init__(generate())

    def stop(self) -> Result:
        """Send no more, and wait for the requests in flight."""
        self._stopping = True
        return self.wait()

    def wait(self) -> Result:
        """Wait for `duration` to run out."""
        self._future.result()
        return self.result

    def __enter__(self) -> "Load":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self.abort()
        else:
            self.stop()
