"""Which requests wait for which, and for how long. What the API server does is tested on the cluster."""

import asyncio
from types import SimpleNamespace

import pytest
from kubernetes.aio.client import Configuration

from drainer.kube.api import Api, ApiError, path
from drainer.kube.events import Events, Subject
from tests.simulation.loop import VirtualLoop

POD, EVENTS, LEASE = path("pods", "shop", "a"), path("events", "shop"), path("leases", "drainer", "drainer")


@pytest.fixture
def play(monkeypatch):
    """Runs a scene in virtual time, with `send` in place of one exchange with the server."""
    loop = VirtualLoop()
    monkeypatch.setattr("drainer.kube.api.time", SimpleNamespace(monotonic=loop.time))

    async def main(send, scene):
        api = Api(Configuration(), "drainer", in_cluster=True)
        api._send = lambda *_: send()
        try:
            return await scene(api)
        finally:
            await api.close()

    yield lambda send, scene: loop.run_until_complete(main(send, scene))
    loop.close()


async def seconds(request) -> int:
    began = asyncio.get_running_loop().time()
    await request
    return round(asyncio.get_running_loop().time() - began)


@pytest.mark.parametrize(
    ("wave", "one"),
    [
        (("PATCH", POD), ("PATCH", LEASE)),
        (("GET", POD), ("GET", LEASE)),
        (("POST", EVENTS), ("PATCH", LEASE)),
        (("POST", EVENTS), ("PATCH", POD)),
        (("PATCH", POD), ("GET", POD)),
    ],
)
def test_a_wave_delays_only_its_own_kind_and_none_times_out_in_the_queue(play, wave, one):
    async def scene(api):
        queued = [asyncio.create_task(seconds(api.request(*wave, timeout=2))) for _ in range(200)]
        await asyncio.sleep(0.5)
        return await seconds(api.request(*one)), max(await asyncio.gather(*queued))

    alone, last = play(lambda: asyncio.sleep(1), scene)
    assert alone == 1 and last > 10


def test_events_go_after_the_releases_that_are_queued_though_more_keep_coming(play):
    async def scene(api):
        stored, request, events = [], api.request, Events(api, "test")

        async def noting(method, at, **options):
            await request(method, at, **options)
            if at == EVENTS:
                stored.append(round(asyncio.get_running_loop().time()))

        async def refused():
            while len(stored) < 40:
                await api.request("PATCH", POD)

        api.request, api.wall = noting, lambda: 0.0
        releases = asyncio.gather(*(refused() for _ in range(160)))
        await asyncio.sleep(0.1)
        await asyncio.gather(
            *(events.record(Subject("Pod", "shop", "a", "1"), "", "", once=n) for n in range(40))
        )
        await releases
        return stored[0], stored[-1]

    # 160 releases take 10 s, and 40 Events as long.
    assert play(lambda: asyncio.sleep(1), scene) == (11, 20)


def refusing_once(retry_after):
    refusals = [ApiError(429, "too many requests", retry_after)]

    async def send():
        if refusals:
            raise refusals.pop()

    return send


def test_a_429_is_tried_again_when_the_server_says(play):
    assert play(refusing_once(3), lambda api: seconds(api.request("GET", POD, timeout=5))) == 3


def test_a_429_whose_wait_is_past_the_timeout_is_raised(play):
    with pytest.raises(ApiError, match="too many requests"):
        play(refusing_once(6), lambda api: api.request("GET", POD, timeout=5))
