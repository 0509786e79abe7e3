"""The HAProxy fleets: all configured, readable by the leader, and set up to allow a drain?"""

import asyncio
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from drainer.cli.doctor import controllers
from drainer.cli.doctor.findings import Finding, failure, ok, skipped, warning
from drainer.cli.installation import Installation
from drainer.cli.output import some
from drainer.core.duration import format_duration
from drainer.core.report import UNLISTED, StatusReport
from drainer.core.track import count
from drainer.haproxy.connection import Connection
from drainer.haproxy.links import ExecLink
from drainer.haproxy.protocol import HAProxyError
from drainer.kube import pods
from drainer.kube.api import Api
from drainer.settings import FleetSettings

# Each is read at every poll, so this many make a drain noticeably slower.
_MANY_OLD_WORKERS = 20
_HARD_STOP = re.compile(rb"^[ \t]*hard-stop-after[ \t]+([0-9]+)(us|ms|s|m|h|d)?\b", re.MULTILINE)
_UNITS = {b"us": 1e-6, b"ms": 1e-3, b"": 1e-3, b"s": 1, b"m": 60, b"h": 3600, b"d": 86400}
# The global section comes first, and the backends after it may run to many megabytes.
_CONFIG_HEAD = 2**18
_HARD_STOP_KEYS = {
    "haproxytech": "hard-stop-after",
    "haproxy-ingress": "timeout-stop",
    "n42-gateway": "timeout-stop",
}
_REMEDIES = {
    "pods/exec": "run `helm upgrade`, which grants pods/exec in each fleet's namespace",
    "executable file not found": "set `container` to one that has socat, or use `transport: tcp`",
    "No such file": "set the fleet's `socket` to HAProxy's master socket",
    "HTTP 400": "set the fleet's `container` to one that the pod has",
}


async def discover(found: Installation) -> list[dict[str, str]]:
    """Values for the ingress controllers that run in the cluster and are in no fleet."""
    return (await controllers.survey(found)).entries


async def check(found: Installation) -> list[Finding]:
    survey = await controllers.survey(found)
    findings = [judge_fleets(len(found.settings.haproxy.fleets), survey.entries)]
    if survey.others:
        findings.append(
            warning(
                "fleets",
                f"drains do not wait for the HAProxy in {some(survey.others)}, which no preset fits",
                "if it sends straight to protected pods, add it to haproxy.fleets with its namespace, "
                "selector, container and master socket",
            )
        )
    return findings


def judge_fleets(configured: int, others: Collection[dict[str, str]]) -> Finding:
    entries = "".join(
        "\n    - " + "\n      ".join(f"{key}: {json.dumps(value)}" for key, value in fleet.items())
        for fleet in others
    )
    values = f"add to your values, and run `helm upgrade`:\nhaproxy:\n  fleets:{entries}"
    if not configured:
        unknown = (
            "no known ingress controller runs here; give haproxy.fleets a selector, container and socket"
        )
        return failure(
            "fleets",
            "none is configured, so every drain lasts its whole drainTimeout",
            values if others else unknown,
        )
    if others:
        where = some(fleet["namespace"] for fleet in others)
        return failure("fleets", f"drains do not wait for the ingress controller in {where}", values)
    return ok("fleets", f"{count(configured, 'fleet')}, and no known ingress controller outside")


def judge_replicas(report: StatusReport, configured: int) -> Iterator[Finding]:
    for gap in report.gaps if configured else ():
        unlisted = "see in the leader's log why it cannot watch that namespace's pods"
        wrong = "correct that fleet's namespace or selector in haproxy.fleets"
        yield failure("replicas", gap, unlisted if gap.endswith(UNLISTED) else wrong)
    for replica in report.replicas:
        if not replica.reachable:
            fix = next(
                (remedy for sign, remedy in _REMEDIES.items() if sign in replica.error),
                "check that its HAProxy runs, and the fleet's container and socket, or port",
            )
            yield failure("replicas", f"cannot read {replica.name}: {replica.error}", fix)
        elif not replica.master:
            yield warning(
                "replicas",
                f"{replica.name} is read through a stats socket, so a reload makes its drains time out",
                "point the fleet at the master socket, which also sees old workers",
            )
        elif replica.old_workers >= _MANY_OLD_WORKERS:
            yield warning(
                "replicas",
                f"{replica.name} has {replica.old_workers} old workers, and each reading visits them all",
                "find what reloads it so often, or lower hard-stop-after",
            )
        else:
            old = count(replica.old_workers, "old worker")
            yield ok("replicas", f"{replica.name}: HAProxy {replica.version}, {old}")


def hard_stop_after(config: bytes) -> float | None:
    found = _HARD_STOP.findall(config)
    return int(found[-1][0]) * _UNITS[found[-1][1]] if found else None


def judge_hard_stop(fleet: FleetSettings, limit: float | None, longest: float) -> Finding:
    if limit is None or limit >= longest:
        shown = "not set" if limit is None else format_duration(limit)
        return ok("hard-stop-after", f"{shown} in {fleet.namespace}, so a reload cuts no drain short")
    key = _HARD_STOP_KEYS.get(fleet.preset or "")
    where = f"{key} in the ingress controller's ConfigMap" if key else "hard-stop-after"
    return warning(
        "hard-stop-after",
        f"{format_duration(limit)} in {fleet.namespace}, so a reload cuts sessions "
        f"that a drainTimeout of {format_duration(longest)} waits for",
        f"raise {where} to {format_duration(longest)} or more",
    )


# A reload takes the master socket away for a moment.
@retry(
    retry=retry_if_exception_type(HAProxyError), stop=stop_after_delay(3), wait=wait_fixed(0.3), reraise=True
)
async def _config(link: ExecLink) -> bytes:
    """No command reports the setting, but HAProxy does say which files it has loaded."""
    connection = Connection(await link.open())
    try:
        await connection.greet()
        (reply,) = await connection.ask([f"{'@1 ' if connection.master else ''}show env HAPROXY_CFGFILES"])
    finally:
        await connection.close()
    # Only plain paths, as socat reads other characters in an address as syntax.
    files = re.findall(r"(?<=[=;])/[\w./@-]+(?=[;\n])", reply.decode(errors="replace"))
    for file in [*files, "/etc/haproxy/haproxy.cfg"]:
        with suppress(HAProxyError):
            if re.search(rb"^[ \t]*global\b", text := await link.read(file, _CONFIG_HEAD), re.MULTILINE):
                return text
    raise HAProxyError("its configuration is not readable in that container")


async def check_hard_stop(api: Api, fleet: FleetSettings, longest: float) -> list[Finding]:
    members = [
        p async for p in pods.each(api, fleet.namespace, {"labelSelector": fleet.selector}) if p.running
    ]
    if not members:
        return []
    reason = "the tcp transport cannot read the configuration"
    if fleet.transport == "exec":
        link = ExecLink(api, fleet.namespace, members[0].name, fleet.container or "", fleet.socket or "")
        try:
            async with asyncio.timeout(15):
                return [judge_hard_stop(fleet, hard_stop_after(await _config(link)), longest)]
        except (HAProxyError, TimeoutError) as error:
            reason = str(error) or "no answer in time"
    return [skipped("hard-stop-after", f"{members[0]}: {reason}")]
