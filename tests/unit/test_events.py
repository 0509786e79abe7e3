"""The queue alone. What the API server makes of Events is tested on the cluster."""

import asyncio

import pytest

from drainer.kube import events
from drainer.kube.api import ApiError
from drainer.kube.events import Events, Subject
from drainer.telemetry import metrics
from tests.simulation.loop import VirtualLoop


class Script:
    """Fails each namespace's writes with its statuses in turn."""

    def __init__(self, **statuses: list[int]) -> None:
        self.statuses, self.stored, self.message = statuses, [], "no"

    def wall(self) -> float:
        return 0.0

    async def after_releases(self) -> None:
        pass

    async def request(self, _method: str, at: str, body: dict) -> None:
        await asyncio.sleep(0.01)
        if left := self.statuses.get(namespace := at.split("/")[-2]):
            raise ApiError(left.pop(0), self.message)
        self.stored.append(namespace)


def play(api: Script, namespaces: list[str]) -> tuple[list[bool], float]:
    """What each caller was told, and how many Events were dropped in the next minute."""

    async def scene() -> list[bool]:
        queue = Events(api, "test")
        calls = (queue.record(Subject("Pod", ns, "a", "1"), "Why", "", once=1) for ns in namespaces)
        answers = await asyncio.gather(*calls)
        await asyncio.sleep(60)
        return answers

    before, loop = metrics.EVENTS_DROPPED._value.get(), VirtualLoop()
    try:
        return loop.run_until_complete(scene()), metrics.EVENTS_DROPPED._value.get() - before
    finally:
        loop.close()


@pytest.mark.parametrize(
    ("statuses", "new", "stored", "dropped"),
    [([0, 429, 503, 500], True, 1, 0), ([409], False, 0, 0), ([0, 409], True, 0, 0), ([403], True, 0, 1)],
)
def test_only_a_failure_that_may_pass_is_tried_again(statuses, new, stored, dropped) -> None:
    api = Script(shop=statuses)
    assert play(api, ["shop"]) == ([new], dropped)
    assert len(api.stored) == stored


def test_what_a_terminating_namespace_refuses_is_counted_without_a_warning(caplog) -> None:
    api = Script(shop=[403])
    api.message = "unable to create new content in namespace shop because it is being terminated"
    assert play(api, ["shop"]) == ([True], 1)
    assert "WARNING" not in caplog.text


def test_one_namespace_that_keeps_failing_does_not_block_the_others() -> None:
    api = Script(broken=[500] * 40)
    play(api, ["broken"] * 8 + ["shop"])
    assert api.stored == ["shop", *["broken"] * 8]


def test_past_its_bound_the_queue_drops_and_counts(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(events, "_MOST_WAITING", 10)
    api = Script()
    assert play(api, ["shop"] * 25) == ([True] * 25, 15)
    assert len(api.stored) == 10
