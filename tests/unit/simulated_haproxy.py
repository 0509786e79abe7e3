"""A model of one HAProxy replica and its ingress controller. It knows where every session really goes."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from random import Random

from drainer.core.servers import Address, Proxy, Server, Session, Stat

BACKEND, SLOTS = "app", 6
BLANK = Address("127.0.0.1", 1)
_STATUS = {"ready": "UP", "drain": "DRAIN", "maint": "MAINT"}


@dataclass(slots=True)
class Slot:
    address: Address
    state: str
    arrivals: int = 0

    @property
    def working(self) -> bool:
        return self.state == "ready" and self.address != BLANK


@dataclass(slots=True)
class Stream:
    serial: int
    slot: int
    address: Address
    ends_at: float
    hidden_until: float  # a connect retry's back-off, which no counter shows


@dataclass
class Process:
    pid: int
    born: float
    slots: list[Slot]
    streams: list[Stream] = field(default_factory=list)
    edits: int = 0  # by the controller
    seen: bool = False  # by drainer

    def stat(self, now: float) -> Stat:
        load = [0] * SLOTS
        for stream in self.streams:
            load[stream.slot] += stream.hidden_until <= now
        servers = [
            Server(BACKEND, str(i), 1, slot.address, _STATUS[slot.state], 1, False, load[i], slot.arrivals, 0)
            for i, slot in enumerate(self.slots)
        ]
        return Stat(servers, [Proxy(BACKEND, True, sum(load), 0, 0)], [])

    def dump(self) -> list[Session]:
        return [Session(hex(s.serial), s.serial, (BACKEND, str(s.slot)), s.address) for s in self.streams]


class SimulatedHAProxy:
    def __init__(self, name: str, random: Random, endpoints: list[Address]) -> None:
        self.name, self._random = name, random
        self.file = endpoints + [BLANK] * (SLOTS - len(endpoints))
        self.processes: list[Process] = []
        self.commands: deque[tuple[int, Address | str]] = deque()
        self._maint_first = random.random() < 0.5  # the two controllers' orders
        self._next_sync = 0.0
        self._numbers = itertools.count(1)
        self.reload(0.0)

    @property
    def current(self) -> Process:
        return self.processes[-1]

    def reload(self, now: float) -> None:
        slots = [Slot(address, "maint" if address == BLANK else "ready") for address in self.file]
        self.processes.append(Process(next(self._numbers), now, slots))
        self.commands.clear()

    def step(self, now: float, elapsed: float, endpoints: list[Address]) -> None:
        random = self._random
        for process in self.processes:
            process.streams = [stream for stream in process.streams if stream.ends_at > now]
        self.processes = [p for p in self.processes if p.streams or p is self.current]
        if random.random() < elapsed * 0.12:
            self.reload(now)
        if random.random() < elapsed * 6:
            self._arrive(now)
        if self.commands:
            index, change = self.commands.popleft()
            setattr(self.current.slots[index], "state" if isinstance(change, str) else "address", change)
            self.current.edits += 1
        elif now >= self._next_sync:
            self._next_sync = now + random.choice((0.05, 0.05, 0.05, 0.3, 0.3, 1.0, 1.0, 7.0))
            self._sync(endpoints)

    def _sync(self, endpoints: list[Address]) -> None:
        file = [address if address in endpoints else BLANK for address in self.file]
        for address in endpoints:
            if address not in file:
                file[file.index(BLANK)] = address
        for index, (old, new) in enumerate(zip(self.file, file, strict=True)):
            if old != new:
                changes = [new, "maint" if new == BLANK else "ready"]
                order = reversed(changes) if new == BLANK and self._maint_first else changes
                self.commands.extend((index, change) for change in order)
        self.file = file

    def _arrive(self, now: float) -> None:
        random, process = self._random, self.current
        index = random.randrange(SLOTS)
        slot = process.slots[index]
        cookie = slot.state == "drain" and slot.address != BLANK and random.random() < 0.3
        if slot.working or cookie:
            # Known limit: a back-off in a worker that has never been read, on a slot that then changes.
            back_off = 1.0 if process.seen and random.random() < 0.25 else 0.0
            ends_at = now + back_off + random.choice((0.05, 0.1, 0.3, 0.3, 2.0, 5.0))
            process.streams.append(Stream(next(self._numbers), index, slot.address, ends_at, now + back_off))
            slot.arrivals += 1
