"""What one tenant does to its own pods, or to the gate port, never reaches another's."""

import asyncio
import contextlib
import json
import time
import uuid

import pytest

from tests.cluster.checks import FINALIZER, MARK, TIMEOUT, assert_held, bare_pod, is_armed, states
from tests.rig.kube import is_ready
from tests.rig.load import Background
from tests.rig.shell import wait_for


def test_forged_labels_and_records_cause_no_write_against_another_pods_server(
    make_app, make_namespace, fleet, cluster
):
    victim = make_app("victim").deploy(2)
    # Two pods behind one Service, so that "never the last working server" is not what protects them.
    for port in (18083, 18084):
        container = victim.container(ports=[port])
        container["ports"][0]["name"] = "web"
        pod = bare_pod(victim, f"host{port}", hostNetwork=True, containers=[container])
        pod["metadata"]["labels"] = {"on": "host"}
        cluster.create(pod, victim.ns)
    ports = [{"name": "web", "port": 8080, "targetPort": "web"}]
    victim.add_service("on-host", spec={"selector": {"app": None, "on": "host"}, "ports": ports})
    victim.add_ingress("on-host", "on-host")
    wait_for(lambda: all(len(replica.servers(victim.ns)) == 4 for replica in fleet.replicas), "four servers")
    target = victim.pods()[0]
    server = next(s for s in fleet.replicas[0].servers(victim.ns) if s.ip == target["status"]["podIP"])

    ns = make_namespace()
    forger = make_app("forger", ns=ns)
    for name, spec in (
        ("plain", {}),
        ("host", {"hostNetwork": True, "containers": [forger.container(ports=[])]}),
    ):
        cluster.create(bare_pod(forger, name, **spec), ns)
        cluster.wait("pod", name, ns, is_ready)
        # Its own Service says that it serves on the victim's port.
        forger.labels = {"forged": name}
        forger.add_service(name, [18083])
        claims = {
            "ip": server.ip,
            "backend": server.backend,
            "slot": server.slot,
            "uid": target["metadata"]["uid"],
        }
        record = json.dumps({"since": time.time(), "until": time.time() + 9e9, "minDrain": 3, **claims})
        marks = {"labels": {MARK: "held", **forger.labels}, "annotations": {"drainer.io/hold": record}}
        cluster.patch("pod", name, {"metadata": {**marks, "finalizers": [FINALIZER]}}, ns)
    until = time.time() + 5
    while time.time() < until:
        assert {server.state for replica in fleet.replicas for server in replica.servers(victim.ns)} == {
            "ready"
        }
        time.sleep(0.3)
    pod = cluster.wait("pod", "host", ns, lambda pod: MARK not in pod["metadata"]["labels"], 40)
    assert "finalizers" not in pod["metadata"]
    assert states(fleet.replicas[0], victim, target) == {"ready"}


async def flood(addresses, paths, seconds):
    async def caller(number):
        until = time.time() + seconds
        while time.time() < until:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection(addresses[number % len(addresses)], 8080)
                writer.write(f"GET {paths(number)} HTTP/1.1\r\n\r\n".encode())
                with contextlib.closing(writer):
                    await asyncio.wait_for(reader.read(), 2)
            await asyncio.sleep(0.05)

    await asyncio.gather(*map(caller, range(300)))


@pytest.mark.alone
def test_a_flood_of_gate_calls_starves_neither_admission_nor_the_api_server(app, drainer, cluster, ns):
    app.deploy(2, "60s")
    request = app.request(4)
    idle = next(pod["metadata"] for pod in app.pods() if pod["metadata"]["name"] != request.pod)

    def paths(number):
        uid = idle["uid"] if number % 3 else uuid.uuid4()
        return f"/v1/gate/{uid}?namespace={ns}&name={idle['name']}"

    began, refused = time.time(), drainer.metric("drainer_gate_refused_total")
    callers = Background(flood([pod["status"]["podIP"] for pod in drainer.pods()], paths, 7))
    cluster.delete("pod", request.pod, ns)
    while not callers.done():
        assert is_armed(cluster.create(bare_pod(app, annotations={TIMEOUT: "5s"}), ns, dry_run=True))
        time.sleep(0.1)
    assert_held(app, request)
    reads = [entry for entry in cluster.audit(began, ns, writes_only=False) if entry["verb"] == "get"]
    assert len(reads) <= 2 * 4 * (time.time() - began + 2)
    assert drainer.metric("drainer_gate_refused_total") - refused > 1000
