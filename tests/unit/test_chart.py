"""The chart, as Helm renders it."""

import json
import re

import pytest
import yaml
from prometheus_client import REGISTRY

from drainer.cli.doctor import network, permissions
from drainer.cli.doctor.selectors import matches
from drainer.core.selector import selects
from drainer.settings import PRESETS, Settings, parse_settings
from drainer.telemetry import metrics
from tests.rig import config, programs
from tests.rig.kube import path_of
from tests.rig.shell import run

FLEETS = [
    {"namespace": "edge", "preset": "haproxytech"},
    {"namespace": "inner", "selector": {"app": "haproxy"}, "transport": "tcp", "port": 9999},
]
EVERYTHING = {
    "haproxy": {"fleets": FLEETS},
    "certificates": {"certManager": True},
    "monitoring": {part: {"enabled": True} for part in ("serviceMonitor", "prometheusRule", "dashboard")},
    "networkPolicy": {
        "enabled": True,
        "apiServerCIDRs": ["192.0.2.0/24"],
        "metricsFrom": [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}],
        "gateEgressNamespaces": ["shop"],
    },
}
ON_HOST = {"hostNetwork": True, "webhooks": {"port": 9443}}


def program(name):
    return programs.which(name) or pytest.skip(f"{name} is not installed: run ./dev test")


def template(values, release="drainer", check=True):
    options = ("--namespace=ops", "--kube-version=1.34.0", "--values=-")
    return run(
        program("helm"), "template", release, config.CHART, *options, input=json.dumps(values), check=check
    )


def render(values, release="drainer"):
    things = filter(None, yaml.safe_load_all(template(values, release).stdout))
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in things}


def settings_of(rendered):
    return parse_settings(rendered["ConfigMap", "drainer"]["data"]["config.yaml"])


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.fixture(scope="module")
def dashboard_queries(everything):
    dashboard = json.loads(everything["ConfigMap", "drainer-dashboard"]["data"]["drainer.json"])
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_it_lints_and_renders_the_same_every_time_with_no_ca_bundle(values):
    options = ("--strict", "--kube-version=1.34.0", "--values=-")
    run(program("helm"), "lint", config.CHART, *options, input=json.dumps(values))
    first = template(values).stdout
    assert first == template(values).stdout
    assert "caBundle" not in first


def test_the_options_are_off_by_default():
    rendered = render({})
    assert not {kind for kind, _ in rendered} & {
        "ServiceMonitor",
        "PrometheusRule",
        "NetworkPolicy",
        "Issuer",
    }
    assert ("ConfigMap", "drainer-dashboard") not in rendered


def test_the_charts_defaults_are_drainers_own():
    assert settings_of(render({})) == Settings(namespace="ops")


def test_the_rendered_settings_parse(everything):
    settings = settings_of(everything)
    assert settings.certificates.cert_manager
    assert [fleet.selector for fleet in settings.haproxy.fleets] == [
        "app.kubernetes.io/name=kubernetes-ingress",
        "app=haproxy",
    ]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"haproxy": {"fleet": []}}, "fleet"),
        ({"haproxy": {"fleets": [{"preset": "haproxytech"}]}}, "namespace"),
        ({"haproxy": {"fleets": [{"namespace": "a", "preset": "nginx"}]}}, "preset"),
        ({"haproxy": {"fleets": [{"namespace": "a", "preset": "haproxytech", "transport": "tcp"}]}}, "port"),
        ({"mode": "dry"}, "mode"),
        ({"maxDrainTimeout": "soon"}, "maxDrainTimeout"),
        ({"tracing": {"endpoint": "jaeger:4318"}}, "endpoint"),
        ({"certificates": {"certManager": "yes"}}, "certManager"),
        ({"monitoring": {"prometheusRule": {"disabled": ["NoSuchAlert"]}}}, "disabled"),
        ({"networkPolicy": {"apiServerCIDRs": ["192.0.2.1"]}}, "apiServerCIDRs"),
        ({"networkPolicy": {"metricsFrom": [{}]}}, "metricsFrom"),
        ({"webhooks": {"port": 443}}, "port"),
        ({"webhooks": {"port": 9090}}, "must differ"),
        ({"hostNetwork": True}, "belongs to the kubelet: set webhooks.port"),
        ({**ON_HOST, "ports": {"metrics": 10249}}, "belongs to kube-proxy: set ports.metrics"),
        ({**ON_HOST, "networkPolicy": {"enabled": True}}, "would protect nothing"),
    ],
)
def test_the_schema_refuses_a_bad_value_by_name(values, named):
    done = template(values, check=False)
    assert done.returncode
    assert named in done.stderr


@pytest.mark.parametrize("values", [{"haproxy": {"fleets": FLEETS}}, EVERYTHING, {"mode": "observe"}])
def test_the_roles_grant_what_doctor_checks_for_and_what_doctor_itself_uses(values):
    rendered = render(values)
    granted = {
        permissions.Need(verb, group, resource, role["metadata"].get("namespace", ""), name)
        for (kind, title), role in rendered.items()
        if kind in ("Role", "ClusterRole") and "uninstall" not in title
        for rule in role["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }
    doctors_own = {permissions.Need("list", "networking.k8s.io", "networkpolicies")} | {
        permissions.Need("get", "admissionregistration.k8s.io", path_of(kind).rpartition("/")[2], "", name)
        for kind, name in rendered
        if kind.startswith("ValidatingAdmissionPolicy")
    }
    assert granted == {*permissions.needs(settings_of(rendered)), *doctors_own}


TRIES = 5
SELECTORS = [
    {"app": "edge", "tier": "1"},
    "app=edge",
    " app == edge , tier != 1",
    "app in (edge, inner),!tier",
    "app notin (inner),tier",
    "index in (a),inner",
]


def test_in_kube_system_the_webhook_and_drainer_pick_the_same_pods_and_only_a_fleets():
    base = {"namespace": "kube-system", "preset": "haproxytech", "protectInKubeSystem": True}
    fleets = [{**base, "preset": preset} for preset in PRESETS] + [{**base, "selector": s} for s in SELECTORS]
    unasked = [{**base, "protectInKubeSystem": False}, {**base, "namespace": "edge"}]
    rendered = render({"haproxy": {"fleets": fleets + unasked}})
    hooks = rendered["MutatingWebhookConfiguration", "drainer"]["webhooks"]
    there = [
        hook
        for hook in hooks
        if matches(hook["namespaceSelector"], {"kubernetes.io/metadata.name": "kube-system"})
    ]
    pods = [{"app.kubernetes.io/name": name} for name in ("kubernetes-ingress", *PRESETS, "coredns")]
    pods += [{"app": app, **tier} for app in ("edge", "inner") for tier in ({}, {"tier": "1"}, {"tier": "2"})]
    pods += [{"index": "a", "inner": ""}]
    assert len(there) == TRIES * len(fleets)
    for number, hook in enumerate(there):
        fleet = settings_of(rendered).haproxy.fleets[number // TRIES]
        picked = [labels for labels in pods if matches(hook["objectSelector"], labels)]
        assert picked == [labels for labels in pods if selects(fleet.selector, labels)]
        assert 0 < len(picked) <= 3


def test_cert_manager_renews_under_a_ca_that_stays(everything):
    served, authority = (everything["Certificate", name]["spec"] for name in ("drainer", "drainer-ca"))
    assert (served["secretName"], served["dnsNames"]) == ("drainer-tls", ["drainer.ops.svc"])
    issuer = everything["Issuer", served["issuerRef"]["name"]]["spec"]
    assert issuer == {"ca": {"secretName": authority["secretName"]}}
    assert authority["privateKey"]["rotationPolicy"] == "Never"
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        annotations = everything[kind, "drainer"]["metadata"]["annotations"]
        assert annotations["cert-manager.io/inject-ca-from"] == "ops/drainer"


@pytest.mark.parametrize(("lifetime", "duration"), [(31536000, "31536000s"), ("720H 30m", "720h30m")])
def test_cert_manager_gets_the_lifetime_as_a_go_duration(lifetime, duration):
    rendered = render({"certificates": {"certManager": True, "lifetime": lifetime}})
    assert rendered["Certificate", "drainer"]["spec"]["duration"] == duration


def test_the_network_policies_admit_gates_and_keep_other_pods_from_the_other_ports(everything):
    policies = [thing for (kind, _), thing in everything.items() if kind == "NetworkPolicy"]
    labels = everything["Deployment", "drainer"]["spec"]["template"]["metadata"]["labels"]
    drainer = network.Party("ops", {"kubernetes.io/metadata.name": "ops"}, labels)
    app = network.Party("shop", {}, {"drainer.io/pod": "armed"}, ("10.0.0.1",))
    api_server = network.Party("", {}, {}, ("192.0.2.1",))
    prometheus = network.Party("metrics", {"team": "monitoring"}, {})

    def open_to(caller):
        ports = {8080: "gate", 10250: "webhook", 9090: "metrics"}
        return {p for p in ports if not network.blocking(policies, "Ingress", drainer, caller, p, ports[p])}

    assert open_to(app) == {8080}
    assert open_to(prometheus) == {8080, 9090}
    helm_test = network.Party("ops", {}, everything["Pod", "drainer-test"]["metadata"]["labels"])
    assert open_to(api_server) == open_to(drainer) == open_to(helm_test) == {8080, 10250, 9090}
    assert not network.blocking(policies, "Egress", app, drainer, 8080)


def test_each_port_reaches_the_settings_the_pod_and_the_network_policy_which_also_names_it():
    ports = {"webhook": 8443, "gate": 7080, "metrics": 7090}
    values = {"webhooks": {"port": 8443}, "ports": {"gate": 7080, "metrics": 7090}}
    rendered = render({**values, "networkPolicy": {"enabled": True}})
    (container,) = rendered["Deployment", "drainer"]["spec"]["template"]["spec"]["containers"]
    assert settings_of(rendered).ports.model_dump() == ports
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert {port["targetPort"] for port in rendered["Service", "drainer"]["spec"]["ports"]} == ports.keys()
    rules = rendered["NetworkPolicy", "drainer"]["spec"]["ingress"]
    assert {rule["ports"][1]["port"]: rule["ports"][0]["port"] for rule in rules} == ports


def test_values_reused_from_a_release_without_ports_get_the_defaults():
    rendered = render({"webhooks": {"port": None}, "ports": None, "hostNetwork": None})
    assert rendered == render({})


def test_on_the_hosts_network_a_rollout_needs_no_spare_node_and_gates_keep_their_way_out():
    gates = {"networkPolicy": {"gateEgressNamespaces": ["shop"]}}
    rendered = render({**ON_HOST, **gates})
    assert rendered["Deployment", "drainer"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 1
    labels = rendered["Deployment", "drainer"]["spec"]["template"]["metadata"]["labels"]
    drainer = network.Party("ops", {"kubernetes.io/metadata.name": "ops"}, labels, on_host=True)
    app = network.Party("shop", {}, {"drainer.io/pod": "armed"})
    for chart, blocked in ((rendered, []), (render(gates), ["drainer-gate"])):
        policy = chart["NetworkPolicy", "drainer-gate"]
        assert network.blocking([policy], "Egress", app, drainer, 8080) == blocked


@pytest.mark.parametrize(("labels", "inject"), [({}, "false"), ({"sidecar.istio.io/inject": "true"}, "true")])
def test_every_pod_opts_out_of_istios_sidecar_unless_told_otherwise(labels, inject):
    rendered = render({"podLabels": labels})
    pods = [
        rendered[key]["spec"]["template"] for key in (("Deployment", "drainer"), ("Job", "drainer-uninstall"))
    ]
    pods.append(rendered["Pod", "drainer-test"])
    assert [pod["metadata"]["labels"]["sidecar.istio.io/inject"] for pod in pods] == [inject] * 3
    selector = {"matchLabels": rendered["Service", "drainer"]["spec"]["selector"]}
    assert [matches(selector, pod["metadata"]["labels"]) for pod in pods] == [True, False, False]


def test_aks_is_told_to_leave_the_webhooks_alone(everything):
    for rendered in (render({}), everything):
        for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
            assert (
                rendered[kind, "drainer"]["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
            )


def test_the_service_monitor_finds_the_service_and_the_alerts_find_its_job():
    rendered = render(EVERYTHING, release="edge")
    service, monitor = rendered["Service", "edge-drainer"], rendered["ServiceMonitor", "edge-drainer"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    for rule in rendered["PrometheusRule", "edge-drainer"]["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count("drainer_") == rule["expr"].count('job="edge-drainer", namespace="ops"') > 0


def test_any_alert_can_be_disabled(everything):
    names = [rule["alert"] for rule in everything["PrometheusRule", "drainer"]["spec"]["groups"][0]["rules"]]
    rendered = render({"monitoring": {"prometheusRule": {"enabled": True, "disabled": names}}})
    assert rendered["PrometheusRule", "drainer"]["spec"]["groups"][0]["rules"] == []


def test_every_metric_in_the_rules_and_the_dashboard_exists(everything, dashboard_queries):
    assert metrics.DRAINS  # importing it fills the registry
    suffixes = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"], "gauge": [""]}
    known = {family.name + end for family in REGISTRY.collect() for end in suffixes.get(family.type, [])}
    text = json.dumps([everything["PrometheusRule", "drainer"]["spec"], dashboard_queries])
    used = set(re.findall(r"\bdrainer_\w+", text))
    assert len(used) > 15
    assert used <= known


def test_promtool_accepts_the_rules_and_the_dashboards_queries(everything, dashboard_queries, tmp_path):
    queries = [{"record": "panel", "expr": q.replace("$__rate_interval", "5m")} for q in dashboard_queries]
    groups = [
        *everything["PrometheusRule", "drainer"]["spec"]["groups"],
        {"name": "panels", "rules": queries},
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    assert (
        "SUCCESS" in run(program("promtool"), "check", "rules", "--lint=none", tmp_path / "rules.yaml").stdout
    )


HEALTHY = {
    'drainer_leader{pod="a"}': "1x90",
    'drainer_leader{pod="b"}': "0x90",
    'drainer_haproxy_replicas{fleet="edge",state="reachable"}': "3x90",
    'drainer_haproxy_replicas{fleet="edge",state="unreachable"}': "0x90",
    'drainer_drains_total{outcome="drained"}': "0+5x90",
    'drainer_drains_total{outcome="timed_out"}': "2x90",
    'drainer_oldest_hold_seconds{pod="a"}': "3000x90",
    'drainer_max_drain_timeout_seconds{pod="a"}': "3600x90",
    'drainer_certificate_expiry_timestamp_seconds{pod="a"}': "9000000x90",
    'drainer_certificate_expiry_timestamp_seconds{pod="starting"}': "0x90",
    'drainer_admission_duration_seconds_bucket{webhook="deletions",le="2.5"}': "0x90",
    'drainer_admission_duration_seconds_bucket{webhook="deletions",le="+Inf"}': "0+1x90",
}
SLOW = {name.replace("deletions", "pods"): values for name, values in HEALTHY.items() if "deletions" in name}


@pytest.mark.parametrize(
    ("change", "alert"),
    [
        ({}, None),
        ({'drainer_leader{pod="a"}': "1x79 0 1x9"}, None),
        ({'drainer_leader{pod="a"}': "1x70 0x19"}, "DrainerNoLeader"),
        ({'drainer_haproxy_replicas{fleet="edge",state="unreachable"}': "1x90"}, "DrainerReplicaUnreachable"),
        ({'drainer_haproxy_replicas{fleet="edge",state="reachable"}': "0x90"}, "DrainerFleetEmpty"),
        ({'drainer_drains_total{outcome="timed_out"}': "0x75 1x14"}, "DrainerDrainsTimingOut"),
        ({'drainer_oldest_hold_seconds{pod="a"}': "0+60x90"}, "DrainerHoldStuck"),
        ({'drainer_releases_refused{refusal="policy p denied request"}': "2x90"}, "DrainerReleaseRefused"),
        ({'drainer_stops_delayed_total{pod="a"}': "0x75 1x14"}, "DrainerStopsDelayed"),
        ({'drainer_backend_drift{replica="r",backend="b",kind="stale"}': "1x90"}, "DrainerBackendDrift"),
        ({'drainer_unarmed_pods{pod="a"}': "4x90"}, "DrainerPodsUnarmed"),
        ({'drainer_webhooks_unreachable{cause="dropped"}': "1x90"}, "DrainerWebhooksUnreachable"),
        ({'drainer_webhooks_unreachable{cause="dropped"}': "0x90"}, None),
        ({'drainer_admission_faults_total{webhook="pods"}': "0+1x90"}, "DrainerAdmissionFaults"),
        (SLOW, "DrainerAdmissionSlow"),
        ({'drainer_certificate_expiry_timestamp_seconds{pod="a"}': "90000x90"}, "DrainerCertificateExpiring"),
    ],
)
def test_each_fault_fires_its_own_alert_and_no_other(everything, change, alert, tmp_path):
    series = [
        {"series": name.replace("{", '{job="drainer",namespace="ops",'), "values": values}
        for name, values in (HEALTHY | change).items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "80m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    check_rules(everything, tmp_path, {"input_series": series, "promql_expr_test": [firing]})


def test_the_alert_for_a_refused_release_quotes_the_refusal(everything, tmp_path):
    said = "policy p denied request"
    series = {"series": f'drainer_releases_refused{{job="drainer",namespace="ops",refusal="{said}"}}'}
    alert = {
        "exp_labels": {"refusal": said, "severity": "critical"},
        "exp_annotations": {
            "summary": "Pods stay Terminating, as drainer may not remove their finalizer.",
            "description": f"Let drainer update pods. The API server says: {said}",
        },
    }
    firing = {"alertname": "DrainerReleaseRefused", "eval_time": "5m", "exp_alerts": [alert]}
    check_rules(
        everything, tmp_path, {"input_series": [series | {"values": "2x9"}], "alert_rule_test": [firing]}
    )


def check_rules(everything, tmp_path, case):
    case = {"interval": "1m", **case}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(everything["PrometheusRule", "drainer"]["spec"]))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [case]}))
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "test.yaml").stdout
