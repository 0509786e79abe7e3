"""Rollouts under load, while HAProxy reloads, replicas lag and drainer is killed, and then worse."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from itertools import count, cycle
from statistics import median

from drainer.core.names import DRAIN_TIMED_OUT, POOLS_RELOADED
from tests.bench.section import Data, Verdict
from tests.rig.api_faults import Throttle, throttle
from tests.rig.app import App
from tests.rig.cluster import Cluster
from tests.rig.figures import progress, table
from tests.rig.fleet import default_fleets
from tests.rig.kube import Object, is_ready, name_of
from tests.rig.load import Address, Outcome
from tests.rig.release import NAMESPACE, Drainer
from tests.rig.rollout import LAG, LONG_SHARE, PODS, RATE, new_app, roll
from tests.rig.second_node import SecondNode, second_node
from tests.rig.timeline import Timeline

EXCLUSIVE = True
APPS = 4
LONG_SECONDS = 2
SURGE = {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}
_COUNTED = ("reloads", "pool_reloads", "lags", "kills", "leader_kills", "nodes", "throttles")


class Faults:
    def __init__(self, cluster: Cluster, apps: list[App]) -> None:
        self.seed = random.randrange(2**32)
        self.counts: Counter[str] = Counter()
        self.stop = threading.Event()
        self._cluster, self._apps = cluster, apps
        self._began = time.time()
        self._reloads: list[tuple[Address, float, float, str]] = []

    def find_drainers_reloads(self) -> None:
        """Their Events follow them, and are dated in whole seconds."""
        fleet = self._apps[0].fleets[0]
        for replica in fleet.replicas:
            for event in self._cluster.events(fleet.ns, replica.name, POOLS_RELOADED):
                if (at := datetime.fromisoformat(event["firstTimestamp"]).timestamp()) >= self._began:
                    self._reloads.append((replica.address, at - 2, at + 1, "drainer"))
                    self.counts["pool_reloads"] += 1

    def describe(self, failure: Outcome, app: App, timeline: Timeline) -> str:
        """A reload closes idle kept-alive connections, which can race a client's next request."""
        for report in app.collector.reports("sigterm"):
            if failure.started <= report.time <= failure.ended:
                kind = "an unarmed" if report.pod in timeline.unarmed else "an armed"
                return f"{failure.cause}, as {kind} pod got SIGTERM"
        reloaders = {
            who
            for address, began, ended, who in self._reloads
            if address == failure.target and failure.started <= ended and began <= failure.ended
        }
        who = " or ".join(sorted(reloaders))
        return failure.cause + (who and f", as {who} reloaded its replica")

    def disturb_haproxy(self) -> None:
        chance, replicas = random.Random(self.seed), self._apps[0].fleets[0].replicas
        while not self.stop.wait(chance.uniform(0.5, 2.5)):
            if chance.random() < 0.5:
                replica, began = chance.choice(replicas), time.time()
                replica.reload()
                self._reloads.append((replica.address, began, time.time() + 0.5, "the benchmark"))
                self.counts["reloads"] += 1
            else:
                chance.choice(replicas).lag(chance.choice(self._apps).ns, chance.uniform(0, LAG))
                self.counts["lags"] += 1

    def kill_drainer(self) -> None:
        chance, drainer = random.Random(self.seed + 1), Drainer(self._cluster)

        def restarted(pod: Object) -> bool:
            return is_ready(pod) and pod["status"]["containerStatuses"][0]["restartCount"] > 0

        # Left to chance, a run could spare the leader, whose death costs most.
        hits_leader = cycle([True, True, True, False])
        while not self.stop.wait(chance.uniform(3, 10)):
            leader = drainer.leader()
            standby = next(pod for pod in drainer.pods() if name_of(pod) != name_of(leader))
            victim = leader if next(hits_leader) else standby
            drainer.kill(victim)
            self.counts["kills"] += 1
            self.counts["leader_kills"] += name_of(victim) == name_of(leader)
            self._cluster.wait("pod", name_of(victim), NAMESPACE, restarted)
            # A new pod, as the kubelet would make this one wait out a back-off after its next kill.
            drainer.restore(changed=False)

    def lose_a_node(self, node: SecondNode) -> None:
        """It runs a replica, which takes no clients: those would be lost with it, whatever drainer did."""
        if not self.stop.wait(random.Random(self.seed + 2).uniform(3, 10)):
            node.kill()
            self.counts["nodes"] += 1

    def throttle_the_api_server(self, api: Throttle) -> None:
        chance = random.Random(self.seed + 3)
        while not self.stop.wait(chance.uniform(3, 8)):
            with api.refusing():
                self.stop.wait(chance.uniform(1, 4))
            self.counts["throttles"] += 1


def run(cluster: Cluster, quick: bool) -> Data:
    data = measure(cluster, APPS if quick else 20, worse=False)
    return data | {"worse": measure(cluster, APPS if quick else 16, worse=True)}


def measure(cluster: Cluster, rollouts: int, worse: bool) -> Data:
    with ExitStack() as stack:
        drainer = Drainer(cluster)
        drainer.restore(changed=False)
        stack.callback(drainer.restore, changed=False)
        apps = [stack.enter_context(new_app(cluster)) for _ in range(APPS)]
        timelines = [stack.enter_context(Timeline(cluster, app.ns)) for app in apps]
        for app in apps:
            app.deploy(PODS, "15s" if worse else "60s", strategy=SURGE, wait=False)
        for app in apps:
            app.wait_ready()
        # The first app's clients keep their connections alive.
        loads = [
            app.load(rate=RATE / APPS, long_share=LONG_SHARE, long_seconds=LONG_SECONDS, keep_alive=n == 0)
            for n, app in enumerate(apps)
        ]
        faults = Faults(cluster, apps)
        troubles = [faults.disturb_haproxy, faults.kill_drainer]
        if worse:
            node = stack.enter_context(second_node(cluster))
            node.add_replica(default_fleets(cluster)[1])
            api = stack.enter_context(throttle(cluster, *(app.ns for app in apps)))
            troubles += [partial(faults.lose_a_node, node), partial(faults.throttle_the_api_server, api)]

        numbers, took = count(1), []

        def keep_rolling(n: int) -> None:
            while not faults.stop.is_set() and (number := next(numbers)) <= rollouts:
                took.append(roll(apps[n], timelines[n], loads[n]).until_gone)
                progress(f"rollout {number}/{rollouts}, app {n + 1}: {took[-1]:.1f} s, {loads[n].result}")

        with ThreadPoolExecutor(APPS + len(troubles)) as pool:
            disturbing = list(map(pool.submit, troubles))
            try:
                list(pool.map(keep_rolling, range(APPS)))
            finally:
                faults.stop.set()
            for future in disturbing:
                future.result()
        results = [load.stop() for load in loads]
        faults.find_drainers_reloads()
        return {
            "rollouts": len(took),
            "rollout_seconds": sorted(took),
            "timed_out": sum(len(app.events(reason=DRAIN_TIMED_OUT)) for app in apps),
            "seed": faults.seed,
            **{fault: faults.counts[fault] for fault in _COUNTED},
            "sent": sum(result.sent for result in results),
            "failures": dict(
                Counter(
                    faults.describe(each, app, timeline)
                    for app, timeline, result in zip(apps, timelines, results, strict=True)
                    for each in result.failures
                )
            ),
            "unarmed": sum(len(timeline.unarmed) for timeline in timelines),
            "stop_delays": sorted(delay for app in apps for delay in app.collector.stop_delays().values()),
            "gate_delays": sorted(
                app.collector.sigterm(pod) - timeline.released[pod]
                for app, timeline in zip(apps, timelines, strict=True)
                for pod in app.collector.stop_delays().keys() & timeline.released.keys()
            ),
        }


def _rows(data: Data) -> list[tuple[str, object]]:
    delays, gate, took = data["stop_delays"], data["gate_delays"], data["rollout_seconds"]
    failures = ", ".join(f"{number} ({cause})" for cause, number in data["failures"].items())
    return [
        ("Rollouts", data["rollouts"]),
        ("HAProxy reloads", f"{data['reloads']}, and {data['pool_reloads']} by drainer"),
        ("Changes of a replica's lag", data["lags"]),
        ("drainer kills", f"{data['kills']}, of which {data['leader_kills']} hit the leader"),
        ("Nodes lost, with a replica", data["nodes"]),
        ("Spells of 429 from the API server", data["throttles"]),
        ("Pods created unarmed, as admission failed open", data["unarmed"]),
        ("Requests", f"{data['sent']:,}"),
        ("Failed requests", failures or 0),
        ("Drains that timed out", data["timed_out"]),
        ("Rollout time, to old pods gone", f"median {median(took):.1f} s, worst {max(took):.1f} s"),
        ("Last response to SIGTERM", f"median {median(delays):.2f} s, worst {max(delays):.2f} s"),
        (
            "Of that, the finalizer's removal to SIGTERM",
            f"median {median(gate):.2f} s, worst {max(gate):.2f} s",
        ),
    ]


def details(data: Data) -> str:
    rows = [(*row, worse) for row, (_, worse) in zip(_rows(data), _rows(data["worse"]), strict=True)]
    return table(["Measure", "Result", "With a lost node and throttling"], rows)


def verdicts(data: Data) -> list[Verdict]:
    failed = sum(data["failures"].values())
    what = f"Failed requests over {data['rollouts']} rollouts with reloads, lag and kills"
    lost = sum(data["worse"]["failures"].values())
    middle, worst = median(data["stop_delays"]), max(data["stop_delays"])
    return [
        Verdict(what, "0", f"{failed} of {data['sent']:,}", not failed),
        Verdict("In those, last response to SIGTERM, median", "1.5 s", f"{middle:.2f} s", middle <= 1.5),
        Verdict("In those, last response to SIGTERM, worst", "6 s", f"{worst:.2f} s", worst <= 6),
        Verdict(
            "Failed requests with a lost node and throttling too",
            "0",
            f"{lost} of {data['worse']['sent']:,}",
            not lost,
        ),
    ]
