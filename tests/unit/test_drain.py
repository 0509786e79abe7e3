"""When a drain starts, when it must end, and when the pod may go."""

from dataclasses import replace

import pytest

from drainer.core.drain import (
    Outcome,
    Release,
    Start,
    Terms,
    Wait,
    decide,
    latest_deadline,
    start_of,
    terms_of,
)
from drainer.core.holds import LONGEST_HOLD
from drainer.core.pod import Arming, Hold, Pod
from drainer.core.policy import Policy
from drainer.core.track import Track

# Deleted at 1000, with 45 s to drain and 30 s of its own.
ARMED = Pod(
    "default",
    "web",
    "uid",
    deleted_at=1075,
    deletion_grace=75,
    arming=Arming(45, 1, 30),
    ips=("10.0.0.1",),
    running=(("app", "id"),),
)
HOLD = Hold.model_construct(since=1000, until=1020, min_drain=2)
HELD = replace(ARMED, arming=None, deleted_at=None, deletion_grace=0, hold=HOLD)
TERMS = Terms(1000, 1001, 1045)


def clear(name: str = "a", since: float = 1002, seen: float = 1003) -> Track:
    return Track(name, waiting_for="", sessions=0, clear_since=since, seen_at=seen)


@pytest.mark.parametrize(
    ("first_seen", "start"),
    [(1000.4, Start(1000.4)), (999.0, Start(1000)), (1001.3, Start(1001)), (1020.0, Start(1001, 1.0))],
    ids=["seen-live", "clock-behind", "watch-lag", "new-leader"],
)
def test_the_start_lies_within_the_second_that_kubernetes_stamped(first_seen: float, start: Start) -> None:
    assert start_of(ARMED, first_seen) == start


def test_a_hold_starts_at_its_record_but_never_in_the_future() -> None:
    assert (start_of(HELD, 1005), start_of(HELD, 990)) == (Start(1000), Start(990))


def test_a_new_leader_does_not_extend_the_deadline() -> None:
    assert terms_of(ARMED, start_of(ARMED, 1040), 3600).deadline == 1045


@pytest.mark.parametrize(
    ("grace", "limit", "policy", "terms"),
    [
        (75, 3600, None, TERMS),
        (40, 3600, None, Terms(1000, 1001, 1010)),
        (5, 3600, None, Terms(1000, 1001, 1000)),
        (500, 3600, None, TERMS),
        (75, 20, None, Terms(1000, 1001, 1020)),
        (75, 3600, Policy(10, 3), Terms(1000, 1003, 1010)),
        (75, 3600, Policy(600), TERMS),
        (75, 3600, Policy(0), Terms(1000, 1001, 1000)),
    ],
)
def test_a_grace_period_a_limit_or_a_policy_can_only_shorten_the_drain(
    grace: int, limit: float, policy: Policy | None, terms: Terms
) -> None:
    assert terms_of(replace(ARMED, deletion_grace=grace), Start(1000), limit, policy) == terms


def test_a_holds_record_cannot_outlast_admission() -> None:
    assert terms_of(HELD, Start(1000), 3600) == Terms(1000, 1002, 1020)
    forged = replace(HELD, hold=HOLD.model_copy(update={"until": 9999}))
    assert terms_of(forged, Start(1000), 3600).deadline == 1000 + LONGEST_HOLD


@pytest.mark.parametrize("pod", [ARMED, HELD], ids=["armed", "held"])
def test_a_pod_goes_when_every_replica_is_clear_twice_running(pod: Pod) -> None:
    assert decide(pod, TERMS, [clear(), clear("b")], [], 1003) == Release(Outcome.DRAINED, "")


def test_every_replica_is_read_again_after_the_last_one_clears() -> None:
    tracks = [clear(), clear("b", since=1010, seen=1009.9), clear("c", seen=1010.1)]
    assert decide(ARMED, TERMS, tracks, [], 1010.2) == Wait(1045, ("a", "b"))


def test_min_drain_is_waited_out_and_then_confirmed() -> None:
    terms = Terms(1000, 1010, 1045)
    assert decide(ARMED, terms, [clear()], [], 1004) == Wait(1010)
    assert decide(ARMED, terms, [clear()], [], 1010) == Wait(1045, ("a",))
    assert decide(ARMED, Terms(1000, 1100, 1045), [clear()], [], 1004) == Wait(1045)


def test_not_knowing_keeps_the_hold() -> None:
    lost = clear("b")
    lost.lose(1003, "silent")
    for tracks, gaps in [
        ([], []),
        ([clear()], ["no list"]),
        ([clear(), Track("b")], []),
        ([clear(), lost], []),
    ]:
        assert decide(ARMED, TERMS, tracks, gaps, 1004) == Wait(1045)


def test_a_timeout_names_what_was_in_the_way() -> None:
    release = decide(ARMED, TERMS, [clear(), Track("b", "2 sessions")], ["no list"], 1045)
    assert release == Release(Outcome.TIMED_OUT, "no list; b: 2 sessions")


@pytest.mark.parametrize("pod", [ARMED, replace(ARMED, running=(), ips=(), stopped_by_deletion=True)])
def test_past_the_deadline_it_is_a_timeout_whatever_else_is_true(pod: Pod) -> None:
    assert decide(pod, TERMS, [clear()], [], 1046).outcome is Outcome.TIMED_OUT


@pytest.mark.parametrize(
    ("pod", "terms", "outcome"),
    [
        (replace(ARMED, arming=None), TERMS, Outcome.NOT_HELD),
        (replace(ARMED, ips=()), TERMS, Outcome.NOT_HELD),
        (replace(ARMED, running=()), TERMS, Outcome.NOT_HELD),
        (replace(ARMED, deletion_grace=0), TERMS, Outcome.FORCED),
        (ARMED, Terms(1000, 1001, 1000), Outcome.NOT_HELD),
        (replace(HELD, deleted_at=1030, deletion_grace=30), TERMS, Outcome.NOT_HELD),
    ],
    ids=["no-gate", "no-address", "exited", "forced", "no-time", "hold-overtaken"],
)
def test_a_pod_that_nothing_can_protect_goes_at_once(pod: Pod, terms: Terms, outcome: Outcome) -> None:
    assert decide(pod, terms, [Track("a", "1 session")], [], 1000).outcome is outcome


@pytest.mark.parametrize("seen_after", [0, 0.7, 1.2, 2, 30])
def test_a_gate_is_never_told_to_open_before_the_leaders_deadline(seen_after: float) -> None:
    pod = Pod("ns", "web", "uid", deleted_at=1034, deletion_grace=34, arming=Arming(4, 1, 30))
    assert latest_deadline(pod, 3600) == 1005
    assert 1004 <= terms_of(pod, start_of(pod, 1000 + seen_after), 3600).deadline <= 1005
