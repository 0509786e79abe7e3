"""How fast one drainer replica arms pods, timed at a client that talks TLS straight to it."""

import asyncio
import base64
import gc
import json
import re
import ssl
import time
import uuid

from tests.bench.section import Data, Verdict
from tests.bench.usage import meter_of
from tests.rig.app import App
from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.figures import percentile, table
from tests.rig.kube import name_of
from tests.rig.load import Address, Connection
from tests.rig.release import NAME, NAMESPACE, Drainer
from tests.rig.rollout import new_app
from tests.rig.shell import wait_for

EXCLUSIVE = True
HOST = f"{NAME}.{NAMESPACE}.svc"
_CONNECTIONS = 8


def review_for(app: App) -> bytes:
    """The request that the API server sends when the app's ReplicaSet creates a pod."""
    owner = wait_for(lambda: app.cluster.list("replicaset", app.ns), "a ReplicaSet")[0]
    template = owner["spec"]["template"]
    template["metadata"]["generateName"] = f"{name_of(owner)}-"
    # With no owner nothing opts it in, so this only fills in the defaults.
    pod = app.cluster.create({"kind": "Pod", **template}, app.ns, dry_run=True)
    reference = {"name": name_of(owner), "uid": owner["metadata"]["uid"], "controller": True}
    pod["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", **reference}]
    request = {
        "uid": str(uuid.uuid4()),
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "namespace": app.ns,
        "operation": "CREATE",
        "userInfo": {"username": "system:serviceaccount:kube-system:replicaset-controller"},
        "object": pod,
    }
    body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    head = f"POST /admit/pods?timeout=5s HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def offer(address: Address, tls: ssl.SSLContext, review: bytes, rate: int, seconds: int) -> list[float]:
    """Open loop: each latency counts from when the request was due, so a stall is not hidden."""
    idle: asyncio.Queue[Connection] = asyncio.Queue()

    async def ask(due: float) -> float:
        reader, writer = await idle.get()
        writer.write(review)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
        latency = time.monotonic() - due
        idle.put_nowait((reader, writer))
        if b'"patch"' not in body:
            raise RigError(f"the webhook did not arm the pod: {body[:300]!r}")
        return latency

    async with asyncio.timeout(seconds + 30):
        for _ in range(_CONNECTIONS):
            idle.put_nowait(await asyncio.open_connection(*address, ssl=tls, server_hostname=HOST))
        await ask(0)  # the first has to fetch the ReplicaSet
        asked, began = [], time.monotonic()
        for number in range(rate * seconds):
            due = began + number / rate
            await asyncio.sleep(due - time.monotonic())
            asked.append(asyncio.create_task(ask(due)))
        latencies = await asyncio.gather(*asked)
    while not idle.empty():
        idle.get_nowait()[1].transport.abort()
    return latencies


def run(cluster: Cluster, quick: bool) -> Data:
    authority = cluster.get("secret", f"{NAME}-tls", NAMESPACE)["data"]["ca.crt"]
    tls = ssl.create_default_context(cadata=base64.b64decode(authority).decode())
    leader, sizes = Drainer(cluster).leader(), []
    ports = {port["name"]: port["containerPort"] for port in leader["spec"]["containers"][0]["ports"]}
    address = leader["status"]["podIP"], ports["webhook"]
    with new_app(cluster) as app:
        review = review_for(app.deploy(0, "60s", expose=False, wait=False))
        gc.freeze()  # or this client's own collections would count against the webhook
        for rate in (20, 200):
            meter = meter_of([cluster.container_pid(leader)])
            latencies = asyncio.run(offer(address, tls, review, rate, 2 if quick else 10))
            ranks = {f"p{rank}": percentile(latencies, rank) for rank in (50, 99, 100)}
            sizes.append({"rate": rate, "requests": len(latencies), "cores": meter.cores()[0], **ranks})
    return {"sizes": sizes}


def details(data: Data) -> str:
    rows = (
        [
            size["rate"],
            f"{size['requests']:,}",
            *(f"{size[rank] * 1000:.1f} ms" for rank in ("p50", "p99", "p100")),
            f"{size['cores']:.1%}",
        ]
        for size in data["sizes"]
    )
    return table(["Pods a second", "Requests", "Median", "p99", "Worst", "Share of a core"], rows)


def verdicts(data: Data) -> list[Verdict]:
    size = data["sizes"][-1]
    what = f"Admission of a pod CREATE, {size['rate']} a second, p99"
    return [Verdict(what, "10 ms", f"{size['p99'] * 1000:.1f} ms", size["p99"] <= 0.010)]
