"""Where the rig keeps things, and the options that ./dev passes on by environment."""

import os
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
VENV_BIN = Path(sys.executable).parent
CHART = REPO / "charts" / "drainer"

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("DRAINER_RIG_CACHE") or _USER_CACHE / "drainer-rig")
CONDA = CACHE / "conda"
UNPACKED = CACHE / "debs"
# Lives as long as the cluster does.
STATE = CACHE / "cluster"
KUBECONFIG = STATE / "kubeconfig"
CA_FILE = STATE / "certs" / "apiserver.crt"
AUDIT_LOG = STATE / "audit.log"
# Outlives the cluster, so that a failed run can be looked into.
LOGS = CACHE / "logs"
CRASH_LOG = LOGS / "crashes.log"

NODE_NAME = "node1"
NODE_IP = "10.88.0.1"
NODE_IP6 = "fd00:88::1"
API_PORT = 6443
ADMIN_TOKEN = "admin-token"

INSIDE_ENV = "DRAINER_RIG_INSIDE"
HAPROXY_ENV = "DRAINER_RIG_HAPROXY"
CONTROLLERS_ENV = "DRAINER_RIG_CONTROLLERS"


class RigError(Exception):
    """The rig itself could not do something. The message is meant for a person."""


def inside_cluster() -> bool:
    return bool(os.environ.get(INSIDE_ENV))


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in ("true", "1")


def real_controllers() -> dict[str, Path]:
    """Image tars that replace the stand-in controller, by preset."""
    pairs = (pair.split("=", 1) for pair in os.environ.get(CONTROLLERS_ENV, "").split(os.pathsep) if pair)
    return {preset: Path(tar) for preset, tar in pairs}


def search_path() -> str:
    unpacked = [UNPACKED / "usr" / "sbin", UNPACKED / "usr" / "bin"]
    parts = [VENV_BIN, CONDA / "bin", *os.environ["PATH"].split(os.pathsep), "/usr/sbin", "/sbin", *unpacked]
    return os.pathsep.join(dict.fromkeys(map(str, parts)))


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)
