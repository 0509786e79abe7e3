"""Requests to the API server. The kubernetes package supplies credentials; aiohttp carries them."""

import asyncio
import json
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote
from weakref import WeakSet

import aiohttp
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import kube_config, load_incluster_config
from pydantic import BaseModel, Field, ValidationError
from yarl import URL

from drainer.core.objects import Model
from drainer.core.skew import Skew
from drainer.kube.kubeconfig import KubeconfigError, choose

M = TypeVar("M", bound=BaseModel)
Query = Mapping[str, str]

PROBE = "/livez"
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_GROUPS = {
    "apis/apps/v1": ("deployments", "statefulsets", "daemonsets", "replicasets"),
    "apis/argoproj.io/v1alpha1": ("rollouts",),
    "apis/coordination.k8s.io/v1": ("leases",),
    "apis/discovery.k8s.io/v1": ("endpointslices",),
    "apis/networking.k8s.io/v1": ("ingresses", "networkpolicies"),
    "apis/authorization.k8s.io/v1": ("subjectaccessreviews", "selfsubjectaccessreviews"),
    "apis/admissionregistration.k8s.io/v1": (
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
    ),
}
_ROOTS = {resource: root for root, resources in _GROUPS.items() for resource in resources}
_TIMEOUT = 10.0
# A quiet watch gets a bookmark about once a minute.
_WATCH_SILENCE = 75.0


class ApiError(Exception):
    """`status` is the HTTP status, or 0 where no answer came."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def path(resource: str, namespace: str | None = None, name: str = "", subresource: str = "") -> str:
    parts = [*(("namespaces", namespace) if namespace else ()), resource, name]
    escaped = (quote(part, safe=":").replace("..", "%2E%2E") for part in parts if part)
    return "/".join(["", _ROOTS.get(resource, "api/v1"), *escaped, *([subresource] if subresource else [])])


def _refusal(status: int, body: bytes, retry_after: str = "") -> ApiError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP {status}: {body[:200].decode(errors='replace')}"
    return ApiError(status, " ".join(message.split()), int(retry_after) if retry_after.isdecimal() else 0)


@contextmanager
def _transport_errors(server: str) -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        hint = ": pods/exec is not granted in this namespace" if error.status == 403 else ""
        raise ApiError(error.status, f"exec was refused with HTTP {error.status}{hint}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(0, f"cannot reach the API server at {server}: {str(error) or 'timed out'}") from None


def parse(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ApiError(0, f"cannot read the API server's reply: {fault['loc']}: {fault['msg']}") from None


def keep_alive(connection: socket.socket) -> socket.socket:
    """Have the kernel notice within about 20 s if the other end vanishes while nothing is being sent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 3), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):  # the command line also runs on macOS
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    return keep_alive(socket.socket(*address[:3]))


class ListMeta(Model):
    resource_version: str = ""
    continue_: str = Field("", alias="continue")


class Page(Model, Generic[M]):
    metadata: ListMeta = ListMeta()
    items: list[M] | None = None


class Exec:
    """A running command, over v4.channel.k8s.io: each frame's first byte names its stream."""

    def __init__(self, socket: "aiohttp.ClientWebSocketResponse[bool]") -> None:
        self._socket = socket
        self._errors = b""

    async def send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(b"\0" + data)
        except (aiohttp.ClientError, OSError):
            raise ApiError(0, "the exec stream has closed") from None

    async def receive(self) -> bytes:
        """Some standard output, or none once the command has succeeded."""
        while (frame := await self._socket.receive()).type == aiohttp.WSMsgType.BINARY:
            channel, data = frame.data[:1], bytes(frame.data[1:])
            if channel == b"\1" and data:
                return data
            if channel == b"\2":
                self._errors = (self._errors + data)[-300:]
            elif channel == b"\3" and b'"Success"' in data:
                return b""
            elif channel == b"\3" and data:
                errors = " ".join(self._errors.decode(errors="replace").split())
                raise ApiError(0, errors) if errors else _refusal(0, data)
        raise ApiError(0, "the exec stream has closed")

    async def close(self) -> None:
        with suppress(aiohttp.ClientError, OSError):
            await self._socket.close()
        # The socket keeps its error in a cycle. That error's context would keep a whole failed reading.
        if error := self._socket.exception():
            error.__traceback__ = error.__context__ = None


class Api:
    def __init__(self, configuration: Any, namespace: str, *, in_cluster: bool) -> None:
        self.namespace = namespace  # of the kubeconfig's context, or of the pod
        self.in_cluster = in_cluster
        self.server: str = configuration.host
        self.skew = Skew()
        self._configuration = configuration
        tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' CAs predate Python 3.13's rules
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file)
        if not configuration.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        connector = aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=60, socket_factory=_socket)
        # Proxy variables are honoured as kubectl does. Inside a pod they are meant for other traffic.
        self._session = aiohttp.ClientSession(connector=connector, trust_env=not in_cluster)
        # Apart, so that a wave of releases cannot delay the reads that admission waits for.
        self._reads, self._writes = asyncio.Semaphore(16), asyncio.Semaphore(16)
        # The Lease never waits behind releases, and no release behind Events.
        self._lanes = {"leases": asyncio.Semaphore(2), "events": asyncio.Semaphore(4)}
        self._probes = asyncio.Semaphore(1)
        self._watches: WeakSet[aiohttp.ClientResponse] = WeakSet()

    def wall(self) -> float:
        """The time on the API server's clock."""
        return time.time() - self.skew.seconds

    async def close(self) -> None:
        await self._session.close()

    async def _options(self, headers: dict[str, str]) -> dict[str, Any]:
        if token := await self._configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = token.strip()
        return {
            "headers": {"User-Agent": "drainer", **headers},
            "proxy": self._configuration.proxy,
            "server_hostname": self._configuration.tls_server_name,
        }

    def _url(self, at: str, query: Query | Sequence[tuple[str, str]] | None) -> URL:
        return URL(self.server + at, encoded=True).with_query(query)

    def _lane(self, method: str, at: str) -> asyncio.Semaphore:
        """A request's timeout starts once it has its turn."""
        if at == PROBE:
            return self._probes
        _, _, namespaced = at.partition("/namespaces/")
        resource = "".join(namespaced.split("/")[1:2])
        return self._lanes.get(resource, self._reads if method == "GET" else self._writes)

    async def after_releases(self) -> None:
        """Wait until the writes that are queued now have been sent."""
        async with self._writes:
            pass

    async def request(
        self,
        method: str,
        at: str,
        *,
        query: Query | None = None,
        body: object = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        timeout: float = _TIMEOUT,
    ) -> bytes:
        """A 429 is tried again when the server says, if that is within the timeout."""
        options = await self._options({"Accept": accept, "Content-Type": content_type})
        options["data"] = None if body is None else json.dumps(body).encode()
        with _transport_errors(self.server):
            async with self._lane(method, at), asyncio.timeout(timeout):
                give_up = time.monotonic() + timeout
                while True:
                    try:
                        return await self._send(method, self._url(at, query), options)
                    except ApiError as error:
                        if error.status != 429 or not 0 < error.retry_after < give_up - time.monotonic():
                            raise
                        await asyncio.sleep(error.retry_after)

    async def _send(self, method: str, url: URL, options: dict[str, Any]) -> bytes:
        sent = time.time()
        async with self._session.request(method, url, **options) as response:
            with suppress(ValueError):
                dated = parsedate_to_datetime(response.headers.get("Date", ""))
                self.skew.see(sent, time.time(), dated.timestamp())
            reply = await response.read()
        if response.status >= 300:
            raise _refusal(response.status, reply, response.headers.get("Retry-After", ""))
        return reply

    async def get(self, model: type[M], at: str, *, metadata_only: bool = False) -> M | None:
        try:
            accept = _METADATA.format("") if metadata_only else "application/json"
            return parse(model, await self.request("GET", at, accept=accept))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self, model: type[M], at: str, query: Query | None = None, *, metadata_only: bool = False
    ) -> AsyncIterator[Page[M]]:
        accept = _METADATA.format("List") if metadata_only else "application/json"
        token = ""
        while True:
            paged = {**(query or {}), "limit": "200", "continue": token}
            body = await self.request("GET", at, query=paged, accept=accept, timeout=60)
            page = parse(Page[model], body)  # type: ignore[valid-type]
            yield page
            if not (token := page.metadata.continue_):
                return

    async def each(
        self, model: type[M], at: str, query: Query | None = None, *, metadata_only: bool = False
    ) -> AsyncIterator[M]:
        async for page in self.pages(model, at, query, metadata_only=metadata_only):
            for item in page.items or ():
                yield item

    async def watch(self, at: str, query: Query, *, metadata_only: bool = False) -> AsyncIterator[bytes]:
        """The lines of one watch, however long, until the server ends it."""
        options = await self._options(
            {"Accept": _METADATA.format("") if metadata_only else "application/json"}
        )
        url = self._url(at, {**query, "watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": "600"})
        limits = aiohttp.ClientTimeout(total=None, connect=_TIMEOUT, sock_read=_WATCH_SILENCE)
        with _transport_errors(self.server):
            async with self._session.get(url, timeout=limits, **options) as response:
                if response.status != 200:
                    raise _refusal(response.status, await response.read())
                self._watches.add(response)
                rest = b""
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        yield line

    def cut_watches(self) -> None:
        """After a network fault, one that looks sound may stay silent for as long again."""
        for response in list(self._watches):
            response.close()

    async def exec(self, namespace: str, pod: str, container: str, command: list[str], stdin: bool) -> Exec:
        query = [
            ("container", container),
            ("stdin", str(stdin).lower()),
            ("stdout", "true"),
            ("stderr", "true"),
        ]
        url = self._url(path("pods", namespace, pod, "exec"), query + [("command", word) for word in command])
        with _transport_errors(self.server):
            async with asyncio.timeout(5):
                stream = await self._session.ws_connect(
                    url,
                    protocols=["v4.channel.k8s.io"],
                    timeout=aiohttp.ClientWSTimeout(ws_close=0.2),
                    **await self._options({}),
                )
        return Exec(stream)


async def _configure(kubeconfig: str | None, context: str | None) -> Api:
    configuration = Configuration()
    if (choice := choose(kubeconfig, context)) is None:
        load_incluster_config(configuration)
        return Api(configuration, _OWN_NAMESPACE.read_text().strip(), in_cluster=True)
    merged = kube_config.KubeConfigMerger(choice.files).config
    loader = kube_config.KubeConfigLoader(merged, active_context=choice.context, config_base_path=None)
    await loader.load_and_set(configuration)
    configuration.refresh_api_key_hook = loader.load_and_set
    return Api(
        configuration, loader.current_context["context"].get("namespace") or "default", in_cluster=False
    )


@asynccontextmanager
async def connect(kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator[Api]:
    """Find credentials as kubectl does, then as a pod does."""
    try:
        api = await _configure(kubeconfig, context)
    except KubeconfigError as error:
        raise ApiError(0, str(error)) from None
    except Exception as error:  # the loader raises whatever a malformed file happens to cause
        raise ApiError(0, f"cannot use the kubeconfig: {' '.join(str(error).split())}") from None
    try:
        yield api
    finally:
        await api.close()
