"""What a drain asks of the replicas, and what polling them needs from the cluster."""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Protocol

from drainer.core.pace import Watch
from drainer.core.servers import Address, Target
from drainer.core.track import Track
from drainer.core.writes import Claim


@dataclass(eq=False)
class Order:
    uid: str  # the pod's
    target: Target
    start: float
    write_at: float  # when the ingress controller's head start ends
    close_at: float = 0.0  # for a replica's own pod: when the balancer in front has noticed
    foreign: Callable[[Address], bool] = lambda _: False  # counted, but never written to
    own: bool = False  # the pod is itself a replica
    tracks: dict[str, Track] = field(default_factory=dict)  # by the replica's UID
    watch: Watch = field(default_factory=Watch)
    departed: list[Track] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    context: Context = field(default_factory=copy_context)  # the drain's, so that logs name its trace


class Cluster(Protocol):
    @property
    def claims(self) -> frozenset[Claim]: ...

    async def claim(self, claims: Iterable[Claim]) -> bool:
        """Store these. False if they could not be, and then nothing may be written."""

    def is_ready(self, address: Address) -> bool:
        """It is a ready endpoint."""

    def is_leaving(self, address: Address) -> bool:
        """It belongs to a pod that is terminating or held."""
