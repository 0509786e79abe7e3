"""Thousands of drains at once, as when a node pool is upgraded or a namespace deleted."""

import contextlib
import random
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median

from drainer.core import names
from tests.bench.drains import HOLD, PODS_A_BACKEND, SPREAD, early
from tests.bench.fixed_fleet import FixedFleet, fixed_fleet
from tests.bench.phantoms import Phantom, Phantoms, in_parallel, phantoms
from tests.bench.section import Data, Verdict
from tests.bench.sessions import Sessions
from tests.bench.usage import cpu_seconds, drainer_pids, peak_mib
from tests.rig.cluster import Cluster
from tests.rig.figures import percentile, progress, table
from tests.rig.release import Drainer
from tests.rig.timeline import Timeline

EXCLUSIVE = True
# Each pod has a session on this many replicas. More would pass a common limit on open files.
BUSY_REPLICAS = 4
# What is still missing after this long is counted as missing.
_PATIENCE = 90


def _wait(done: Callable[[], bool], seconds: float = _PATIENCE) -> None:
    until = time.monotonic() + seconds
    while not done() and time.monotonic() < until:
        time.sleep(0.2)


def _answer_time(ip: str, route: str) -> float:
    began = time.monotonic()
    with (
        contextlib.suppress(OSError),
        urllib.request.urlopen(f"http://{ip}:9090/{route}", timeout=10) as reply,
    ):
        reply.read()
    return time.monotonic() - began


@contextlib.contextmanager
def _probing(ip: str) -> Iterator[list[float]]:
    """How long each answer to the liveness probe takes."""
    took, stop = [], threading.Event()

    def probe() -> None:
        while not stop.wait(0.5):
            took.append(_answer_time(ip, "healthz"))

    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    try:
        yield took
    finally:
        stop.set()
        thread.join()


def _term(drainer: Drainer) -> tuple[object, ...]:
    lease = drainer.lease()
    return lease.get("holderIdentity"), lease.get("acquireTime"), lease.get("leaseTransitions")


def _restarts(drainer: Drainer) -> int:
    return sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in drainer.pods())


def _delete(made: Phantoms, pods: list[Phantom]) -> float:
    began = time.time()
    in_parallel(lambda pod: made.cluster.delete("pod", pod.name, made.ns), pods)
    return time.time() - began


def _events(made: Phantoms, pods: list[Phantom]) -> Counter[str]:
    wanted = {pod.name for pod in pods}
    return Counter(e["reason"] for e in made.cluster.events(made.ns) if e["involvedObject"]["name"] in wanted)


def busy(made: Phantoms, fleet: FixedFleet, sessions: Sessions, pods: list[Phantom]) -> Data:
    """Half of these pods drain, as in `drains`."""
    drainer, replicas = Drainer(made.cluster), fleet.replicas
    # Round robin gives each of a backend's pods one.
    requests = [
        (replicas[(number // PODS_A_BACKEND + step) % len(replicas)].address, fleet.host(pod.service))
        for number, pod in enumerate(pods)
        for step in range(min(BUSY_REPLICAS, len(replicas)))
    ]
    leaving = random.Random(1).sample(pods[::2], len(pods) // 2)
    progress(f"opening {len(requests):,} sessions")
    with (
        sessions.opened(requests),
        Timeline(made.cluster, made.ns) as timeline,
        fleet.withdrawing(timeline) as withdrawn,
        _probing(ip := drainer.leader()["status"]["podIP"]) as probes,
    ):
        progress(f"draining {len(leaving):,} pods")
        leader, term, restarts = drainer_pids(drainer)[0], _term(drainer), _restarts(drainer)
        counted = drainer.metric("drainer_drains_total")
        began, cpu = time.time(), cpu_seconds(leader)
        _delete(made, leaving)
        _wait(lambda: len(withdrawn) >= len(leaving))
        status = _answer_time(ip, "status")
        time.sleep(max(HOLD - status, 0))
        ended, first = {}, time.time()
        for number, pod in enumerate(leaving):
            time.sleep(max(first + SPREAD * number / len(leaving) - time.time(), 0))
            ended[pod.name] = sessions.answer(pod.ip)
        _wait(lambda: ended.keys() <= timeline.released.keys())
        seconds = time.time() - began
        _wait(lambda: drainer.metric("drainer_drains_total") - counted >= len(leaving), 30)
        cpu = cpu_seconds(leader) - cpu
    _wait(lambda: _events(made, leaving).total() >= 2 * len(leaving), 20)
    events = _events(made, leaving)
    latencies = sorted(timeline.released[n] - at for n, at in ended.items() if n in timeline.released)
    return {
        "drains": len(leaving),
        "replicas": len(replicas),
        "slots": fleet.slots,
        "seconds": seconds,
        "released": len(latencies),
        "early": early({"latencies": latencies}),
        "timed_out": events[names.DRAIN_TIMED_OUT],
        "median": median(latencies),
        "p99": percentile(latencies, 99),
        "events": events[names.DRAIN_STARTED] + events[names.DRAINED],
        "cpu": cpu,
        "mib": peak_mib(leader),
        "probe": max(probes),
        "status": status,
        "lease_lost": _term(drainer) != term,
        "restarts": _restarts(drainer) - restarts,
    }


def quiet(made: Phantoms, fleet: FixedFleet, pods: list[Phantom]) -> Data:
    progress(f"deleting {len(pods):,} pods with no session")
    wanted = {pod.name for pod in pods}
    with Timeline(made.cluster, made.ns) as timeline, fleet.withdrawing(timeline):
        began, deleting = time.time(), _delete(made, pods)
        _wait(lambda: wanted <= timeline.released.keys())
    released = [at - began for name, at in timeline.released.items() if name in wanted]
    return {"pods": len(pods), "deleting": deleting, "released": len(released), "last": max(released)}


def run(cluster: Cluster, quick: bool) -> Data:
    with Sessions() as sessions, phantoms(cluster, sessions.port) as made:
        progress("creating pods")
        few, many = (
            made.add([f"of{size}n{number}" for number in range(size)], PODS_A_BACKEND)
            for size in ((2, 20) if quick else (50, 500))
        )
        with fixed_fleet(made, 2 if quick else 10, few) as (fleet, fixed):
            sizes = [busy(made, fixed, sessions, few)]
            fixed.configure(fleet, many)
            sizes.append(busy(made, fixed, sessions, many))
            return {"sizes": sizes, "quiet": quiet(made, fixed, many[1::2])}


def _cost(size: Data) -> float:
    return 1000 * size["cpu"] / size["drains"]


def details(data: Data) -> str:
    rows = {
        "Replicas": lambda s: s["replicas"],
        "Slots in each": lambda s: f"{s['slots']:,}",
        "First DELETE to last release": lambda s: f"{s['seconds']:.0f} s",
        "Release, median": lambda s: f"{s['median']:.2f} s",
        "Release, p99": lambda s: f"{s['p99']:.2f} s",
        "Leader's slowest liveness answer": lambda s: f"{s['probe']:.2f} s",
        "Its answer to `status`, with all draining": lambda s: f"{s['status']:.2f} s",
    }
    header = ["", *(f"{size['drains']:,} drains" for size in data["sizes"])]
    return table(header, ([title, *map(cell, data["sizes"])] for title, cell in rows.items()))


def verdicts(data: Data) -> list[Verdict]:
    (few, many), idle = data["sizes"], data["quiet"]
    what, expected = f"{many['drains']:,} drains at once", 2 * many["drains"]
    faults = {
        "still held": many["drains"] - many["released"],
        "early": many["early"],
        "timed out": many["timed_out"],
        "Lease lost": int(many["lease_lost"]),
        "restarts": many["restarts"],
    }
    found = ", ".join(f"{number} {fault}" for fault, number in faults.items() if number)
    ratio, held = idle["last"] / idle["deleting"], idle["pods"] - idle["released"]
    return [
        Verdict(f"{what}: held, early, timed out, Lease lost, restarts", "none", found or "none", not found),
        Verdict(f"{what}: Events stored", f"{expected:,}", f"{many['events']:,}", many["events"] == expected),
        Verdict(f"{what}: leader's peak memory", "256 MiB", f"{many['mib']:.0f} MiB", many["mib"] <= 256),
        Verdict(
            f"{what}: leader's CPU time a drain",
            f"{_cost(few):.0f} ms, as at {few['drains']}",
            f"{_cost(many):.0f} ms",
            _cost(many) <= _cost(few),
        ),
        Verdict(
            f"{idle['pods']:,} idle pods: last release, against the DELETEs' {idle['deleting']:.0f} s",
            "4 times",
            f"{held} still held" if held else f"{ratio:.1f} times",
            ratio <= 4 and not held,
        ),
    ]
