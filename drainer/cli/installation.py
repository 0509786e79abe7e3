"""Finds drainer in a cluster, and asks its leader for reports."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, RootModel, ValidationError
from yarl import URL

from drainer.cli.output import CommandError, some
from drainer.core.objects import Document, Lease
from drainer.kube import pods
from drainer.kube.api import Api, ApiError, Query, path
from drainer.kube.install import Install
from drainer.settings import Settings, load_settings, parse_settings

M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]

SETTINGS_FILE = Path("/etc/drainer/config.yaml")
_PATIENCE = 5.0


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

    @property
    def kubectl(self) -> str:
        return f"kubectl -n {self.names.namespace}"

    async def ask(self, model: type[M], route: str) -> M:
        namespace, port = self.names.namespace, self.settings.ports.metrics
        lease = await self.api.get(Lease, path("leases", namespace, self.names.name))
        holder = lease and lease.spec.holder_identity
        leader = await pods.get(self.api, namespace, holder) if holder else None
        if leader is None or not leader.running or not leader.ips:
            raise NoLeader("no drainer replica is leading")
        try:
            if self.inside:
                reply = await _fetch(URL.build(scheme="http", host=leader.ips[0], port=port) / route)
            else:
                at = path("pods", namespace, f"{leader.name}:{port}", f"proxy/{route}")
                reply = await self.api.request("GET", at, timeout=_PATIENCE)
            return model.model_validate_json(reply)
        except ValidationError:
            raise CommandError("the leader's report is of another version; use the same as it runs") from None
        except ApiError as error:
            if error.status == 403:
                raise
            reason = "no answer in time" if error.status == 0 else str(error)
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or "no answer in time"
        raise NoLeader(f"cannot ask the leader {leader}: {reason}")


async def _fetch(url: URL) -> bytes:
    async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(_PATIENCE)) as response:
        response.raise_for_status()
        return await response.read()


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
    return parse_settings(found.data[SETTINGS_FILE.name])
