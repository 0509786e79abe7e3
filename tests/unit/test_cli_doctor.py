"""doctor's decisions."""

import base64
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from drainer.cli.doctor import admission, clocks, fleets, gates, network, workloads
from drainer.cli.doctor.examination import judge_deployment
from drainer.cli.doctor.findings import failure, ok, render, skipped
from drainer.cli.doctor.selectors import matches
from drainer.cli.installation import Installation
from drainer.controllers.certificates import issue
from drainer.core import names
from drainer.core.fleet import Listing, replicas_of
from drainer.core.pod import Arming, GateVolume, Pod
from drainer.core.report import UNREAD, ReplicaReport, RoutesReport, ServiceReport, StatusReport
from drainer.settings import FleetSettings, Settings, parse_settings

OTHER_WEBHOOKS = ("updates", "deletions", "annotations", "ingresses")
NOW = datetime(2030, 1, 1, tzinfo=UTC)
WEB = workloads.Protected(
    Pod("shop", "web", "uid", arming=Arming(45, 1, 30), ips=("10.0.0.5",)), 45, {"app": "web"}
)
APP = network.Party("shop", {"team": "shop"}, {"app": "web"}, ("10.0.0.5",))
DRAINER = network.Party("drainer", {"team": "ops"}, {"app": "drainer"}, ("10.0.1.9",))


def levels(findings):
    return [(finding.check, finding.level) for finding in findings]


@pytest.mark.parametrize(
    ("skew", "says"), [(0, None), (4.9, None), (-4.9, None), (60.2, "1m ahead of"), (-7, "7s behind")]
)
def test_a_clock_that_is_off_either_way_draws_a_warning_that_names_its_node(skew, says):
    replica = Pod("drainer", "drainer-a", "uid", node="node-2")
    finding = clocks.judge(replica, f"drainer_leader 1.0\ndrainer_clock_skew_seconds {skew}\n")
    assert (finding and finding.level) == (says and "warning")
    if says:
        assert f"drainer/drainer-a is {says} the API server's; drainer corrects" in finding.message
        assert "time sync of node node-2" in finding.fix


def test_a_replica_that_reports_no_clock_is_not_taken_to_be_in_step():
    assert clocks.judge(Pod("drainer", "drainer-a", "uid"), "drainer_leader 1.0\n").level == "skipped"


@pytest.mark.parametrize(("patience", "says"), [(15, "no such socket"), (0, "not listed yet")])
async def test_a_new_leader_is_given_a_while_to_try_each_replica(monkeypatch, patience, says):
    def status(*errors, gaps=()):
        replica = {"name": "a", "reachable": False, "version": "", "master": True, "old_workers": 0}
        replicas = [ReplicaReport(error=error, **replica) for error in errors]
        return StatusReport(leader="x", gaps=gaps, replicas=replicas, drains=[])

    async def ask(*_):
        return next(answers)

    _, unlisted = replicas_of([Listing("ingress", "app=haproxy", [], False)], 0)
    answers = iter([status(gaps=unlisted), status(UNREAD), status("no such socket")])
    monkeypatch.setattr(Installation, "ask", ask)
    monkeypatch.setattr("drainer.cli.installation._FIRST_READINGS", patience)
    (finding,) = fleets.judge_replicas(await Installation(*[None] * 5).settled_status(), 1)
    assert says in finding.message and "selector" not in finding.fix


def test_a_fix_of_several_lines_stays_aligned():
    assert render(
        [ok("pods", "fine"), failure("fleets", "none", "add:\nhaproxy:"), skipped("network", "no")]
    ) == [
        "ok    pods             fine",
        "FAIL  fleets           none",
        "      fix: add:",
        "           haproxy:",
        "skip  network          not checked: no",
        "",
        "1 failure, 0 warnings, 1 not checked.",
    ]


@pytest.mark.parametrize(
    ("wanted", "ready", "level"),
    [(2, 2, "ok"), (2, 1, "warning"), (1, 1, "warning"), (2, 0, "failure"), (0, 0, "failure")],
)
def test_drainer_needs_one_ready_pod_and_should_have_two(wanted, ready, level):
    metadata = {"name": "drainer", "namespace": "drainer"}
    deployment = {"metadata": metadata, "spec": {"replicas": wanted}, "status": {"readyReplicas": ready}}
    assert judge_deployment(deployment).level == level


@pytest.mark.parametrize(
    ("operator", "values", "with_it", "without"),
    [
        ("In", ["a"], True, False),
        ("In", ["b"], False, False),
        ("NotIn", ["a"], False, True),
        ("Exists", None, True, False),
        ("DoesNotExist", None, False, True),
    ],
)
def test_selectors_match_as_in_kubernetes(operator, values, with_it, without):
    selector = {"matchExpressions": [{"key": "k", "operator": operator, "values": values}]}
    assert (matches(selector, {"k": "a"}), matches(selector, {})) == (with_it, without)


def hook(bundle=b"", name="pods.drainer.io", **more):
    config = {"service": {"name": "drainer", "namespace": "drainer"}, "caBundle": base64.b64encode(bundle)}
    return {"name": name, "failurePolicy": "Ignore", "clientConfig": config, **more}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({}, "6 webhooks registered"),
        ({"failurePolicy": "Fail"}, "refuse requests while drainer is down: pods.drainer.io"),
        ({"clientConfig": {"url": "https://example.com"}}, "not pointed at drainer's Service"),
        ({"namespaceSelector": {"matchLabels": {"drain": "yes"}}}, "where the webhooks do not look: shop"),
    ],
)
def test_an_edited_webhook_is_noticed(change, says):
    hooks = {f"{name}.drainer.io": hook() for name in (*OTHER_WEBHOOKS, "try-2.pods")}
    *_, last = admission.judge_webhooks({**hooks, admission.ARMING: hook(**change)}, Settings(), {"shop": {}})
    assert says in last.message
    assert last.level == ("failure" if change else "ok")


@pytest.mark.parametrize(("mode", "levels"), [("enforce", ["ok", "warning"]), ("observe", ["ok"])])
def test_arming_with_no_further_try_is_noticed_where_drainer_arms(mode, levels):
    hooks = {f"{name}.drainer.io": hook() for name in (*OTHER_WEBHOOKS, "pods")}
    assert [found.level for found in admission.judge_webhooks(hooks, Settings(mode=mode), {})] == levels


@pytest.mark.parametrize(
    ("host", "age", "trusted", "level", "says"),
    [
        ("drainer.drainer.svc", 1, True, "ok", "valid until"),
        ("drainer.drainer.svc", 85, True, "warning", "overdue"),
        ("drainer.drainer.svc", 91, True, "failure", "expired"),
        ("drainer.drainer.svc", 1, False, "failure", "not trusted"),
        ("drainer.other.svc", 1, True, "failure", "not for drainer.drainer.svc"),
    ],
)
def test_the_certificate_must_be_current_trusted_and_for_the_service(host, age, trusted, level, says):
    served, other = (issue(host, 90 * 86400, NOW.timestamp())[0] for _ in range(2))
    hooks = [hook(other + served if trusted else other)]
    found = admission.judge_certificate(served, hooks, Settings(), NOW + timedelta(days=age))
    assert found.level == level
    assert says in found.message


def test_a_missing_certificate_points_at_whoever_issues_it():
    managed = parse_settings("certificates: {certManager: true}")
    assert "logs deploy/drainer" in admission.judge_certificate(b"", [], Settings(), NOW).fix
    assert "describe certificate" in admission.judge_certificate(b"", [], managed, NOW).fix


def test_the_values_offered_for_a_fleet_parse_even_where_a_namespace_looks_like_a_boolean():
    found = fleets.judge_fleets(0, [{"namespace": "no", "preset": "haproxytech", "container": "main"}])
    values = found.fix.partition("\n")[2]
    assert found.level == "failure"
    assert yaml.safe_load(values)["haproxy"]["fleets"][0]["namespace"] == "no"
    assert parse_settings(values).haproxy.fleets[0].container == "main"


@pytest.mark.parametrize(
    ("change", "level", "says"),
    [
        ({"old_workers": 2}, "ok", "2 old workers"),
        ({"old_workers": 40}, "warning", "reloads"),
        ({"master": False}, "warning", "master socket"),
        ({"reachable": False, "error": "pods/exec is not granted"}, "failure", "helm upgrade"),
        ({"reachable": False, "error": '"socat": executable file not found'}, "failure", "transport: tcp"),
    ],
)
def test_each_replica_is_judged_with_a_fitting_fix(change, level, says):
    sound = {
        "name": "edge/a",
        "reachable": True,
        "error": "",
        "version": "3.2",
        "master": True,
        "old_workers": 0,
    }
    report = StatusReport(leader="a", gaps=[], drains=[], replicas=[ReplicaReport(**sound | change)])
    (found,) = fleets.judge_replicas(report, configured=1)
    assert found.level == level
    assert says in found.message + found.fix


@pytest.mark.parametrize(
    ("line", "seconds", "level"),
    [
        ("hard-stop-after 30m", 1800, "ok"),
        ("hard-stop-after 1800000", 1800, "ok"),
        ("hard-stop-after\t30s # short", 30, "warning"),
        ("hard-stop-after 500ms", 0.5, "warning"),
        ("# hard-stop-after 1s", None, "ok"),
    ],
)
def test_hard_stop_after_is_read_in_haproxys_units(line, seconds, level):
    limit = fleets.hard_stop_after(f"global\n  {line}\n".encode())
    assert limit == seconds
    assert (
        fleets.judge_hard_stop(FleetSettings(namespace="edge", preset="haproxytech"), limit, 45).level
        == level
    )


@pytest.mark.parametrize(
    ("hook", "sleeps"),
    [
        ({"sleep": {"seconds": 5}}, True),
        ({"exec": {"command": ["/bin/sleep", "10"]}}, True),
        (
            {
                "exec": {
                    "command": ["/.drainer/busybox", "sh", "/.drainer/gate", "exec", "sh", "-c", "sleep $S"]
                }
            },
            True,
        ),
        ({"exec": {"command": ["/.drainer/busybox", "sh", "/.drainer/gate"]}}, False),
        ({"exec": {"command": ["app", "--no-sleep", "1"]}}, False),
    ],
)
def test_a_leftover_sleep_is_found_before_and_after_arming(hook, sleeps):
    raw = {"metadata": {}, "spec": {"containers": [{"lifecycle": {"preStop": hook}}]}}
    found = workloads.judge([workloads.Protected.of(raw, WEB.pod, 45)], False, "busybox")
    assert (("preStop", "warning") in levels(found)) == sleeps


def test_a_gate_image_that_cannot_be_pulled_is_a_failure():
    gate = {"name": names.GATE, "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    raw = {"metadata": {}, "spec": {"containers": []}, "status": {"initContainerStatuses": [gate]}}
    found = workloads.judge([workloads.Protected.of(raw, WEB.pod, 45)], False, "busybox")
    assert ("gate image", "failure") in levels(found)


def test_a_gate_for_another_architecture_than_its_nodes_is_a_failure():
    annotations = {names.GATE_FILE: "#!/.drainer/amd64\n"}
    pod = replace(
        WEB.pod, arming=Arming(1, 1, 1), gate=GateVolume("programs", 1), node="a", annotations=annotations
    )
    for node, level in (("amd64", "ok"), ("s390x", "failure")):
        found = gates.judge_files([replace(WEB, pod=pod)], [("shop", "programs")], {"a": node})
        assert levels(found) == [("gate files", level)]


def test_an_install_that_protects_nothing_gets_a_warning():
    assert levels(workloads.judge([], False, "busybox")) == [("pods", "warning")]
    assert levels(workloads.judge([WEB], True, "busybox")) == [("pods", "warning")]


def test_only_a_ready_pod_that_is_not_haproxy_must_be_routed_to():
    nowhere = RoutesReport(addresses=[], by_cluster_ip=[])
    assert levels(workloads.judge_routes([WEB], nowhere, [])) == [("routes", "warning")]
    assert levels(workloads.judge_routes([replace(WEB, ready=False)], nowhere, [])) == []
    assert levels(workloads.judge_routes([WEB], nowhere, ["shop/web"])) == []


@pytest.mark.parametrize(
    ("selector", "hidden"), [({"app": "web"}, True), ({"app": "api"}, False), ({}, False)]
)
def test_service_upstream_matters_only_in_front_of_an_opted_in_pod(selector, hidden):
    service = ServiceReport(namespace="shop", name="web", selector=selector)
    found = workloads.judge_routes([WEB], RoutesReport(addresses=["10.0.0.5"], by_cluster_ip=[service]), [])
    assert levels(found) == [("service-upstream", "warning") if hidden else ("routes", "ok")]


def policy(namespace, way, *rules, pods=None):
    spec = {"podSelector": {"matchLabels": pods}, "policyTypes": [way], way.lower(): list(rules)}
    return {"metadata": {"namespace": namespace, "name": "p"}, "spec": spec}


OPS = {"namespaceSelector": {"matchLabels": {"team": "ops"}}}


@pytest.mark.parametrize(
    ("policies", "passes"),
    [
        ([], True),
        ([policy("shop", "Egress")], False),
        ([policy("shop", "Ingress"), policy("other", "Egress"), policy("drainer", "Egress")], True),
        ([policy("shop", "Egress", pods={"app": "db"})], True),
        ([policy("shop", "Egress"), policy("shop", "Egress", {})], True),
        ([policy("shop", "Egress", {"to": [OPS], "ports": [{"port": 8080}]})], True),
        ([policy("shop", "Egress", {"to": [OPS], "ports": [{"port": 80}]})], False),
        ([policy("shop", "Egress", {"ports": [{"port": "gate"}]})], True),
        ([policy("shop", "Egress", {"ports": [{"port": 8000, "endPort": 9000}]})], True),
        ([policy("shop", "Egress", {"ports": [{"protocol": "UDP"}]})], False),
        ([policy("shop", "Egress", {"to": [{"podSelector": {}}]})], False),
        ([policy("shop", "Egress", {"to": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]})], True),
        (
            [
                policy(
                    "shop", "Egress", {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}]}
                )
            ],
            False,
        ),
        ([policy("drainer", "Ingress")], False),
        ([policy("drainer", "Ingress", {"from": [OPS]})], False),
        ([policy("drainer", "Ingress", {"from": [{"namespaceSelector": {}}]})], True),
    ],
)
def test_the_gates_call_must_pass_the_policies_at_both_ends(policies, passes):
    assert levels(network.judge(policies, [APP], [DRAINER], 8080)) == [
        ("network", "ok" if passes else "failure")
    ]
