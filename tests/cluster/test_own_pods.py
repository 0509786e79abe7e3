"""HAProxy's own rollouts. test_rig.py has the control: unprotected, they fail requests."""

import pytest

from tests.cluster.checks import MIN_DRAIN, SURGE, TIMEOUT, is_armed, outcomes
from tests.rig.balancer import Balancer
from tests.rig.fleet import Fleet

pytestmark = pytest.mark.alone


def test_haproxy_and_the_app_roll_together_behind_a_late_balancer(app, drainer, cluster, make_namespace):
    annotations = {TIMEOUT: "60s", MIN_DRAIN: "6s"}
    deployment = Fleet(cluster, make_namespace(), "haproxytech", 2, annotations=annotations).deploy()
    daemon_set = Fleet(
        cluster, make_namespace(), "haproxy-ingress", kind="DaemonSet", annotations=annotations
    ).deploy()
    deployment.patch({"spec": {"strategy": SURGE}})
    daemon_set.patch({"spec": {"updateStrategy": SURGE}})
    app.fleets = fleets = [deployment, daemon_set]
    drainer.upgrade(
        {"haproxy": {"fleets": [{"namespace": each.ns, "preset": each.preset} for each in fleets]}}
    )
    app.deploy(2, "60s", strategy=SURGE)
    assert all(is_armed(pod) for each in fleets for pod in each.pods())

    with Balancer(deployment, 4) as first, Balancer(daemon_set, 4) as second:
        mix = {"rate": 30, "long_share": 0.05, "long_seconds": 3}
        with (
            app.load([first, second], **mix) as new,
            app.load([first, second], keep_alive=True, **mix) as kept,
        ):
            long = app.request(10, first)
            old = [(each, each.restart(wait=False)) for each in (*fleets, app)]
            for each in (*fleets, app):
                each.wait_rolled_out()
        assert long.result().ok
    assert not new.result.failures
    assert not kept.result.failures
    assert [outcomes(each, pod) for each, pods in old for pod in pods] == [["Drained"]] * 5
