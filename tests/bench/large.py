"""What many large replicas and many armed pods cost while nothing drains."""

import os
import time

from tests.bench.drains import PODS_A_BACKEND
from tests.bench.fixed_fleet import fixed_fleet
from tests.bench.idle import PODS_A_SERVICE, watch
from tests.bench.phantoms import phantoms
from tests.bench.section import Data, Verdict
from tests.bench.usage import drainer_pids, peak_mib
from tests.rig.app import PORT
from tests.rig.cluster import Cluster
from tests.rig.figures import progress, table
from tests.rig.release import Drainer
from tests.rig.shell import wait_for

EXCLUSIVE = True
# The API server takes long over each, so a small machine may want fewer.
PODS = int(os.environ.get("BENCH_PODS", "50000"))
# A new leader reads more at first. Then every replica is read whole once in the watched time.
_SETTLING, _WATCHED = 60, 90


def run(cluster: Cluster, quick: bool) -> Data:
    drainer, (replicas, backends, pods) = Drainer(cluster), (2, 10, 200) if quick else (16, 500, PODS)
    with phantoms(cluster, PORT) as made:
        progress(f"creating {pods:,} pods")
        routed = made.add([f"routed{number}" for number in range(backends)], PODS_A_BACKEND)
        made.add(
            [f"idle{number}" for number in range((pods - len(routed)) // PODS_A_SERVICE)], PODS_A_SERVICE
        )
        with fixed_fleet(made, replicas, routed) as (_, fixed):
            progress("watching drainer")
            read = lambda: drainer.metric("drainer_haproxy_replicas", state="reachable") == replicas  # noqa: E731
            wait_for(read, "drainer to read every replica", 90, 1)
            time.sleep(0 if quick else _SETTLING)
            watched = watch(drainer, len(made.pods), 5 if quick else _WATCHED)
            return watched | {
                "replicas": replicas,
                "slots": fixed.slots,
                "peak": peak_mib(drainer_pids(drainer)[0]),
            }


def details(data: Data) -> str:
    row = [*(f"{mib:.0f} MiB" for mib in data["mib"]), f"{data['cores'][1]:.2%}"]
    return table(["Leader's memory at rest", "Standby's", "Standby's share of a core"], [row])


def verdicts(data: Data) -> list[Verdict]:
    what = f"{data['replicas']} replicas of {data['slots']:,} slots, {data['pods']:,} pods, idle"
    mib, cores = data["peak"], data["cores"][0]
    return [
        Verdict(f"{what}: leader's peak memory", "300 MiB", f"{mib:.0f} MiB", mib <= 300),
        Verdict(f"{what}: leader's CPU", "5% of a core", f"{cores:.1%}", cores <= 0.05),
    ]
