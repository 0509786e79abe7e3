"""What arming adds to a pod's start."""

import time
from statistics import median

from tests.bench.section import Data, Verdict
from tests.rig.app import DRAIN_TIMEOUT
from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.figures import table
from tests.rig.rollout import new_app

EXCLUSIVE = False


def run(cluster: Cluster, quick: bool) -> Data:
    data: Data = {"unarmed": [], "armed": []}
    with new_app(cluster) as app:
        spec = {"containers": [app.container(ports=())], "automountServiceAccountToken": False}
        for number in range(2 if quick else 8):
            for kind, seconds in data.items():
                name, armed = f"{kind}-{number}", kind == "armed"
                metadata = {"name": name, "annotations": {DRAIN_TIMEOUT: "30s"} if armed else {}}
                # The kubelet looks at its containers once a second. Spread the starts over that cycle.
                time.sleep(number * 0.375 % 1)
                began = time.time()
                pod = cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec}, app.ns)
                if armed != ("initContainers" in pod["spec"]):
                    raise RigError(f"{name} is not {kind}")
                seconds.append(app.collector.wait("start", name).time - began)
    return data


def details(data: Data) -> str:
    rows = (
        [kind, len(seconds), *(f"{pick(seconds):.2f} s" for pick in (min, median, max))]
        for kind, seconds in data.items()
    )
    return table(["Creation to the app's start", "Pods", "Best", "Median", "Worst"], rows)


def verdicts(data: Data) -> list[Verdict]:
    added = median(data["armed"]) - median(data["unarmed"])
    return [Verdict("Added to a pod's start, median", "1 s", f"{added:.2f} s", added <= 1)]
