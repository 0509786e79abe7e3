"""Serve the webhooks and the gate, and run the controllers. This is what the chart starts."""

import argparse
import os
import socket
from pathlib import Path

from drainer.kube.api import connect
from drainer.settings import load_settings
from drainer.telemetry import logs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, default=Path("/etc/drainer/config.yaml"), help="settings file (%(default)s)"
    )


async def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments.config)
    logs.configure(settings.log)
    from drainer.app import App  # slow to import, and no other command needs it

    async with connect(arguments.kubeconfig, arguments.context) as api:
        await App(api, settings, os.environ.get("POD_NAME") or socket.gethostname()).run()
    return 0
