"""Parses the command line, and turns every expected failure into one line and an exit code."""

import argparse
import asyncio
import sys
from importlib.metadata import version
from typing import NoReturn

from drainer.cli import run, uninstall
from drainer.kube.api import ApiError
from drainer.settings import SettingsError

_COMMANDS = {"run": run, "uninstall": uninstall}


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="drainer", description="Holds a pod's termination until every HAProxy replica has drained it."
    )
    parser.add_argument("--version", action="version", version=f"drainer {version('haproxy-drainer')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--kubeconfig", help="the kubeconfig file to use")
        command.add_argument("--context", help="the kubeconfig context to use")
        module.configure(command)
    arguments = parser.parse_args()
    try:
        sys.exit(asyncio.run(_COMMANDS[arguments.command].run(arguments)))
    except (ApiError, SettingsError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
