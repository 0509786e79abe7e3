"""The promises hold in random histories, and the histories are hard enough to catch a weakened rule."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import pytest

from drainer.core import drain, ledger, track, writes
from drainer.core.ledger import Ledger, Slot
from drainer.core.servers import Server
from drainer.core.track import ServerTrack, Track
from tests.unit.simulation import Broken, Simulation


def test_the_promises_hold_through_histories_in_which_everything_happens() -> None:
    happened: Counter[str] = Counter()
    for seed in [*HARD_SEEDS, *range(30)]:
        try:
            happened += Simulation(seed).run()
        except Broken as broken:
            pytest.fail(f"seed {seed}: {broken}")
    wanted = {"drained", "timed_out", "restart", "lost reply", "old worker", "dump", "reprieve", "spared"}
    assert {*wanted, "drain", "maint", "ready"} <= happened.keys()
    assert happened["drained"] > 2 * happened["timed_out"]


def test_a_seed_gives_the_same_history_every_time() -> None:
    assert Simulation(7).run() == Simulation(7).run()


def _wrap(owner: object, name: str, weakened: Callable[..., object]) -> list[tuple[object, str, object]]:
    real = getattr(owner, name)
    return [(owner, name, lambda *args, **kwargs: weakened(real, *args, **kwargs))]


# Tried first, only to save time: these reach the rarest faults.
HARD_SEEDS = (126, 41, 30)
WEAKENED = {
    "a slot's sessions follow its address": (
        "held",
        _wrap(Slot, "sessions", lambda real, s, target: real(s, target) * (s.server.address in target)),
    ),
    "old workers are ignored": (
        "held",
        _wrap(ServerTrack, "observe", lambda real, t, v, *a: real(t, replace(v, workers=[v.current]), *a)),
    ),
    "a connect retry is not waited out": ("held", [(track, "SETTLE", 0.0), (ledger, "SETTLE", 0.0)]),
    "a new leader takes no census": (
        "held",
        _wrap(Ledger, "to_dump", lambda real, book, targets, census: real(book, targets, census=False)),
    ),
    "the census is taken only once": ("held", [(track, "RECOUNT", math.inf)]),
    "drain is as good as maint": ("held", [(Server, "maint", property(lambda s: s.status != "UP"))]),
    "a lost reply is forgotten": ("unknown is not zero", [(Track, "lose", lambda *_: None)]),
    "the deadline is late": (
        "deadline",
        _wrap(drain, "decide", lambda real, p, t, *a: real(p, replace(t, deadline=t.deadline + 1), *a)),
    ),
    "the last server is not spared": (
        "last server",
        _wrap(
            writes,
            "withdraw",
            lambda real, *a: ((r := real(*a))[0] + [writes.Write(s, "drain") for s in r[1]], []),
        ),
    ),
    "a write is never taken back": ("ready endpoint drained", [(writes, "correct", lambda *_: None)]),
    "a lagging replica is left alone": ("withdrawn", [(writes, "withdraw", lambda *_: ([], []))]),
    "the next pod's sessions count too": ("prompt", [(Slot, "sessions", lambda slot, _: slot.server.load)]),
}


@pytest.mark.parametrize(("promise", "patches"), WEAKENED.values(), ids=list(WEAKENED))
def test_a_weakened_rule_is_caught(
    promise: str, patches: list[tuple[object, str, object]], monkeypatch: pytest.MonkeyPatch
) -> None:
    for patch in patches:
        monkeypatch.setattr(*patch)
    broken = set()
    for seed in [*HARD_SEEDS, *range(300)]:
        try:
            Simulation(seed).run()
        except Broken as error:
            broken.add(error.promise)
        if promise in broken:
            break
    assert promise in broken
