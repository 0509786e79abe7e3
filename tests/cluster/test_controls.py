"""The control for every test that holds a request in flight: with no annotation, the same act cuts it."""

import pytest

from tests.rig.kube import path_of


def restart(app, _pod):
    app.restart(wait=False)


def evict(app, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    app.cluster.request("POST", path_of("pod", f"{pod}/eviction", app.ns), eviction)


WAYS = {
    "rollout": ({}, restart),
    "Recreate": ({"strategy": {"type": "Recreate"}}, restart),
    "StatefulSet": ({"kind": "StatefulSet"}, restart),
    "DaemonSet": ({"kind": "DaemonSet"}, restart),
    "scale-down": ({}, lambda app, _: app.scale(0, wait=False)),
    "deletion": ({}, lambda app, pod: app.cluster.delete("pod", pod, app.ns)),
    "eviction": ({}, evict),
    "namespace deletion": ({}, lambda app, _: app.cluster.delete("namespace", app.ns)),
}


@pytest.mark.parametrize(("workload", "act"), WAYS.values(), ids=list(WAYS))
def test_an_unprotected_request_is_cut(app, workload, act):
    app.deploy(1, **workload)
    request = app.request(48)
    act(app, request.pod)
    assert not request.result(60).ok
    app.collector.wait("sigterm", request.pod)
    assert not app.collector.last_response(request.pod)
