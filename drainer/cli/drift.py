"""Show the HAProxy replicas side by side with the EndpointSlices. Exits with 1 on drift."""

import argparse

from drainer.cli import installation, options
from drainer.cli.output import complain, show, show_json, table
from drainer.core.report import BackendReport, DriftReport, LiveReport
from drainer.core.track import count
from drainer.kube.api import connect


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_scope(parser)
    options.add_installation(parser)
    parser.add_argument("--all", action="store_true", help="also show each address of backends that agree")


def _differs(backend: BackendReport) -> bool:
    return any(replica.stale or replica.missing for replica in backend.replicas)


def _cell(replica: LiveReport, address: str) -> str:
    for kind, addresses in (("stale", replica.stale), ("missing", replica.missing)):
        if address in addresses:
            return kind.upper() if replica.drifted else f"{kind} (lag)"
    return "live" if address in replica.live else "-"


def _matrix(backend: BackendReport) -> list[str]:
    addresses = dict.fromkeys([*backend.expected, *(a for replica in backend.replicas for a in replica.live)])
    rows = [
        (a, "ready" if a in backend.expected else "-", *(_cell(replica, a) for replica in backend.replicas))
        for a in addresses
    ]
    header = ("ADDRESS", "ENDPOINTSLICES", *(replica.replica.split("/")[-1] for replica in backend.replicas))
    return [
        f"{backend.backend} (Service {backend.namespace}/{backend.service})",
        *table(header, rows, "  "),
        "",
    ]


def render(report: DriftReport, everything: bool) -> list[str]:
    lines = [line for b in report.backends if everything or _differs(b) for line in _matrix(b)]
    if report.unjudged:
        lines += [*table(("NOT COMPARED", "BECAUSE"), ((u.backend, u.reason) for u in report.unjudged)), ""]
    if not report.backends:
        return [*lines, "No backend is tied to a Service here."]
    drifted = sum(backend.drifted for backend in report.backends)
    lagging = sum(map(_differs, report.backends)) - drifted
    agreed = len(report.backends) - drifted - lagging
    sums = (
        f"{count(len(report.backends), 'backend')}: {agreed} in step, {lagging} lagging, {drifted} drifted."
    )
    return [*lines, sums + (f" {len(report.unjudged)} more not compared." if report.unjudged else "")]


async def run(arguments: argparse.Namespace) -> int:
    async with connect(arguments.kubeconfig, arguments.context) as api:
        found = await installation.find(api, arguments.drainer_namespace)
        await found.settled_status()
        report = await found.ask(DriftReport, "drift")
    backends = [b for b in report.backends if options.scope(arguments) in (None, b.namespace)]
    unjudged = tuple(
        u for u in report.unjudged if not u.namespace or options.scope(arguments) in (None, u.namespace)
    )
    report = report.model_copy(update={"backends": backends, "unjudged": unjudged})
    if arguments.output == "json":
        show_json(report)
    else:
        for gap in report.gaps:
            complain("warning", gap)
        for replica in report.unreachable:
            complain("warning", f"cannot read {replica}, so it is not compared")
        show(render(report, arguments.all))
    return int(bool(report.gaps or report.unreachable) or any(backend.drifted for backend in backends))
