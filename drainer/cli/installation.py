"""Finds drainer in a cluster, and asks its leader for reports."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, RootModel, ValidationError
from tenacity import AsyncRetrying, retry_if_result, stop_after_delay, wait_fixed
from yarl import URL

from drainer.cli.output import CommandError, some
from drainer.core.objects import Document, Lease
from drainer.core.pod import Pod
from drainer.core.report import StatusReport
from drainer.kube import pods
from drainer.kube.api import Api, ApiError, Query, path
from drainer.kube.install import Install
from drainer.settings import Ports, Settings, load_settings, parse_settings

M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]

SETTINGS_FILE = Path("/etc/drainer/config.yaml")
_PATIENCE = 5.0
# A first reading of a socket that does not exist fails only after several seconds.
_FIRST_READINGS = 15.0
_GET = """import sys, urllib.request as web
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({})).open(sys.argv[1], timeout=5).read())"""


class NoLeader(CommandError):
    """Nobody leads, or the leader does not answer."""


async def objects(api: Api, at: str, query: Query | None = None) -> AsyncIterator[Json]:
    """Whole objects, for the fields that only the commands read."""
    async for item in api.each(RootModel[Json], at, query):
        yield item.root


@dataclass(frozen=True)
class Installation:
    api: Api
    names: Install
    deployment: Json
    settings: Settings
    inside: bool  # this process runs in one of its pods, with its permissions
    _unproxied: set[str] = field(default_factory=set)  # pods that only an exec has reached

    @property
    def kubectl(self) -> str:
        return f"kubectl -n {self.names.namespace}"

    async def ask(self, model: type[M], route: str) -> M:
        namespace = self.names.namespace
        lease = await self.api.get(Lease, path("leases", namespace, self.names.name))
        holder = lease and lease.spec.holder_identity
        leader = await pods.get(self.api, namespace, holder) if holder else None
        if leader is None or not leader.running or not leader.ips:
            raise NoLeader("no drainer replica is leading")
        try:
            return model.model_validate_json(await self.read(leader, route))
        except ValidationError:
            raise CommandError("the leader's report is of another version; use the same as it runs") from None
        except ApiError as error:
            if error.status == 403:
                raise
            reason = "no answer in time" if error.status == 0 else str(error)
        raise NoLeader(f"cannot ask the leader {leader}: {reason}")

    async def settled_status(self) -> StatusReport:
        """Waits for a new leader to have tried every replica, as just after an upgrade."""
        asking = AsyncRetrying(
            retry=retry_if_result(lambda status: status.provisional),
            stop=stop_after_delay(_FIRST_READINGS),
            wait=wait_fixed(0.3),
            retry_error_callback=lambda last: last.outcome and last.outcome.result(),
        )
        return await asking(self.ask, StatusReport, "status")

    async def read(self, replica: Pod, route: str) -> bytes:
        """From a drainer replica's metrics port.

        Many control planes may not call that port, but every one reaches the kubelet, and so can exec.
        """
        port = self.settings.ports.metrics
        url = URL.build(scheme="http", host=replica.ips[0], port=port) / route
        if self.inside:
            return await _fetch(url)
        if replica.uid in self._unproxied:
            return await self._exec(replica, url)
        try:
            at = path("pods", replica.namespace, f"{replica.name}:{port}", f"proxy/{route}")
            return await self.api.request("GET", at, timeout=_PATIENCE)
        except ApiError as error:
            if error.status not in (401, 403, 404):
                with suppress(ApiError):
                    reply = await self._exec(replica, url)
                    self._unproxied.add(replica.uid)
                    return reply
            raise

    async def _exec(self, replica: Pod, url: URL) -> bytes:
        command, reply = ["python", "-c", _GET, str(url)], b""
        stream = await self.api.exec(replica.namespace, replica.name, "drainer", command, stdin=False)
        try:
            async with asyncio.timeout(2 * _PATIENCE):
                while part := await stream.receive():
                    reply += part
        except TimeoutError:
            raise ApiError(0, "no answer in time") from None
        finally:
            await stream.close()
        return reply


async def _fetch(url: URL) -> bytes:
    try:
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(_PATIENCE)) as response:
            response.raise_for_status()
            return await response.read()
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(502, str(error) or "no answer in time") from None


async def find(api: Api, namespace: str | None) -> Installation:
    own = load_settings(SETTINGS_FILE) if api.in_cluster and SETTINGS_FILE.exists() else None
    if own and namespace not in (None, own.namespace):
        own = None
    query = {"labelSelector": "app.kubernetes.io/name=drainer"}
    if own:
        namespace, query = own.namespace, {"fieldSelector": f"metadata.name={own.name}"}
    try:
        found = [item async for item in objects(api, path("deployments", namespace), query)]
    except ApiError as error:
        if error.status == 403 and namespace is None:
            raise CommandError("you may not search every namespace; pass --drainer-namespace") from None
        raise
    if not found:
        raise CommandError(f"drainer is not installed in {namespace or 'this cluster'}")
    if len(found) > 1:
        places = some("{namespace}/{name}".format_map(item["metadata"]) for item in found)
        raise CommandError(f"drainer is installed more than once ({places}); pass --drainer-namespace")
    names = Install(api, found[0]["metadata"]["namespace"], found[0]["metadata"]["name"])
    return Installation(api, names, found[0], own or await _settings(names), inside=own is not None)


async def _settings(names: Install) -> Settings:
    found = await names.api.get(Document, path("configmaps", names.namespace, names.name))
    if not (found and found.data and SETTINGS_FILE.name in found.data):
        raise CommandError(f"ConfigMap {names.namespace}/{names.name} has no settings; run `helm upgrade`")
    settings = parse_settings(found.data[SETTINGS_FILE.name])
    if "ports" in settings.model_fields_set:
        return settings
    # Charts that wrote no ports had the webhooks on this one.
    return settings.model_copy(update={"ports": Ports(webhook=8443)})
