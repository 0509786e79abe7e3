"""Spans, as an OTLP receiver on loopback decodes them."""

import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from drainer.core.pod import Pod
from drainer.settings import SettingsError, TracingSettings
from drainer.telemetry.traces import Traces, trace_id

POD = Pod("shop", "web-1", "uid-1")


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.resources, self.spans = [], [], []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers))
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resources.append(strings(batch.resource))
            self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


def strings(holder):
    return {attribute.key: attribute.value.string_value for attribute in holder.attributes}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def emit(endpoint="", pods=(POD,), name="drain", instance="drainer-a", **options):
    """As one process's whole life."""
    traces = Traces(TracingSettings(endpoint=endpoint), instance)
    for pod in pods:
        traces.span(pod, name, 100, 102.5, **options)
    traces.close()


def test_spans_from_different_processes_join_one_trace_under_one_root(receiver):
    emit(receiver.url, name="gate", instance="drainer-a", notes=[(101, "routing stopped")])
    emit(receiver.url, name="drain", instance="drainer-b", root=True, error="2 sessions")
    gate, root = receiver.spans
    assert gate.trace_id.hex() == root.trace_id.hex() == trace_id(POD)
    assert (gate.parent_span_id, root.parent_span_id) == (root.span_id, b"")
    assert root.end_time_unix_nano - root.start_time_unix_nano == 2_500_000_000
    assert (root.status.code, root.status.message) == (Status.STATUS_CODE_ERROR, "2 sessions")
    assert [(event.time_unix_nano, event.name) for event in gate.events] == [(101e9, "routing stopped")]
    assert strings(root) == {"k8s.namespace.name": "shop", "k8s.pod.name": "web-1", "k8s.pod.uid": "uid-1"}
    assert [(r["service.name"], r["service.instance.id"]) for r in receiver.resources] == [
        ("drainer", "drainer-a"),
        ("drainer", "drainer-b"),
    ]


@pytest.mark.parametrize(("given", "route"), [("", "/v1/traces"), ("/", "/v1/traces"), ("/otel", "/otel")])
def test_an_endpoint_with_no_path_gets_the_usual_one(receiver, given, route):
    emit(receiver.url + given)
    assert [path for path, _ in receiver.requests] == [route]


def test_the_otel_variables_win_over_the_settings(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{receiver.url}/variable")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=ops")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge-drainer")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.cluster.name=prod")
    emit(f"{receiver.url}/setting")
    ((path, headers),) = receiver.requests
    assert (path, headers["x-tenant"]) == ("/variable/v1/traces", "ops")
    assert {"service.name": "edge-drainer", "k8s.cluster.name": "prod"}.items() <= receiver.resources[
        0
    ].items()


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_TRACES_EXPORTER", "none"), ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_SAMPLER", "always_off")],
)
def test_a_variable_can_turn_tracing_off(receiver, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    emit(receiver.url)
    emit(receiver.url, root=True)
    assert receiver.requests == []


def test_sampling_keeps_or_drops_a_drain_whole(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    pods = [Pod("shop", "web", f"uid-{number}") for number in range(40)]
    emit(receiver.url, pods, "gate")
    emit(receiver.url, pods, "drain", root=True)
    gates, drains = ({s.trace_id for s in receiver.spans if s.name == name} for name in ("gate", "drain"))
    assert gates == drains
    assert 0 < len(drains) < 40


def test_an_unknown_exporter_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "jaeger")
    with pytest.raises(SettingsError, match="OTEL_TRACES_EXPORTER: 'jaeger'"):
        emit()


def test_asking_for_grpc_gets_a_warning(receiver, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    emit(receiver.url)
    assert "not grpc" in caplog.text


@pytest.mark.parametrize("exporter", ["otlp", "zipkin"])
def test_a_collector_that_never_answers_slows_neither_spans_nor_shutdown(exporter):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        traces = Traces(TracingSettings(exporter=exporter, endpoint=endpoint), "drainer-a")
        traces.span(POD, "first", 100, 101)
        silent.settimeout(10)
        with silent.accept()[0]:  # the exporter now waits for an answer, for 10 s
            began = time.monotonic()
            for _ in range(100):
                traces.span(POD, "more", 100, 101)
            traces.close()
            assert time.monotonic() - began < 5
