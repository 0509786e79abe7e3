"""Gives the cluster a cgroup of its own, on v1 or v2, so that all of it can be removed afterwards."""

import contextlib
import errno
import os
from pathlib import Path

from tests.rig.shell import run

ROOT = Path("/sys/fs/cgroup")
NAME = "drainer-rig"


def unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def create() -> list[Path]:
    """Make the cluster's cgroup in each hierarchy, before its namespaces exist."""
    if unified():
        # A v2 cgroup that holds processes, as the caller's does, cannot pass controllers down.
        _delegate(ROOT)
        (ROOT / NAME).mkdir(exist_ok=True)
        return [ROOT / NAME]
    groups = []
    for controllers, own in _v1_hierarchies().items():
        mount = ROOT / controllers.removeprefix("name=")
        if not mount.is_dir():
            continue
        # In a container the mount may already be rooted at the caller's cgroup.
        parent = mount / own.lstrip("/") if (mount / own.lstrip("/")).is_dir() else mount
        group = parent / NAME
        group.mkdir(exist_ok=True)
        if "cpuset" in controllers:
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((parent / setting).read_text())
        if (group / "cpu.shares").exists():
            # Or the whole cluster would weigh as much as one busy process beside it.
            (group / "cpu.shares").write_text("8192")
        groups.append(group)
    return groups


def join(groups: list[Path]) -> None:
    for group in groups:
        (group / "cgroup.procs").write_text(str(os.getpid()))


def remount() -> None:
    """Inside the new namespaces, show the cluster's cgroup as the root."""
    was_unified = unified()
    hierarchies = [name for name in _v1_hierarchies() if (ROOT / name.removeprefix("name=")).is_dir()]
    run("umount", "--recursive", "--lazy", ROOT)
    if was_unified:
        run("mount", "-t", "cgroup2", "cgroup2", ROOT)
        _delegate(ROOT)
        return
    run("mount", "-t", "tmpfs", "tmpfs", ROOT)
    for controllers in hierarchies:
        mount = ROOT / controllers.removeprefix("name=")
        mount.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        run("mount", "-t", "cgroup", "-o", options, "cgroup", mount)
        if "," in controllers:
            for controller in controllers.split(","):
                (ROOT / controller).symlink_to(mount)


def remove(groups: list[Path]) -> bool:
    """Remove the cgroups and all below them. False while some still hold a process."""
    for group in groups:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    return not any(group.exists() for group in groups)


def _v1_hierarchies() -> dict[str, str]:
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path for _, controllers, path in rows if controllers}


def _delegate(group: Path) -> None:
    wanted = " ".join(f"+{name}" for name in (group / "cgroup.controllers").read_text().split())
    try:
        (group / "cgroup.subtree_control").write_text(wanted)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EOPNOTSUPP):
            raise
        # Only the machine's true root may hold processes and delegate too.
        (group / "init").mkdir(exist_ok=True)
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(OSError):
                (group / "init" / "cgroup.procs").write_text(pid)
        (group / "cgroup.subtree_control").write_text(wanted)
