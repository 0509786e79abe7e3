"""The pure core, run against modelled replicas, with the promises checked after every step.

A poll is a generator, so that the world moves between any two of its commands, as it does for real.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from drainer.core import drain as rules
from drainer.core import writes
from drainer.core.drain import Outcome, Release, Terms
from drainer.core.ledger import Ledger
from drainer.core.pod import Arming, Pod
from drainer.core.servers import Address, Target
from drainer.core.track import ServerTrack, View, Worker
from tests.unit.simulated_haproxy import BACKEND, BLANK, SLOTS, Process, SimulatedHAProxy

DURATION, HEAD_START = 30.0, 1.0
# How long a drainer that can read every replica may take to do what is due.
PROMPT = 3.5


class Broken(AssertionError):
    def __init__(self, promise: str, detail: str) -> None:
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


@dataclass(eq=False)
class Drain:
    address: Address
    terms: Terms
    reprieve_at: float | None  # when a held pod's deletion turns out not to follow
    tracks: dict[str, ServerTrack] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.target = Target(frozenset({self.address.ip}))
        self.pod = Pod(
            "default",
            "pod",
            self.address.ip,
            arming=Arming(self.terms.deadline - self.terms.start, 0, 30),
            ips=(self.address.ip,),
            running=(("app", "id"),),
        )


@dataclass
class Watch:
    """What one leader remembers of one replica."""

    ledgers: dict[int, Ledger] = field(default_factory=dict)
    counted: set[int] = field(default_factory=set)
    census: bool = True
    due: float = 0.0
    read_at: float | None = None  # the start of the last poll, if it was complete
    poll: Iterator[None] | None = None


class Simulation:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.now = 0.0
        self.happened: Counter[str] = Counter()
        self._addresses = (Address(f"10.0.0.{n}", 80) for n in itertools.count(1))
        self.ready = [next(self._addresses) for _ in range(3)]
        self.endpoints = list(self.ready)  # what the controllers route to: ready pods, and held ones
        self.leaving: set[Address] = set()
        self.replicas = [SimulatedHAProxy(f"r{n}", self.random, list(self.ready)) for n in range(2)]
        self.drains: list[Drain] = []
        self.claims: set[writes.Claim] = set()
        self.watches = {replica.name: Watch() for replica in self.replicas}
        self._silent_until = dict.fromkeys(self.watches, 0.0)
        self._down_until = self._troubled_at = 0.0
        self._since: dict[object, float] = {}

    def run(self) -> Counter[str]:
        while self.now < DURATION:
            elapsed = self.random.uniform(0.005, 0.035)
            self.now += elapsed
            self._disturb(elapsed)
            for replica in self.replicas:
                replica.step(self.now, elapsed, self.endpoints)
            if self.now >= self._down_until:
                self._lead()
            self._check_progress()
        return self.happened

    def _disturb(self, elapsed: float) -> None:
        random, now = self.random, self.now
        if random.random() < elapsed * 0.5 and len(self.endpoints) < SLOTS - 1:
            self._add_pod()
        if random.random() < elapsed * 0.6:
            self._delete_pod()
        if random.random() < elapsed * 0.08:
            self._silent_until[random.choice(self.replicas).name] = now + random.choice((0.05, 0.5, 3.0))
        if random.random() < elapsed * 0.1:
            self.happened["restart"] += 1
            self._down_until = now + random.choice((0.0, 0.3, 1.5))
            self.watches = {name: Watch() for name in self.watches}
            for drain in self.drains:
                drain.tracks.clear()
            self._troubled_at = max(self._troubled_at, self._down_until)
        self._troubled_at = max(self._troubled_at, *self._silent_until.values())
        for drain in [drain for drain in self.drains if drain.reprieve_at and now >= drain.reprieve_at]:
            self.happened["reprieve"] += 1
            self.drains.remove(drain)
            self.leaving.remove(drain.address)
            self.ready.append(drain.address)

    def _add_pod(self) -> None:
        self.ready.append(next(self._addresses))
        self.endpoints.append(self.ready[-1])

    def _delete_pod(self) -> None:
        # Nothing can hold a pod for a replica that has yet to hear of it.
        known = [a for a in self.ready if all(a in r.file and not r.commands for r in self.replicas)]
        if not known:
            return
        random, now = self.random, self.now
        address = random.choice(known)
        self.ready.remove(address)
        self.leaving.add(address)
        held = random.random() < 0.2
        terms = Terms(now, now + random.choice((0, 1)), now + random.choice((4, 20, 20)))
        self.drains.append(Drain(address, terms, now + random.uniform(1, 3) if held else None))
        if not held:
            self.endpoints.remove(address)
            if random.random() < 0.5:
                self._add_pod()

    def _lead(self) -> None:
        for replica in self.replicas:
            watch = self.watches[replica.name]
            for drain in self.drains:
                if replica.name not in drain.tracks:
                    drain.tracks[replica.name] = ServerTrack(replica.name)
                    watch.census = True
            due = min([watch.due, *(drain.tracks[replica.name].next_poll for drain in self.drains)])
            if watch.poll is None and self.now >= due:
                watch.poll = self._poll(replica, watch)
            if watch.poll is None:
                continue
            if self.now < self._silent_until[replica.name]:
                self.happened["lost reply"] += 1
                watch.poll, watch.census, watch.read_at, watch.due = None, True, None, 0.0
                for drain in self.drains:
                    drain.tracks[replica.name].lose(self.now, "silent")
            elif next(watch.poll, "done") == "done":
                watch.poll = None
        for drain in [drain for drain in self.drains if not drain.reprieve_at]:
            answer = rules.decide(drain.pod, drain.terms, drain.tracks.values(), (), self.now)
            if isinstance(answer, Release):
                self._check_release(drain, answer)
                self.happened[answer.outcome] += 1
                self.drains.remove(drain)
            else:
                for name in answer.confirm:
                    self.watches[name].due = 0.0

    def _poll(self, replica: SimulatedHAProxy, watch: Watch) -> Iterator[None]:
        at, processes = self.now, list(replica.processes)
        tracks = {drain: drain.tracks[replica.name] for drain in self.drains}
        targets = [drain.target for drain in tracks]
        recounting = [track for track in tracks.values() if track.recount_at <= at]
        if watch.census or recounting:
            watch.counted.clear()
        watch.census, watch.due = False, at + (1.0 if self.claims else 2.0)
        watch.ledgers = {p.pid: watch.ledgers.get(p.pid) or Ledger() for p in processes}
        workers, edits = [], 0
        for process in reversed(processes):
            ledger, stat = watch.ledgers[process.pid], process.stat(self.now)
            ledger.absorb(stat, self.now, whole=True)
            workers.append(Worker(process.pid, process is processes[-1], ledger, stat))
            edits, process.seen = edits if workers[1:] else process.edits, True
            yield
            if known := ledger.to_look_up(targets):
                ledger.absorb_look_up(known, process.dump())
            if targets and (keys := ledger.to_dump(targets, census=process.pid not in watch.counted)):
                self.happened["dump"] += 1
                ledger.absorb_dump(keys, process.dump())
            watch.counted.update([process.pid] if targets else [])
            if replica.current is not processes[-1]:  # a reload drops the connection, and it starts again
                watch.due = 0.0
                return
        view, watch.read_at = View(at, self.now, workers), at
        self.happened["old worker"] += len(workers) > 1
        for track in recounting:
            track.recounted()
        for drain, track in tracks.items():
            track.observe(view, drain.target, drain.terms.start)
        for write in self._plan(replica, watch, view):
            watch.due = 0.0
            yield
            if replica.current is processes[-1]:
                self._write(replica.current, write, raced=replica.current.edits != edits)

    def _plan(self, replica: SimulatedHAProxy, watch: Watch, view: View) -> list[writes.Write]:
        ledger = view.current.ledger
        late = [drain for drain in self.drains if view.at >= drain.terms.start + HEAD_START]
        planned, spared = writes.withdraw(
            ledger, [s for d in late for s in writes.addressed(ledger, d.target)]
        )
        self.happened["spared"] += bool(spared)
        wanted = {writes.Claim(replica.name, *write.server.key): write for write in planned}
        sending = [write for claim, write in wanted.items() if claim in self.claims]
        for claim in sorted(self.claims):
            if claim.replica == replica.name:
                server = ledger.slots[BACKEND, claim.slot].server
                sending += filter(
                    None, [writes.correct(server, self.leaving.__contains__, self.ready.__contains__)]
                )
        if wanted.keys() - self.claims:
            self.claims |= wanted.keys()
            watch.due = 0.0
        return sending

    def _write(self, process: Process, write: writes.Write, *, raced: bool) -> None:
        self.happened[write.state] += 1
        slot = process.slots[int(write.server.slot)]
        was_working, slot.state = slot.working, write.state
        if was_working and not raced and not any(slot.working for slot in process.slots):
            raise Broken("last server", f"{write} at {self.now:.2f}")

    def _work(self, address: Address) -> Iterator[tuple[SimulatedHAProxy, Process]]:
        for replica in self.replicas:
            for process in replica.processes:
                routed = any(slot.address == address and slot.state != "maint" for slot in process.slots)
                if (routed and process is replica.current) or any(
                    s.address == address for s in process.streams
                ):
                    yield replica, process

    def _check_release(self, drain: Drain, release: Release) -> None:
        where = f"{drain.address} at {self.now:.2f}"
        if release.outcome is not Outcome.DRAINED:
            if self.now < drain.terms.deadline:
                raise Broken("held", f"{where}: {release}")
            return
        read_at = {name: watch.read_at for name, watch in self.watches.items()}
        if any(at is None or at < drain.terms.start for at in read_at.values()):
            raise Broken("unknown is not zero", where)
        # A reload with a stale file after the last reading is beyond anyone's sight.
        if self.now < drain.terms.earliest or any(
            p.born < read_at[r.name] for r, p in self._work(drain.address)
        ):
            raise Broken("held", where)

    def _check_progress(self) -> None:
        due: list[tuple[str, object]] = []
        for drain in self.drains:
            if self.now > drain.terms.deadline and self.now >= self._down_until:
                raise Broken("deadline", f"{drain.address} at {self.now:.2f}")
            if not any(self._work(drain.address)):
                due.append(("prompt", drain))
        late = {drain.address for drain in self.drains if self.now > drain.terms.start + HEAD_START}
        for replica in self.replicas:
            slots, pid = replica.current.slots, replica.current.pid
            for index, slot in enumerate(slots):
                if slot.state != "ready" and slot.address in self.ready:
                    due.append(("ready endpoint drained", (replica.name, pid, slot.address)))
                elif slot.address == BLANK and slot.state != "maint":
                    due.append(("free slot in service", (replica.name, pid, index)))
                elif slot.working and slot.address in late and sum(other.working for other in slots) > 1:
                    due.append(("withdrawn", (replica.name, pid, slot.address)))
        self._since = {item: self._since.get(item, self.now) for item in due}
        for promise, what in due:
            if self.now - max(self._since[promise, what], self._troubled_at) > PROMPT:
                raise Broken(promise, f"{what} at {self.now:.2f}")
