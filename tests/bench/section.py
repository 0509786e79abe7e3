"""What every section of the benchmark provides."""

from dataclasses import dataclass
from typing import Any, Protocol

from tests.rig.cluster import Cluster

Data = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    measure: str
    target: str
    result: str
    met: bool


class Section(Protocol):
    """A module. `run` measures, and returns JSON from which the other two work."""

    EXCLUSIVE: bool  # whether it needs the cluster to itself

    def run(self, cluster: Cluster, quick: bool) -> Data: ...

    def details(self, data: Data) -> str: ...

    def verdicts(self, data: Data) -> list[Verdict]: ...
