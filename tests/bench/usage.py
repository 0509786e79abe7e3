"""CPU and memory of the cluster's processes, from /proc."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from tests.rig.kube import name_of
from tests.rig.release import Drainer


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def neighbours(pid: int, programs: Collection[str]) -> list[int]:
    """The processes with these names in the same container."""
    container, found = os.readlink(f"/proc/{pid}/ns/pid"), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name = (process / "comm").read_text().strip()
            if name in programs and os.readlink(process / "ns/pid") == container:
                found.append(int(process.name))
    return found


def drainer_pids(drainer: Drainer) -> list[int]:
    """The leader's first."""
    leader = name_of(drainer.leader())
    pods = sorted(drainer.pods(), key=lambda pod: name_of(pod) != leader)
    return [drainer.cluster.container_pid(pod) for pod in pods]


class Meter:
    """Starts at once. A process that ends meanwhile makes `cores` fail, as the figure would be wrong."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self._groups = groups
        self._began, self._before = time.monotonic(), self._read()

    def _read(self) -> list[float]:
        return [sum(map(cpu_seconds, group)) for group in self._groups]

    def cores(self) -> list[float]:
        """Each group's mean use so far."""
        seconds = time.monotonic() - self._began
        return [(now - before) / seconds for now, before in zip(self._read(), self._before, strict=True)]
