"""Check that the install protects something, and print the fix for each failure."""

import argparse

from drainer.cli import options
from drainer.cli.doctor.findings import Diagnosis, render
from drainer.cli.output import show, show_json
from drainer.kube.api import connect


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_scope(parser)
    options.add_installation(parser)


async def run(arguments: argparse.Namespace) -> int:
    from drainer.cli.doctor.examination import examine  # slow to import, and no other command needs it

    async with connect(arguments.kubeconfig, arguments.context) as api:
        findings = await examine(api, options.scope(arguments), arguments.drainer_namespace)
    healthy = not any(finding.level == "failure" for finding in findings)
    if arguments.output == "json":
        show_json(Diagnosis(healthy=healthy, findings=findings))
    else:
        show(render(findings))
    return int(not healthy)
