import pytest

from drainer.core.drift import Difference, Persistence, compare, tie
from drainer.core.endpoints import Endpoints, Member, Slice
from drainer.core.objects import Service
from drainer.core.pod import Pod
from drainer.core.servers import Address, Server

A, B, V6 = Address("10.0.0.1", 8080), Address("10.0.0.2", 8080), Address("fd00::1", 8080)
SPEC = {
    "selector": {"a": "b"},
    "clusterIPs": ["10.96.0.9"],
    "ports": [{"name": "web", "port": 80, "targetPort": 8080}],
}


def services(**changes):
    return {("ns", "shop"): Service(metadata={"namespace": "ns", "name": "shop"}, spec=SPEC | changes)}


def row(address, status="UP", weight=1):
    return Server("ns_svc_shop_web", "SRV_1", 3, address, status, weight, False, 0, 0, 0)


def member(address, pod="a", ready=True, terminating=False):
    return Member(address, "web", pod, ready, terminating)


def differences(rows, members, leaving=(), **changes):
    endpoints = Endpoints()
    endpoints.replace(None, Slice("ns", "shop", tuple(members)))
    found = compare(rows, "haproxytech", services(**changes), endpoints, lambda address: address in leaving)
    return [(d.kind, d.address) for comparison in found for d in comparison.differences]


@pytest.mark.parametrize(
    ("naming", "backend", "tied"),
    [
        *(
            ("haproxytech", name, True)
            for name in ("ns_svc_shop_web", "ns_svc_shop_80", "ns_in_svc_shop_web", "ns_shop_web")
        ),
        *(
            ("haproxytech", name, False)
            for name in ("ns_route", "ns_svc_other_web", "ns_svc_shop_8080", "stats")
        ),
        *(("haproxy-ingress", name, True) for name in ("ns_shop_8080", "_tcp_ns_shop_80")),
        *(("haproxy-ingress", name, False) for name in ("ns_shop_80", "ns_shop__rule0", "_error404")),
        ("none", "ns_svc_shop_web", False),
    ],
)
def test_backends_are_tied_to_services_by_each_controllers_names(naming, backend, tied):
    assert (tie(backend, naming, services()) is not None) == tied


def test_a_stale_and_a_missing_address_are_both_named():
    assert differences([row(A)], [member(B)]) == [("stale", A), ("missing", B)]
    assert differences([row(A, "MAINT")], [member(A)]) == [("missing", A)]
    assert differences([row(A)], []) == [("stale", A)]


def test_what_is_not_drift():
    going = [member(A, ready=False, terminating=True)]
    for harmless in (row(A, "DRAIN"), row(A, weight=0), row(A, "MAINT"), row(Address("127.0.0.1", 6061))):
        assert not differences([harmless], going)
    assert not differences([row(A, "DOWN")], [member(A)])
    assert not differences([row(A)], [member(A, ready=None), member(B, "b", ready=None)])
    assert not differences([row(A)], [member(A), member(V6)])
    assert not differences([row(A, "MAINT")], [member(A)], leaving=[A])
    assert not differences([row(Address("10.96.0.9", 80))], [member(A)])
    assert not differences([row(B)], [member(A)], selector=None)
    assert not differences([row(B)], [member(A)], type="ExternalName")


def test_a_run_of_short_differences_never_adds_up_to_drift():
    first, second, clocks = Difference("b", "stale", A), Difference("b", "stale", B), Persistence()
    readings = [
        (0, [first]),
        (10, [first, second]),
        (14, [second]),
        (16, [first, second]),
        (25, [first, second]),
    ]
    assert [clocks.lasting(found, now, 15) for now, found in readings] == [[], [], [], [], [second]]


def test_a_host_network_pod_cannot_claim_another_pods_port_through_a_service():
    endpoints = Endpoints()
    endpoints.replace(None, Slice("victim", "shop", (member(A, "victim"),)))
    own = Address(A.ip, 9000)
    endpoints.replace(None, Slice("ns", "forged", (member(A, "forger"), member(own, "forger"))))
    forger = Pod("ns", "forger", "forger", ips=(A.ip,), host_ports=())
    assert A not in endpoints.target(forger)
    assert own in endpoints.target(forger)
    assert endpoints.belongs_to_another(A, forger)
