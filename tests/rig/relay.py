"""Copies connections from one stream socket to another. A unix socket can cross network namespaces."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from tests.rig.load import Address, Background


@contextlib.contextmanager
def relay(listener: socket.socket, to: Address | Path) -> Iterator[None]:
    """Takes over `listener`, which is bound already."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            opening = (
                asyncio.open_unix_connection(to) if isinstance(to, Path) else asyncio.open_connection(*to)
            )
            far_reader, far_writer = await opening
            with contextlib.closing(far_writer):
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve() -> None:
        with contextlib.closing(await asyncio.start_server(connect, sock=listener)):
            await asyncio.Future()

    listener.listen()
    server = Background(serve())
    try:
        yield
    finally:
        server.abort()
