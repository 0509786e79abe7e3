"""The rig's kept-alive clients count a lost request, and not a close that came before it."""

import asyncio
import socket

import pytest

from tests.rig.load import post

ANSWER = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"


@pytest.mark.parametrize("closed_first", [True, False])
async def test_only_a_close_that_follows_the_request_fails_it(closed_first: bool) -> None:
    loop, idle = asyncio.get_running_loop(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)

        async def answer_a_new_client() -> socket.socket:
            client, _ = await loop.sock_accept(listener)
            await loop.sock_recv(client, 4096)
            client.sendall(ANSWER)
            return client

        async def close_on_a_request() -> socket.socket:
            await loop.sock_recv(kept, 4096)
            kept.close()
            return kept

        _, kept = await asyncio.gather(
            post(listener.getsockname(), "app", 0, {}, idle), answer_a_new_client()
        )
        if closed_first:
            kept.close()  # the event loop gets no turn between this and the request
        server = asyncio.create_task(answer_a_new_client() if closed_first else close_on_a_request())
        outcome = await post(listener.getsockname(), "app", 0, {}, idle)
        assert outcome.error == ("" if closed_first else "connection closed")
        (await server).close()
    for _, writer in idle:
        writer.close()
