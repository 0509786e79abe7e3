"""The metrics port: probes, Prometheus, and the leader's reports."""

from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics, generate_latest
from pydantic import BaseModel

# For the other drainer replicas: this one serves, and reaches the API server.
CONNECTED = "/connected"


def application(
    unready: Callable[[], str],
    publish: Callable[[], None],
    reports: Mapping[str, Callable[[], BaseModel | Awaitable[BaseModel | None] | None]],
    connected: Callable[[], bool] = lambda: True,
) -> web.Application:
    """`unready` gives the reason, or "". A report is None on a drainer replica that does not lead."""
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        reason = unready()
        return web.Response(text=f"{reason or 'ok'}\n", status=503 if reason else 200)

    async def contact(_: web.Request) -> web.Response:
        return web.Response(status=200 if connected() and not unready() else 503)

    async def scrape(_: web.Request) -> web.Response:
        publish()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def report(request: web.Request) -> web.Response:
        found = reports[request.path]()
        if isinstance(found, Awaitable):
            found = await found
        if found is None:
            return web.Response(text="this drainer replica is not the leader\n", status=503)
        return web.json_response(text=found.model_dump_json(by_alias=True))

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", scrape)])
    app.add_routes([web.get(CONNECTED, contact), *(web.get(route, report) for route in reports)])
    return app
