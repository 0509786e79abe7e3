"""Pods and replicas on two nodes, of which one is drained, cut off, and then lost."""

import time

import pytest

from tests.cluster.checks import FINALIZER, PROMPTLY, SURGE, assert_held, outcomes
from tests.cluster.traffic import STEADY
from tests.rig.config import NODE_NAME
from tests.rig.kube import is_ready, name_of
from tests.rig.second_node import TOLERATION, second_node
from tests.rig.shell import wait_for

pytestmark = pytest.mark.alone

SPREAD = {
    "topologyKey": "kubernetes.io/hostname",
    "maxSkew": 1,
    "whenUnsatisfiable": "DoNotSchedule",
    "nodeTaintsPolicy": "Honor",
    "matchLabelKeys": ["pod-template-hash"],
    "labelSelector": {"matchLabels": {"app": "app"}},
}


def request_to(app, node, seconds):
    there = {name_of(pod) for pod in app.pods() if pod["spec"]["nodeName"] == node}
    return wait_for(lambda: (r := app.request(seconds)).pod in there and r, f"a request to reach {node}")


def test_a_rollout_a_node_drain_a_cut_and_a_lost_node(make_app, cluster, fleet, jm_fleet, ns):
    app, control, brief, stranded = (make_app(n, fleets=[fleet]) for n in ("app", "control", "brief", "lost"))
    with second_node(cluster) as node:
        there = TOLERATION | {"nodeName": node.name}
        spread = TOLERATION | {"topologySpreadConstraints": [SPREAD]}
        app.deploy(2, "60s", strategy=SURGE, container=STEADY, pod_spec=spread, wait=False)
        control.deploy(
            1, pod_spec=TOLERATION | {"nodeSelector": {SPREAD["topologyKey"]: node.name}}, wait=False
        )
        stranded.deploy(1, "6s", pod_spec=there, wait=False)
        brief.deploy(1, "6s", wait=False)
        replica = node.add_replica(jm_fleet)
        across = replica["status"]["podIP"], jm_fleet.dialect.http_port
        for each in (app, control, brief, stranded):
            each.wait_ready()
        wait_for(lambda: app.request(via=across), "the new replica to route", ignore=(AssertionError,))

        with app.load(via=[fleet, across], rate=20, long_share=0.2, long_seconds=2) as load:
            old = app.restart()
            assert {pod["spec"]["nodeName"] for pod in old + app.pods()} == {NODE_NAME, node.name}
            app.wait_routed()
            held, cut = request_to(app, node.name, 3), control.request(20)
            cluster.kubectl("drain", node.name, "--pod-selector=app in (app, control)", "--timeout=60s")
            assert {pod["spec"]["nodeName"] for pod in app.wait_rolled_out()} == {NODE_NAME}
        assert not load.result.failures
        assert_held(app, held)
        assert not cut.result().ok

        # The app answers while the replica is cut off, and no other replica has a session.
        held = app.request(1, via=across)
        node.cut()
        cluster.delete("pod", held.pod, ns)
        time.sleep(2.5)
        assert cluster.get("pod", held.pod, ns)["metadata"].get("finalizers") == [FINALIZER]
        node.reconnect()
        assert_held(app, held, within=PROMPTLY + 7)  # TCP's pauses double, so the answer may be that late

        # While Kubernetes takes the replica for ready, it may well be serving.
        node.kill()
        (first,) = brief.pods()
        cluster.delete("pod", name_of(first), ns)
        assert f"{name_of(replica)}: " in cluster.wait_event(ns, first, "DrainTimedOut")["message"]

        cluster.wait("pod", name_of(replica), jm_fleet.ns, lambda pod: not is_ready(pod))
        brief.wait_ready()
        time.sleep(6)  # their drainTimeout
        for each in (brief, stranded):
            (pod,) = each.pods()
            cluster.delete("pod", name_of(pod), ns)
            assert outcomes(each, pod) == ["Drained"]
            assert "unready and silent" in each.events(pod, "Drained")[0]["message"]
