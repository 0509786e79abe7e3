"""Boots, enters and ends the cluster, from outside it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.rig import cgroups, config, node
from tests.rig.config import STATE, RigError
from tests.rig.shell import wait_for

RECORD = STATE / "cluster.json"
NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup")


def environment() -> dict[str, str]:
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    return env | {"PATH": config.search_path(), "KUBECONFIG": str(config.KUBECONFIG), config.INSIDE_ENV: "1"}


def init_pid() -> int | None:
    """The cluster's PID 1 as seen from outside, if it runs."""
    try:
        launcher = json.loads(RECORD.read_text())["launcher"]
        # The pid may have been reused since.
        if node.__name__.encode() not in Path(f"/proc/{launcher}/cmdline").read_bytes():
            return None
    except OSError:
        return None
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == launcher:
                return int(stat.parent.name)
    return None


def running() -> bool:
    return config.inside_cluster() or init_pid() is not None


def start() -> subprocess.Popen[bytes]:
    """Begin to boot, and return at once so that images can be built meanwhile."""
    stop()
    shutil.rmtree(config.LOGS, ignore_errors=True)
    config.LOGS.mkdir(parents=True)
    STATE.mkdir(mode=0o700)
    made = [folder for folder in node.PRIVATE_DIRS if not os.path.exists(folder)]
    for folder in made:
        os.mkdir(folder)
    groups = cgroups.create()
    unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    with (config.LOGS / "node.log").open("w") as log:
        launcher = subprocess.Popen(
            [*unshare, sys.executable, "-m", node.__name__],
            cwd=config.REPO,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: cgroups.join(groups),
        )
    RECORD.write_text(json.dumps({"launcher": launcher.pid, "cgroups": list(map(str, groups)), "made": made}))
    return launcher


def wait_booted(launcher: subprocess.Popen[bytes]) -> None:
    wait_for(lambda: node.BOOTED.exists() or launcher.poll() is not None, "the cluster to boot", 300)
    if not node.BOOTED.exists():
        log = (config.LOGS / "node.log").read_text()
        raise RigError(f"the cluster did not boot (more in {config.LOGS}):\n{log}")


def enter(*command: str) -> list[str]:
    """The command line that runs `command` in the cluster. Use it with environment()."""
    if config.inside_cluster():
        return list(command)
    pid = init_pid()
    if pid is None:
        raise RigError("no cluster is running: start one with ./dev up")
    # nsenter's own --wd would keep a directory from the outer mount namespace.
    return ["nsenter", f"--target={pid}", *NAMESPACES, "env", f"--chdir={config.REPO}", *command]


def stop() -> None:
    """End the cluster, or clear up after one that died."""
    if config.inside_cluster():
        raise RigError("the cluster cannot be ended from inside it")
    if RECORD.exists():
        record = json.loads(RECORD.read_text())
        if pid := init_pid():
            os.kill(pid, signal.SIGKILL)
        groups = [Path(group) for group in record["cgroups"]]
        wait_for(lambda: cgroups.remove(groups), "the cluster's processes to end")
        for folder in record["made"]:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    shutil.rmtree(STATE, ignore_errors=True)
