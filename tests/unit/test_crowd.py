"""Many drains over large replicas all end rightly, and leave nothing behind."""

import asyncio
import cProfile
import gc
import logging
import math
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from drainer.controllers.drift import Drift
from drainer.controllers.leader import Leader
from drainer.controllers.reports import Reports
from drainer.core.agenda import Reading
from drainer.core.ledger import Ledger
from drainer.core.pod import Pod
from drainer.core.servers import Address, Target
from drainer.haproxy.order import Order
from drainer.haproxy.poller import Poller
from drainer.haproxy.protocol import HAProxyError
from drainer.haproxy.replica import Replica
from drainer.settings import DriftSettings
from drainer.steps import at_once, next_step
from drainer.tasks import Clock
from tests.simulation.crowd import PODS, Crowd, Large
from tests.simulation.loop import VirtualLoop


@pytest.fixture
def run(caplog: pytest.LogCaptureFixture):
    caplog.set_level(logging.WARNING)
    loop = VirtualLoop()
    yield loop.run_until_complete
    loop.close()
    assert not caplog.records


def ledgers(crowd: Crowd) -> list[Ledger]:
    return [poller.view.current.ledger for poller in crowd.engine.pollers.values()]


@pytest.mark.parametrize("deaf", [False, True], ids=["withdrawn by the controller", "withdrawn by drainer"])
def test_more_drains_than_are_dealt_with_at_a_time_all_end_in_time_and_none_early(
    run, deaf: bool, monkeypatch
) -> None:
    monkeypatch.setattr("drainer.steps._AT_A_TIME", 5)
    monkeypatch.setattr("drainer.core.plan._BACKENDS_A_STEP", 2)
    monkeypatch.setattr("drainer.haproxy.worker._MOST_AT_ONCE", 2)
    monkeypatch.setattr("drainer.haproxy.connection._PIECE", 8000)

    async def scene() -> Crowd:
        crowd = Crowd.of(replicas=2, backends=6, deaf=deaf)
        async with crowd.leading():
            await crowd.wave(deleting=1, hold=7, spread=2)
        return crowd

    crowd = run(scene())
    assert +crowd.outcomes == Counter(drained=24, events=48)
    assert crowd.slowest < 3


def test_a_release_that_waits_for_a_slow_reading_causes_no_second_one(run, monkeypatch) -> None:
    monkeypatch.setattr("tests.simulation.crowd._BYTES_A_SECOND", 200_000)
    confirmed, observe = Counter[str](), Poller._observe

    def counting(poller, view, turn, order, reuse) -> None:
        confirmed[poller.uid, order.uid] += order in turn.covered
        observe(poller, view, turn, order, reuse)

    async def scene() -> None:
        crowd = Crowd.of(replicas=3, backends=2)
        async with crowd.leading():
            await crowd.wave(deleting=0, hold=4, spread=0)

    monkeypatch.setattr(Poller, "_observe", counting)
    run(scene())
    assert list(confirmed.values()) == [1] * 24


async def read_slowly(monkeypatch, bytes_a_second: int) -> tuple[float, str]:
    """How long one whole reading of a large replica took, and why it failed."""
    monkeypatch.setattr("tests.simulation.crowd._BYTES_A_SECOND", bytes_a_second)
    monkeypatch.setattr("tests.simulation.crowd._FRAME", bytes_a_second)
    loop = asyncio.get_running_loop()
    began, replica = loop.time(), Replica("r0", Large("r0", 300), Clock(loop.time))
    try:
        await replica.take(Reading(whole=True))
    except HAProxyError as error:
        return loop.time() - began, str(error)
    return loop.time() - began, ""


def test_a_reading_that_overload_slows_is_finished_while_its_reply_keeps_coming(run, monkeypatch) -> None:
    seconds, failure = run(read_slowly(monkeypatch, 60_000))
    assert (failure, seconds > 30) == ("", True)


def test_a_reply_that_only_trickles_is_given_up(run, monkeypatch) -> None:
    seconds, failure = run(read_slowly(monkeypatch, 1_000))
    assert failure.startswith("no complete answer") and seconds < 21


def test_a_ledger_keeps_no_slot_that_no_pod_has_had(run) -> None:
    async def scene() -> list[int]:
        crowd = Crowd.of(replicas=1, backends=30)
        async with crowd.leading():
            return [len(ledger.slots) for ledger in ledgers(crowd)]

    assert run(scene()) == [30 * PODS]


def test_more_idle_replicas_cost_no_more_reading_once_the_shared_rate_is_spent(run, monkeypatch) -> None:
    monkeypatch.setattr("drainer.core.pace._IDLE_BYTES_A_SECOND", 5_000)

    async def scene(replicas: int) -> float:
        crowd = Crowd.of(replicas=replicas, backends=4)
        async with crowd.leading():
            await asyncio.sleep(60)
            before = sum(replica.sent for replica in crowd.replicas)
            await asyncio.sleep(600)
            return (sum(replica.sent for replica in crowd.replicas) - before) / 600

    assert [run(scene(replicas)) for replicas in (2, 8)] == pytest.approx([5_000, 5_000], rel=0.15)


def test_a_replica_that_drains_alone_takes_no_turn_from_the_idle_ones(run, monkeypatch) -> None:
    monkeypatch.setattr("drainer.core.pace._IDLE_BYTES_A_SECOND", 2_000)

    async def scene(draining: bool) -> int:
        crowd, swept = Crowd.of(replicas=2, backends=4), Counter[str]()
        async with crowd.leading():
            await asyncio.sleep(60)
            crowd.engine.on_reading = lambda poller, _: swept.update([poller.uid])
            own = Order("r0", Target(frozenset({"10.9.0.1"})), crowd.engine.clock.now(), math.inf, math.inf)
            with crowd.engine.following(own) if draining else nullcontext():
                await asyncio.sleep(120)
        return swept["r1"]

    assert run(scene(draining=True)) >= run(scene(draining=False)) > 1


def test_status_is_gathered_in_steps_and_leaves_out_drains_that_ended_meanwhile(run, monkeypatch) -> None:
    monkeypatch.setattr("drainer.controllers.reports._DRAINS_A_STEP", 5)

    async def scene() -> list[int]:
        crowd = Crowd.of(replicas=2, backends=3)
        async with crowd.leading():
            reports = Reports("leader", crowd.engine, crowd.drains, None, crowd.world)
            wave = asyncio.create_task(crowd.wave(deleting=1, hold=7, spread=1))
            await asyncio.sleep(3)
            whole, overtaken = await reports.gather("status"), reports._status()
            next(overtaken)
            await wave
            return [len(whole.drains), len(at_once(overtaken).drains)]

    assert run(scene()) == [12, 4]


def test_status_keeps_one_copy_of_what_a_replica_says_of_many_drains(run) -> None:
    async def scene() -> list:
        crowd = Crowd.of(replicas=2, backends=3)
        async with crowd.leading():
            wave = asyncio.create_task(crowd.wave(deleting=1, hold=7, spread=1))
            await asyncio.sleep(3)
            status = Reports("leader", crowd.engine, crowd.drains, None, crowd.world).status()
            await wave
            return [track for drain in status.drains for track in drain.replicas]

    tracks = run(scene())
    assert len({id(track) for track in tracks}) == len(set(tracks)) < len(tracks) == 24


def test_routes_are_read_anew_for_a_report_though_not_for_every_one(run, monkeypatch) -> None:
    monkeypatch.setattr("drainer.core.pace._IDLE_BYTES_A_SECOND", 100)

    async def scene() -> list[bool]:
        crowd, known = Crowd.of(replicas=2, backends=1), []
        async with crowd.leading():
            reports = Reports("leader", crowd.engine, crowd.drains, None, crowd.world)
            await asyncio.sleep(60)
            for ip in ("10.9.0.1", "10.9.0.2"):
                crowd.replicas[0].place(0, Address(ip, 80))
                known.append(ip in (await reports.gather("routes")).addresses)
        return known

    assert run(scene()) == [True, False]


def test_drift_names_a_replica_that_it_left_out_though_it_recovers_before_the_report_ends(run) -> None:
    async def scene() -> list[str]:
        crowd = Crowd.of(replicas=2, backends=1)
        async with crowd.leading():
            silent = crowd.engine.pollers["r0"]
            view, silent.view = silent.view, None
            report = Drift(DriftSettings(), crowd.world, None, crowd.engine, None).report_in_steps()
            next(report)
            silent.view = view
            return at_once(report).unreachable

    assert run(scene()) == ["r0"]


def test_a_sweep_is_compared_in_steps(run, monkeypatch) -> None:
    monkeypatch.setattr("drainer.controllers.drift._BACKENDS_A_STEP", 2)

    async def scene() -> int:
        crowd = Crowd.of(replicas=1, backends=6)
        async with crowd.leading():
            fleets, poller = (
                SimpleNamespace(members={"r0": Pod("edge", "r0", "r0")}),
                crowd.engine.pollers["r0"],
            )
            check = Drift(DriftSettings(), crowd.world, fleets, crowd.engine, None)
            return len(list(check._on_reading(poller, poller.view)))

    assert run(scene()) == 3


def test_a_released_pod_that_is_slow_to_stop_keeps_nothing_of_its_drain(run, monkeypatch) -> None:
    monkeypatch.setattr(Crowd, "_replace", lambda *_: None)

    def orders() -> int:
        gc.collect()
        return sum(type(thing) is Order for thing in gc.get_objects())

    async def scene() -> list[int]:
        crowd, before = Crowd.of(replicas=1, backends=1), orders()
        async with crowd.leading():
            wave = asyncio.create_task(crowd.wave(deleting=0, hold=3, spread=0))
            await asyncio.sleep(2)
            draining = orders() - before
            await asyncio.sleep(15)
            wave.cancel()
            return [draining, crowd.outcomes["drained"], orders() - before]

    assert run(scene()) == [4, 4, 0]


async def test_a_report_is_withheld_if_the_lease_is_lost_while_it_is_gathered() -> None:
    async def gather(name: str) -> str:
        leader.reports = leader.reports if name == "status" else None
        return name

    leader = Leader(*[None] * 7, reports=SimpleNamespace(gather=gather))
    assert [await leader.report(name) for name in ("status", "drift", "status")] == ["status", None, None]


def calls(work, *arguments) -> int:
    """A measure of cost that no other process disturbs."""
    gc.collect()  # or other tests' finalizers would count
    with cProfile.Profile() as profile:
        work(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def test_four_times_the_drains_over_four_times_the_slots_cost_no_more_than_four_times(run) -> None:
    async def scene(backends: int) -> None:
        crowd = Crowd.of(replicas=1, backends=backends)
        async with crowd.leading():
            await crowd.wave(deleting=1, hold=1, spread=1)

    few, many = (calls(run, scene(backends)) for backends in (10, 40))
    assert many < 4 * few


@pytest.mark.parametrize("busy", [False, True])
def test_a_pod_that_no_reading_saw_costs_no_look_at_each_slot(run, busy: bool) -> None:
    async def scene(backends: int) -> int:
        crowd = Crowd.of(replicas=1, backends=backends)
        async with crowd.leading():
            return calls(
                partial(ledgers(crowd)[0].pool_may_reach, Target(frozenset({"10.9.0.1"})), busy=busy)
            )

    assert run(scene(1)) == run(scene(20))


def test_a_replica_that_has_gone_is_freed_with_no_help_from_the_collector(run) -> None:
    async def scene() -> list[bool]:
        crowd = Crowd.of(replicas=2, backends=2)
        async with crowd.leading():
            await crowd.wave(deleting=1, hold=1, spread=1)
            known = [id(ledger) for ledger in ledgers(crowd)]
            crowd.engine.remove("r0")
            await asyncio.sleep(1)
            alive = {id(thing) for thing in gc.get_objects() if type(thing) is Ledger}
            return [ledger not in alive for ledger in known]

    gc.disable()
    try:
        assert run(scene()) == [True, False]
    finally:
        gc.enable()


async def test_ten_replicas_steps_are_not_all_taken_in_one_round_of_the_loop() -> None:
    rounds, taken = 0, Counter[int]()

    async def read() -> None:
        for _ in range(5):
            await next_step()
            taken[rounds] += 1

    readings = asyncio.gather(*(read() for _ in range(10)))
    while not readings.done():
        rounds += 1
        await asyncio.sleep(0)
    assert (taken.total(), max(taken.values())) == (50, 2)
