"""What many armed pods cost while none drains."""

import time

from tests.bench.phantoms import phantoms
from tests.bench.section import Data, Verdict
from tests.bench.usage import drainer_pids, meter_of, resident_mib
from tests.bench.writes import wait_tidied, writes_since
from tests.rig.app import PORT
from tests.rig.cluster import Cluster
from tests.rig.figures import progress, table
from tests.rig.release import Drainer
from tests.rig.shell import wait_for

EXCLUSIVE = True
PODS_A_SERVICE = 50


def watch(drainer: Drainer, pods: int, seconds: float) -> Data:
    pids = drainer_pids(drainer)
    seen = lambda: drainer.metric("drainer_armed_pods") >= pods * len(pids)  # noqa: E731
    wait_for(seen, "every drainer replica to see every pod", 60, 0.5)
    time.sleep(2)  # for the last EndpointSlices
    wait_tidied(drainer.cluster)
    began, meter = time.time(), meter_of(pids)
    time.sleep(seconds)
    return {
        "pods": pods,
        "seconds": seconds,
        "cores": meter.cores(),
        "mib": [resident_mib(pid) for pid in pids],
        "writes": writes_since(drainer.cluster, began),
    }


def run(cluster: Cluster, quick: bool) -> Data:
    drainer, sizes = Drainer(cluster), []
    with phantoms(cluster, PORT) as made:
        for pods in (50, 200) if quick else (500, 5000):
            progress(f"creating pods, up to {pods:,}")
            numbers = range(len(made.pods) // PODS_A_SERVICE, pods // PODS_A_SERVICE)
            made.add([f"idle{number}" for number in numbers], PODS_A_SERVICE)
            progress("watching drainer")
            sizes.append(watch(drainer, pods, 5 if quick else 15))
        progress("removing the pods")
    return {"sizes": sizes}


def details(data: Data) -> str:
    rows = (
        [
            f"{size['pods']:,}",
            *(f"{mib:.0f} MiB" for mib in size["mib"]),
            *(f"{cores:.2%}" for cores in size["cores"]),
            sum(size["writes"].values()),
        ]
        for size in data["sizes"]
    )
    header = ["Armed pods", "Leader's memory", "Standby's", "Leader's share of a core", "Standby's"]
    return table([*header, "Writes but the Lease"], rows)


def verdicts(data: Data) -> list[Verdict]:
    size = data["sizes"][-1]
    what = f"{size['pods']:,} armed pods, none draining"
    mib, cores, writes = max(size["mib"]), max(size["cores"]), sum(size["writes"].values())
    return [
        Verdict(f"{what}: memory of a replica", "120 MiB", f"{mib:.0f} MiB", mib <= 120),
        Verdict(f"{what}: CPU of a replica", "1% of a core", f"{cores:.2%}", cores <= 0.01),
        Verdict(f"{what}: API writes but the Lease", "0", str(writes), not writes),
    ]
