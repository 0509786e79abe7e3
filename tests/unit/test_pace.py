"""Which replica a drain watches, and how often a replica is read."""

from collections import Counter
from itertools import pairwise, permutations

import pytest

from drainer.core.pace import Pace, Watch, rest, share_idle_rate, stretch
from drainer.core.track import FrontTrack, ServerTrack


def busy(replica: str, backend: str = "app") -> ServerTrack:
    return ServerTrack(replica, sessions=1, backend=backend)


def watching(*tracks: ServerTrack) -> Watch:
    watch = Watch()
    assert not any(watch.update(track) for track in tracks)
    return watch


def test_drains_of_one_backend_agree_on_a_replica_whichever_is_read_first() -> None:
    tracks = [busy(f"r{number}") for number in range(4)]
    assert len({watching(*order).track.replica for order in permutations(tracks)}) == 1


def test_backends_spread_over_the_replicas() -> None:
    chosen = Counter(watching(*(busy(f"r{r}", f"b{b}") for r in range(4))).track.replica for b in range(200))
    assert len(chosen) == 4 and min(chosen.values()) > 25


def test_only_the_watched_replica_ends_the_watch_and_then_none_is_spared() -> None:
    tracks = [busy(f"r{number}") for number in range(3)]
    watch = watching(*tracks)
    watched = watch.track
    idle, still_busy = (track for track in tracks if track is not watched)
    assert [watch.spares(track) for track in (watched, idle, still_busy)] == [False, True, True]
    idle.sessions = watched.sessions = 0
    assert not watch.update(idle)
    assert watch.update(watched)
    assert not watch.spares(still_busy)
    watch.update(still_busy)
    assert watch.track is still_busy


@pytest.mark.parametrize(
    ("track", "spared"),
    [
        (ServerTrack("busy", sessions=2), True),
        (ServerTrack("clear", sessions=0, clear_since=1.0), True),
        (ServerTrack("unknown"), False),
        (ServerTrack("settling", sessions=0), False),
        (ServerTrack("may need a write", sessions=2, routed=True), False),
        (ServerTrack("due a recount", sessions=2, recount_at=1.0), False),
        (FrontTrack("its own pod", sessions=2), False),
    ],
    ids=lambda value: getattr(value, "replica", ""),
)
def test_a_replica_is_spared_only_if_there_is_nothing_to_do_there(track: ServerTrack, spared: bool) -> None:
    assert watching(busy("watched")).spares(track) is spared


def test_a_larger_replica_is_swept_less_often_within_limits() -> None:
    pace, pauses, idle = Pace(idle=5.0), [], []
    for size in (0, 1_000, 300_000, 1_500_000, 10**9):
        pace.read_everything(100.0, size)
        pauses.append(pace.sweep_at(draining=True) - 100)
        idle.append(pace.sweep_at(draining=False) - 100)
    assert 0 < pauses[0] == pauses[1] < pauses[2] < pauses[3] == pauses[4] == 5
    assert idle == [5, 5, 5, 10, 30]


def idle_sweeps(sizes: list[int], until: float) -> list[tuple[float, int]]:
    paces, sweeps = [Pace(idle=5.0) for _ in sizes], []
    for pace, size in zip(paces, sizes, strict=True):
        pace.read_everything(0.0, size)
    while (first := min((p.sweep_at(draining=False), n) for n, p in enumerate(paces)))[0] < until:
        sweeps.append(first)
        paces[first[1]].read_everything(first[0], sizes[first[1]])
        share_idle_rate(paces)
        assert all(pace.sweep_at(draining=True) <= pace.swept + 5 for pace in paces)
    return sweeps


@pytest.mark.parametrize(("replicas", "period"), [(3, 20), (6, 20), (20, 60), (100, 300)])
def test_idle_sweeps_take_turns_at_one_rate_which_slows_no_drain(replicas: int, period: float) -> None:
    settled = [(at, number) for at, number in idle_sweeps([3_000_000] * replicas, 1500) if at > 500]
    assert min(later - at for (at, _), (later, _) in pairwise(settled)) == 3
    for replica in range(replicas):
        own = [at for at, number in settled if number == replica]
        assert {later - at for at, later in pairwise(own)} == {period}


@pytest.mark.parametrize(("size", "period"), [(1_000, 5), (250_000, 5), (270_000, 5.13), (1_000_000, 19)])
def test_a_small_fleet_has_its_even_part_beside_a_large_one_and_both_keep_to_the_rate(size, period) -> None:
    sizes = [size] * 3 + [5_000_000] * 16
    settled = [(at, number) for at, number in idle_sweeps(sizes, 2500) if at > 500]
    small = [at for at, number in settled if number == 0]
    assert {round(later - at, 6) for at, later in pairwise(small)} == {period}
    assert sum(sizes[number] for _, number in settled) / 2000 == pytest.approx(1_000_000, rel=0.01)


def test_a_new_leader_sweeps_every_replica_again_before_they_take_turns() -> None:
    assert [at for at, _ in idle_sweeps([6_000_000] * 20, 61)] == [30] * 20 + [60]


def test_no_size_and_no_number_of_drains_delays_a_reading_by_much() -> None:
    pace = Pace(idle=5.0)
    pace.read_routinely(100.0, 10**9, whole=False)
    assert pace.routine_at <= 100.5 and rest(10**6) <= 0.1
    assert rest(0) > 0


@pytest.mark.parametrize(
    ("drains", "size", "pause"), [(200, 10**7, 0.5), (10**6, 10**7, 5), (2000, 15_000, 0.1)]
)
def test_only_large_readings_for_a_crowd_are_seconds_apart(drains: int, size: int, pause: float) -> None:
    pace = Pace(idle=5.0)
    pace.read_routinely(0.0, size, whole=False, drains=drains)
    assert pace.routine_at == pause


def test_only_a_crowd_is_looked_over_less_often_and_within_a_limit() -> None:
    assert [stretch(drains) for drains in (0, 200, 600, 10**6)] == [1, 1, 3, 5]


def test_a_crowd_spaces_out_only_a_large_replicas_sweeps() -> None:
    small, large = Pace(idle=5.0), Pace(idle=5.0)
    small.read_everything(0.0, 150_000)
    large.read_everything(0.0, 10**7)
    assert [pace.sweep_at(draining=True, drains=2000) for pace in (small, large)] == [1, 30]


@pytest.mark.parametrize(
    ("drains", "took", "next_at"), [(2000, 2, 4), (2000, 15, 20), (2000, 0.2, 0), (5, 2, 0)]
)
def test_a_slow_reading_for_a_crowd_is_followed_by_a_pause(drains: int, took: float, next_at: float) -> None:
    pace = Pace(idle=5.0)
    pace.took(0.0, took, drains)
    assert pace.routine_at == next_at
