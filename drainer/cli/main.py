"""Parses the command line, and turns every failure of a command into one line and an exit code."""

import argparse
import asyncio
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from drainer.cli import doctor, drift, options, release, run, status, uninstall
from drainer.cli.output import CommandError, complain
from drainer.kube.api import ApiError
from drainer.settings import SettingsError

_COMMANDS = {
    "status": status,
    "drift": drift,
    "doctor": doctor,
    "release": release,
    "run": run,
    "uninstall": uninstall,
}
# What follows one of these is its value, even if it spells a command.
_TAKE_A_VALUE = ("--kubeconfig", "--context", "-n", "--namespace", "-o", "--output", "--drainer-namespace")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message}; see `{self.prog} --help`")
        sys.exit(2)


def parse(words: list[str], program: str = "drainer") -> argparse.Namespace:
    """As with kubectl, flags may come before the command, and between its arguments."""
    parser = _Parser(
        prog=program,
        description="Holds a pod's termination until every HAProxy replica has drained it.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"drainer {version('haproxy-drainer')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(command=name)
        module.configure(command)
        options.add_connection(command)
    for at, word in enumerate(words):
        if not word.startswith("-") and not (at and words[at - 1] in _TAKE_A_VALUE):
            if word not in _COMMANDS:
                parser.error(f"unknown command {word!r}")
            return commands.choices[word].parse_intermixed_args(words[:at] + words[at + 1 :])
    return parser.parse_args(words or ["--help"])  # with no command: the help, the version or an error


def main() -> NoReturn:
    plugin = Path(sys.argv[0]).stem == "kubectl-drainer"
    command = ""
    try:
        try:
            arguments = parse(sys.argv[1:], "kubectl drainer" if plugin else "drainer")
            command = arguments.command
            sys.exit(asyncio.run(_COMMANDS[command].run(arguments)))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ApiError, CommandError, SettingsError, OSError) as error:
        complain("error", error)
    except Exception as error:
        if command == "run" or os.environ.get("DRAINER_DEBUG"):  # a server's crash belongs in its log
            raise
        complain("error", f"unexpected {type(error).__name__}: {error}; set DRAINER_DEBUG=1 for a traceback")
    sys.exit(1)
