"""What a dry run through the API server says about the webhooks."""

import asyncio
from contextlib import suppress

import pytest

from drainer.cli.doctor.admission import judge_reach
from drainer.controllers.reach import Reach
from drainer.core.reach import ARMING, PROBE, Cause, Registration, judge
from drainer.core.report import StatusReport
from drainer.tasks import Clock
from tests.simulation.loop import VirtualLoop


def registration(**changes):
    """`changes` are to the arming webhook's target."""
    target = {"service": {"namespace": "ops", "name": "drainer"}, "caBundle": "a"}
    hooks = [{"name": ARMING, "clientConfig": target | changes}, {"name": PROBE, "clientConfig": target}]
    return Registration.model_validate({"webhooks": hooks})


def only(name):
    return Registration.model_validate({"webhooks": [{"name": name}]})


def test_a_slow_answer_is_still_an_answer():
    assert judge(registration(), True, 5.0, 10250) is None


@pytest.mark.parametrize(
    ("found", "answered", "seconds", "cause", "says"),
    [
        (registration(), False, 2.01, Cause.DROPPED, "drops TCP 10250"),
        (registration(), False, 0.02, Cause.REJECTED, "certificate"),
        (None, False, 0.02, Cause.UNREGISTERED, "helm upgrade"),
        (only(PROBE), True, 0.02, Cause.UNREGISTERED, f"{ARMING} is not registered"),
        (only(ARMING), False, 0.02, Cause.UNTESTED, f"{PROBE} is not registered"),
        (registration(caBundle="b"), True, 0.02, Cause.UNREGISTERED, "caBundle"),
        (registration(service={"name": "other"}), True, 0.02, Cause.UNREGISTERED, "Service"),
    ],
)
def test_each_fault_gets_its_likely_cause(found, answered, seconds, cause, says):
    fault = judge(found, answered, seconds, 10250)
    assert fault.cause is cause
    assert says in str(fault)
    sent = StatusReport(leader="a", gaps=[], replicas=[], drains=[], webhooks=fault).model_dump_json(
        by_alias=True
    )
    finding = judge_reach(StatusReport.model_validate_json(sent).webhooks)
    assert finding.level == ("skipped" if cause is Cause.UNTESTED else "failure")


def test_the_dry_run_is_repeated_with_nothing_to_prompt_it(monkeypatch):
    loop, calls = VirtualLoop(), []

    async def probe(*_):
        calls.append(round(loop.time()))

    monkeypatch.setattr("drainer.controllers.reach.probe", probe)
    with suppress(TimeoutError):
        loop.run_until_complete(asyncio.wait_for(Reach(None, 10250, Clock(loop.time))._loop(), 70))
    loop.close()
    assert calls == [0, 30, 60]
