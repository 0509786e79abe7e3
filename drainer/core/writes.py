"""What drainer writes to HAProxy, and how it takes a write back."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from drainer.core.ledger import Ledger
from drainer.core.servers import Address, Server, Target


class Write(NamedTuple):
    server: Server
    state: Literal["drain", "maint", "ready"]

    def __str__(self) -> str:
        return f"set {self.server.backend}/{self.server.slot} to {self.state}"


class Claim(NamedTuple):
    """A slot that drainer may have written to. It is stored before the write, to outlive a crash."""

    replica: str  # the pod's UID
    backend: str
    slot: str


def addressed(ledger: Ledger, target: Target) -> list[Server]:
    return [slot.server for slot in ledger.of(target) if slot.server.address in target]


def withdraw(ledger: Ledger, servers: Iterable[Server]) -> tuple[list[Write], list[Server]]:
    """The next step for each server, and those spared as the last working one of their backend."""
    live = [server for server in servers if not server.maint]  # `drain` would take one out of MAINT
    if not live:
        return [], []
    working = dict.fromkeys((server.backend for server in live), 0)
    for slot in ledger.slots.values():
        if slot.server.backend in working and slot.server.working and not slot.server.backup:
            working[slot.server.backend] += 1
    writes, spared = [], []
    for server in dict.fromkeys(live):
        if server.working:
            left = working[server.backend] - (not server.backup)
            if not left:
                spared.append(server)
                continue
            working[server.backend] = left
            writes.append(Write(server, "drain"))
        elif not server.load:  # cookies pass through `drain`, but MAINT may kill sessions in flight
            writes.append(Write(server, "maint"))
    return writes, spared


def correct(
    server: Server, leaving: Callable[[Address], bool], ready: Callable[[Address], bool]
) -> Write | None:
    """What a claimed slot needs, if it changed hands under a write or its pod is staying after all."""
    if server.address.placeholder:
        return None if server.maint else Write(server, "maint")
    if (server.maint or server.draining) and ready(server.address) and not leaving(server.address):
        return Write(server, "ready")
    return None
