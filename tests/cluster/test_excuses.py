"""One broken HAProxy does not hold every drain in the cluster."""

import contextlib
import time

import pytest

from drainer.core.routing import TAKES_EFFECT
from tests.cluster.checks import assert_held, outcomes
from tests.rig.kube import is_ready, name_of

pytestmark = pytest.mark.alone

SWEEP, TIMEOUT = 5, 6


@contextlib.contextmanager
def broken_replicas(cluster, fleet):
    """One that never becomes ready, and one whose HAProxy crashes for good while its controller runs on."""

    def container(name, script, **more):
        return {"name": name, "image": cluster.images["busybox"], "command": ["sh", "-c", script], **more}

    idle, mounts = "sleep inf", [{"name": "state", "mountPath": "/state"}]
    crash = "[ -e /state/crash ] && exit 1; touch /state/crash; exec sleep inf"
    never = {"tcpSocket": {"port": 9}}
    containers = {
        "never-ready": [container(fleet.dialect.container, idle, readinessProbe=never)],
        "crashing": [
            container(fleet.dialect.container, idle),
            container("haproxy", crash, volumeMounts=mounts),
        ],
    }
    try:
        for name, each in containers.items():
            spec = {"containers": each, "volumes": [{"name": "state", "emptyDir": {}}]}
            metadata = {"name": name, "labels": fleet.labels}
            cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec}, fleet.ns)
        cluster.wait("pod", "never-ready", fleet.ns, lambda pod: pod["status"]["phase"] == "Running")
        cluster.kill_container(cluster.wait("pod", "crashing", fleet.ns, is_ready), "haproxy")
        cluster.wait("pod", "crashing", fleet.ns, lambda pod: "CrashLoopBackOff" in str(pod["status"]))
        yield
    finally:
        for name in containers:
            cluster.delete("pod", name, fleet.ns, grace=1)


def test_only_a_replica_that_may_have_traffic_for_the_pod_holds_it(make_app, cluster, fleet, jm_fleet, ns):
    apart, moved = (make_app(name, fleets=[fleet]) for name in ("apart", "moved"))
    routed = make_app("routed")
    for app in (apart, moved):
        app.deploy(1, f"{TIMEOUT}s", ingress_annotations={"rig.test/only": fleet.preset}, wait=False)
    routed.deploy(1, f"{TIMEOUT}s")
    known_at = time.time() + TAKES_EFFECT + SWEEP + 1
    (hung,) = jm_fleet.replicas
    with broken_replicas(cluster, fleet):
        time.sleep(max(known_at - time.time(), TIMEOUT + 1))
        hung.pause(stay_ready=True)
        moved.add_ingress("elsewhere")
        held = {app: app.pods()[0] for app in (routed, moved)}
        time.sleep(SWEEP + 4)  # until a reading has failed, so that the drain's time is not spent on that
        request = apart.request(1)
        for pod in (request.pod, *held.values()):
            cluster.delete("pod", name_of(pod), ns)
        assert_held(apart, request)
        message = apart.events(request.pod, "Drained")[0]["message"]
        assert f"{hung.name} was not waited for, as its fleet had no backend" in message
        assert "never-ready was not waited for, as it has never been ready" in message
        assert "crashing was not waited for, as it has been unready and silent" in message
        ended = {app: outcomes(app, pod) for app, pod in held.items()}
        assert is_ready(cluster.find("pod", hung.name, jm_fleet.ns)), "an unready replica is soon excused"
        for app, pod in held.items():
            assert ended[app] == ["DrainTimedOut"]
            assert f"{hung.name}: unknown" in app.events(pod, "DrainTimedOut")[0]["message"]
        hung.resume()
