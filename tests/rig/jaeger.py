"""A real Jaeger on the node's address, inside the cluster's network, where drainer's pods can reach it."""

import json
import socket
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack

from tests.rig import config, programs
from tests.rig.config import NODE_IP, RigError
from tests.rig.kube import Object
from tests.rig.shell import wait_for

_TCP = (
    "query.http-server.host-port",
    "collector.zipkin.host-port",
    "query.grpc-server.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "admin.http.host-port",
    "http-server.host-port",
)
_UDP = tuple(
    f"processor.{name}.server-host-port" for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((NODE_IP, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def tags(span: Object) -> dict[str, object]:
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def notes(span: Object) -> list[str]:
    """A span's events, oldest first. The Zipkin exporter writes each as {name: attributes}."""
    return [name for log in span["logs"] for field in log["fields"] for name in json.loads(field["value"])]


def roots(trace: Object) -> list[Object]:
    return [span for span in trace["spans"] if not span["references"]]


class Jaeger:
    """Runs for the length of a `with` block. conda-forge's build predates OTLP, so it takes Zipkin."""

    def __enter__(self) -> "Jaeger":
        binary = programs.which("jaeger-all-in-one")
        if not binary or not config.inside_cluster():
            raise RigError("Jaeger runs only inside the cluster: use ./dev test, ./dev demo or ./dev in")
        ports = _free_ports(len(_TCP))
        self.ui_address: tuple[str, int] = (NODE_IP, ports[0])
        # Helm values that point drainer at it.
        self.values = {"tracing": {"exporter": "zipkin", "endpoint": f"http://{NODE_IP}:{ports[1]}"}}
        flags = [f"--{flag}={NODE_IP}:{port}" for flag, port in zip(_TCP, ports, strict=True)]
        flags += [f"--{flag}=127.0.0.1:0" for flag in _UDP]
        with (config.LOGS / "jaeger.log").open("w") as log:
            # The variable stops Jaeger from tracing its own queries.
            self._process = subprocess.Popen(
                [binary, *flags], stdout=log, stderr=log, env={"JAEGER_DISABLED": "true"}
            )
        try:
            wait_for(lambda: self._get("/api/services"), "Jaeger to start", 30, ignore=(OSError,))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _get(self, route: str) -> Object | None:
        try:
            with urllib.request.urlopen("http://{}:{}".format(*self.ui_address) + route, timeout=10) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            raise

    def trace(self, trace_id: str, until: Callable[[Object], object] = roots, timeout: float = 30) -> Object:
        """The trace as Jaeger's API gives it, once `until` holds: by default, once its drain has ended."""

        def complete() -> Object | None:
            found = self._get(f"/api/traces/{trace_id}")
            return found["data"][0] if found and until(found["data"][0]) else None

        return wait_for(complete, f"trace {trace_id}", timeout, 0.2)
