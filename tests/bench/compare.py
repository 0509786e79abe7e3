"""No protection, two sleeps and drainer, side by side."""

from statistics import median

from tests.bench.section import Data, Verdict
from tests.rig import rollout
from tests.rig.cluster import Cluster
from tests.rig.figures import percentile
from tests.rig.rollout import DRAINER, SLEEP_5, SLEEP_15, UNPROTECTED, Measurement

EXCLUSIVE = False
# drainer's delay is judged by its tail, so it gets the most samples.
ROLLOUTS = {UNPROTECTED: 1, SLEEP_5: 1, SLEEP_15: 1, DRAINER: 3}


def run(cluster: Cluster, quick: bool) -> Data:
    # One after another: on a small machine, one variant's pod starts would slow the others'.
    results = [rollout.measure(cluster, each, 1 if quick else count) for each, count in ROLLOUTS.items()]
    return {result.name: vars(result) for result in results}


def measurements(data: Data) -> list[Measurement]:
    return [Measurement(**fields) for fields in data.values()]


def details(data: Data) -> str:
    return rollout.side_by_side(measurements(data))


def verdicts(data: Data) -> list[Verdict]:
    delays = data[DRAINER.name]["stop_delays"]
    middle, tail = median(delays), percentile(delays, 99)
    ratio = median(data[SLEEP_15.name]["stop_delays"]) / middle
    what = "Last response to SIGTERM"
    return [
        Verdict(f"{what}, median", "0.15 s", f"{middle:.3f} s", middle <= 0.15),
        Verdict(f"{what}, p99 of {len(delays)} pods", "0.5 s", f"{tail:.3f} s", tail <= 0.5),
        Verdict(f"{what}, against `sleep 15`", "30 times less", f"{ratio:.0f} times less", ratio >= 30),
    ]
