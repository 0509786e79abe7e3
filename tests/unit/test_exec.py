"""An exec stream's end, over a real WebSocket. What the API server sends is tested on the cluster."""

import gc
import weakref

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from drainer.kube.api import Exec


class Reading:
    pass


async def test_closing_a_stream_that_was_cut_keeps_nothing_of_the_reading_that_failed() -> None:
    async def cut(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        return socket

    async def read(client: TestClient) -> weakref.ref[Reading]:
        reading, socket = Reading(), await client.ws_connect("/")
        socket._writer.transport.abort()
        try:
            raise TimeoutError
        except TimeoutError:
            await Exec(socket).close()
        assert socket.exception()
        return weakref.ref(reading)

    app = web.Application()
    app.router.add_get("/", cut)
    gc.disable()
    try:
        async with TestClient(TestServer(app)) as client:
            assert (await read(client))() is None
    finally:
        gc.enable()
