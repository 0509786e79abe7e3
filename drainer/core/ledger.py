"""Where one HAProxy worker's sessions really go.

HAProxy counts sessions by slot, and the ingress controllers hand slots from pod to pod while sessions
are open. So a slot's counter may include *strays*: sessions to an address that the slot no longer has.
The ledger remembers each slot's former addresses, and picks the cheapest reading that is still right:

- One possible owner: the counter is that owner's.
- Several: one session dump lists the strays. No more can arise, so later polls only look those up.
- In *doubt*, as the slot may have had an address that no poll saw (the first sight of it, or sessions
  arrived around a change): the same dump, but only in a *census*, which each new drain asks for.

A poll is `to_read` and `absorb`, then `to_dump` and `absorb_dump`, then `to_look_up` and `absorb_look_up`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from drainer.core.servers import Address, Server, Session, SlotKey, Stat, Target

# A connect retry hides from every counter for 1 s; the rest is margin.
SETTLE = 1.2
# How many IPs' departures a worker's ledger keeps. Forgetting one only costs a look at the kernel.
_MOST_DEPARTURES = 4096
# Each further `show stat`, with its header, costs as much as this many rows.
_HEADER_ROWS = 20
EVERY_SLOT = -1


@dataclass(slots=True)
class Slot:
    server: Server
    changed_at: float
    doubt: bool = True
    former: frozenset[Address] = frozenset()
    strays: list[Session] | None = None  # None until a dump since the last change

    @property
    def owners(self) -> frozenset[Address]:
        address = self.server.address
        return self.former if address.placeholder else self.former | {address}

    def sessions(self, target: Target) -> int:
        server = self.server
        if self.strays is None:
            return server.load
        if server.address in target:
            # Strays were looked up after the counter was read, so this errs on the high side.
            elsewhere = sum(1 for s in self.strays if s.address is not None and s.address not in target)
            return max(server.load - elsewhere, 0)
        return sum(1 for s in self.strays if s.address is None or s.address in target)


@dataclass(slots=True)
class Ledger:
    slots: dict[SlotKey, Slot] = field(default_factory=dict)
    queues: dict[str, int] = field(default_factory=dict)  # requests that wait for any server of a backend
    # By IP: the slots that it has left, each with its `reused` counter as last seen before.
    _departures: dict[str, dict[tuple[SlotKey, Address], int]] = field(default_factory=dict)
    _by_ip: dict[str, list[Slot]] | None = None
    _sizes: Counter[tuple[str, int]] = field(default_factory=Counter)  # slots, by backend and its id

    def to_read(self, targets: Iterable[Target], backends: Collection[str]) -> list[tuple[int, int]] | None:
        """Backend and slot ids that cover these targets and whole backends. None if all is as cheap."""
        rows: dict[str, set[int]] = defaultdict(set)
        for target in targets:
            for slot in (*self.of(target), *(slot for slot, _ in self._left_by(target))):
                rows[slot.server.backend].add(slot.server.slot_id)
        ids, cost = [], 0
        for (backend, number), size in self._sizes.items():
            singly = len(rows.get(backend, ())) * (_HEADER_ROWS + 1)
            if backend in backends or singly >= _HEADER_ROWS + size:
                ids.append((number, EVERY_SLOT))
                cost += _HEADER_ROWS + size
            elif singly:
                ids += [(number, slot_id) for slot_id in rows[backend]]
                cost += singly
        return ids if cost < len(self.slots) else None

    def absorb(self, stat: Stat, at: float, *, whole: bool) -> None:
        """Take in server rows: all of them, or some."""
        slots: dict[SlotKey, Slot] = {} if whole else self.slots
        new = False
        for server in stat.servers:
            key = server.key
            slot = self.slots.get(key)
            if slot is None:
                slot, new = Slot(server, at), True
            elif slot.doubt or slot.former or server != slot.server:
                self._advance(slot, server, at)
            slots[key] = slot
        if new or len(slots) != len(self.slots):
            self._by_ip = None
            self._sizes = Counter((s.server.backend, s.server.backend_id) for s in slots.values())
        self.slots = slots
        self.queues.update((backend.name, backend.queued) for backend in stat.backends)

    def _advance(self, slot: Slot, server: Server, at: float) -> None:
        before, slot.server = slot.server, server
        arrived = server.arrivals != before.arrivals
        if server.address != before.address:
            if not before.address.placeholder:
                slot.former |= {before.address}
                self._depart(before)
            slot.changed_at, slot.strays, slot.doubt = at, None, slot.doubt or arrived
            self._by_ip = None
        elif arrived and server.address.placeholder:
            slot.changed_at, slot.strays, slot.doubt = at, None, True
        elif at - slot.changed_at >= SETTLE and (slot.strays == [] or not (server.load or before.load)):
            if slot.former:
                self._by_ip = None
            slot.doubt, slot.former, slot.strays = False, frozenset(), None

    def _depart(self, server: Server) -> None:
        left = self._departures[server.address.ip] = self._departures.pop(server.address.ip, {})
        left[server.key, server.address] = server.reused
        if len(self._departures) > _MOST_DEPARTURES:
            del self._departures[next(iter(self._departures))]

    def pool_may_reach(self, target: Target) -> bool:
        """A slot that had the target's address, or may have, has since reused a connection.

        Before 3.2 that connection can still lead to the target, though HAProxy prints the new address.
        """
        left = self._left_by(target)
        # With no sight of the target leaving or staying, it may have left any slot before the first poll.
        seen = left or any(slot.server.address in target for slot in self.of(target))
        return any(
            slot.server.reused > reused
            and slot.server.address not in target
            and (slot.server.load or not slot.server.maint)
            for slot, reused in (left if seen else ((slot, 0) for slot in self.slots.values()))
        )

    def _left_by(self, target: Target) -> list[tuple[Slot, int]]:
        return [
            (self.slots[key], reused)
            for ip in target.ips
            for (key, address), reused in self._departures.get(ip, {}).items()
            if address in target and key in self.slots
        ]

    def of(self, target: Target) -> Iterator[Slot]:
        """The slots that have the target's address, or may still hold sessions to it."""
        if self._by_ip is None:
            self._by_ip = defaultdict(list)
            for slot in self.slots.values():
                if slot.former or not slot.server.address.placeholder:  # most are free
                    for ip in {owner.ip for owner in slot.owners}:
                        self._by_ip[ip].append(slot)
        for ip in target.ips:
            for slot in self._by_ip.get(ip, ()):
                if target.ports is None or any(owner in target for owner in slot.owners):
                    yield slot

    def to_dump(self, targets: Iterable[Target], *, census: bool) -> set[SlotKey]:
        wanted = [slot for target in targets for slot in self.of(target) if len(slot.owners) > 1]
        if census:
            wanted += [slot for slot in self.slots.values() if slot.doubt]
        return {slot.server.key for slot in wanted if slot.strays is None and slot.server.load}

    def absorb_dump(self, keys: set[SlotKey], sessions: Iterable[Session]) -> None:
        """Take in every session of these slots."""
        strays: dict[SlotKey, list[Session]] = {key: [] for key in keys}
        for session in sessions:
            if session.key in strays and session.address != self.slots[session.key].server.address:
                strays[session.key].append(session)
        for key, found in strays.items():
            slot = self.slots[key]
            slot.former |= {s.address for s in found if s.address and not s.address.placeholder}
            # With one owner the counter is enough, and a session that has yet to connect is that one's.
            slot.doubt, slot.strays = False, found if len(slot.owners) > 1 else None
        self._by_ip = None

    def to_look_up(self, targets: Iterable[Target]) -> set[Session]:
        return {stray for target in targets for slot in self.of(target) for stray in slot.strays or ()}

    def absorb_look_up(self, asked: set[Session], alive: Iterable[Session]) -> None:
        current = {(session.serial, session.key): session for session in alive}
        for key in {session.key for session in asked}:
            slot = self.slots[key]
            found = (current.get((stray.serial, key)) for stray in slot.strays or ())
            slot.strays = [s for s in found if s is not None and s.address != slot.server.address]
