"""A TCP load balancer in front of a fleet that, like a cloud's, notices changes late."""

import asyncio
import contextlib
import http.client
import itertools
import socket
import struct

from tests.rig.fleet import Address, Fleet
from tests.rig.kube import ApiError
from tests.rig.load import Background


class Balancer(Background):
    """New connections go to the replicas that were ready `delay` seconds ago. Existing ones stay."""

    def __init__(self, fleet: Fleet, delay: float) -> None:
        self.fleet, self.delay = fleet, delay
        self.targets = fleet.addresses()
        self._turn = itertools.count()
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address: Address = listener.getsockname()
        super().__init__(self._serve(listener))

    def __enter__(self) -> "Balancer":
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._forward, sock=listener)
        try:
            while True:
                with contextlib.suppress(OSError, ApiError, http.client.HTTPException):
                    ready = await asyncio.to_thread(self.fleet.addresses)
                    asyncio.get_running_loop().call_later(self.delay, setattr, self, "targets", ready)
                await asyncio.sleep(0.2)
        finally:
            server.close()

    async def _forward(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        to_server = None
        try:
            if not self.targets:
                raise ConnectionRefusedError
            target = self.targets[next(self._turn) % len(self.targets)]
            from_server, to_server = await asyncio.wait_for(asyncio.open_connection(*target), 3)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))
        except (OSError, asyncio.CancelledError):
            # Pass the failure on as a reset, not as a clean close.
            with contextlib.suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                to_client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        finally:
            to_client.close()
            if to_server:
                to_server.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
