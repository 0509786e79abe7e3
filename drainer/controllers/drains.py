"""One task for each pod that needs something: a drain, or the removal of a hold that led nowhere.

`core/drain.py` has the theory of operation.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from drainer.controllers.outcomes import Outcomes
from drainer.controllers.releases import Releases
from drainer.controllers.world import World
from drainer.core import drain, names
from drainer.core.drain import Outcome, Release, Start, Terms, Wait
from drainer.core.holds import DELETION_FOLLOWS
from drainer.core.pace import stretch
from drainer.core.pod import Pod
from drainer.core.policy import Policy, amend
from drainer.haproxy.order import Order
from drainer.haproxy.replicas import Replicas
from drainer.kube import pods
from drainer.kube.api import Api, ApiError
from drainer.kube.mirror import persistently
from drainer.kube.policies import Policies
from drainer.settings import Settings
from drainer.telemetry.traces import log_as

log = logging.getLogger(__name__)

# Past its own grace by this, a released pod's gate has plainly not heard.
_STOP_MARGIN = 5.0
# How long a release waits for its outcome's Event.
_RECORD_FIRST = 0.1


@dataclass
class Drain:
    pod: Pod
    start: Start  # by the wall clock, as the pod's timestamps are
    terms: Terms
    order: Order
    policy: Policy | None = None
    lead: float = 0.0  # of the drain's clock over the wall clock, when it began
    refusal: str = ""  # the latest, if its release has met one


class _Superseded(Exception):
    """The pod has left the watch, or carries a newer hold."""


def _abandoned(pod: Pod) -> bool:
    return pod.mark == names.HELD and not (pod.has_finalizer or pod.terminating)


class Drains:
    def __init__(
        self,
        api: Api,
        settings: Settings,
        world: World,
        replicas: Replicas,
        policies: Policies,
        outcomes: Outcomes,
    ) -> None:
        self.active: dict[str, Drain] = {}
        self.refused: dict[str, Drain] = {}  # over, but for a finalizer that cannot be removed
        self.unreleased = 0  # the active ones, and those whose release is being written
        self._api, self._settings, self._world = api, settings, world
        self._replicas, self._policies, self._outcomes = replicas, policies, outcomes
        self._pods, self._clock = world.pods, replicas.clock
        self._tended: set[str] = set()
        self._tasks = asyncio.TaskGroup()
        self._releases = Releases(api, self._pods, self._clock, self._tasks)

    async def run(self) -> None:
        async with self._tasks:
            with self._pods.listening(self._on_pod):
                await asyncio.Future()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and (drain.is_draining(new) or _abandoned(new)) and new.uid not in self._tended:
            self._tended.add(new.uid)
            self._tasks.create_task(self._tend(new.uid), context=contextvars.Context())
        elif old and old.has_finalizer and new is None and old.running:
            self._tasks.create_task(self._recover(old))

    async def _recover(self, old: Pod) -> None:
        """Someone may have removed the label, and with no watch on it the finalizer would stay for ever."""
        with suppress(ApiError):  # the census tries again
            pod = await pods.get(self._api, old.namespace, old.name, old.uid)
            if pod and pod.has_finalizer and pod.mark is None:
                await pods.rearm(self._api, pod)

    async def _tend(self, uid: str) -> None:
        try:
            while (pod := self._pods.items.get(uid)) and (drain.is_draining(pod) or _abandoned(pod)):
                log_as(pod)
                try:
                    await (self._unmark(pod) if _abandoned(pod) else self._drain(pod))
                except _Superseded:
                    pass
                except Exception:  # one strange pod must not stop every other drain
                    log.exception("fault while tending the pod")
                    await asyncio.sleep(1)
        finally:
            self._tended.remove(uid)

    async def _unmark(self, pod: Pod) -> None:
        if await self._while(pod, lambda now: _abandoned(now) and now.hold == pod.hold, DELETION_FOLLOWS):
            log.info("the deletion did not follow its hold, so the pod returns to service")
            latest = self._pods.items[pod.uid]
            await persistently("unmark the pod")(pods.forget, self._api, latest, if_unchanged=True)
            await self._while(pod, lambda now: now == latest, 5)

    async def _while(self, pod: Pod, holds: Callable[[Pod], bool], seconds: float) -> bool:
        """Wait while the pod is there and this holds of it. True if it still does after `seconds`."""
        until, changed = self._clock.now() + seconds, asyncio.Event()
        with self._pods.waking(pod.uid, changed):
            while (now := self._pods.items.get(pod.uid)) and holds(now):
                if self._clock.now() >= until:
                    return True
                changed.clear()
                await self._clock.wait_until(changed, until)
        return False

    async def _drain(self, pod: Pod) -> None:
        release, deadline = await self._hold(await self._prepare(pod))
        await self._while(pod, lambda now: now.has_finalizer and drain.is_same_drain(pod, now), 5)
        if pod.arming and release.outcome is Outcome.DRAINED:
            expected = pod.arming.grace + _STOP_MARGIN
            spare = deadline - self._clock.now() > _STOP_MARGIN
            if spare and await self._while(pod, lambda now: bool(now.running), expected):
                await self._outcomes.outlived(pod, expected)

    async def _hold(self, active: Drain) -> tuple[Release, float]:
        """Also returns the deadline. Nothing else of the drain is kept while its pod stops."""
        self.unreleased += 1
        try:
            release, trial = self._verdict(active), self._releases.foresee(active.pod)
            if isinstance(release, Wait):
                release = await self._wait(active)
            elif not trial.done():
                await asyncio.wait([trial], timeout=_RECORD_FIRST)
            await self._end(active, release, doubtful=trial.done() and trial.result())
        finally:
            self.unreleased -= 1
        return release, active.terms.deadline

    async def _end(self, active: Drain, release: Release, *, doubtful: bool) -> None:
        """The outcome goes on record first, so that a leader that dies between the two leaves exactly one.

        But no pod waits long for an Event, and none is said to be released if a refusal is foreseen.
        """
        pod = active.pod

        def on_refusal(said: str) -> None:
            if not active.refusal:
                tasks.create_task(self._outcomes.refused(pod, said))
            active.refusal, self.refused[pod.uid] = said, active

        async with asyncio.TaskGroup() as tasks:
            if not doubtful:
                ended = self._outcomes.ended(pod, active.terms, active.order, release)
                await asyncio.wait([tasks.create_task(ended)], timeout=_RECORD_FIRST)
            try:
                await self._releases.release(pod, on_refusal)
            finally:
                self.refused.pop(pod.uid, None)
            if doubtful:
                await self._outcomes.ended(pod, active.terms, active.order, release)

    async def _prepare(self, pod: Pod) -> Drain:
        endpoints, lead = self._world.endpoints, self._clock.lead()
        start = drain.start_of(pod, self._clock.wall())
        terms = drain.terms_of(pod, start, self._settings.max_drain_timeout).moved(lead)
        if pod.host_ports is not None:  # its Services may name ports that it does not declare
            with suppress(TimeoutError):
                async with asyncio.timeout(terms.deadline - self._clock.now()):
                    await self._world.slice_mirror.synced.wait()
        order = Order(
            pod.uid,
            endpoints.target(pod),
            terms.start,
            foreign=lambda address: endpoints.belongs_to_another(address, pod),
            namespace=pod.namespace,
            **drain.schedule(pod, terms, self._settings.haproxy.head_start)._asdict(),
        )
        return Drain(pod, start, terms, order, lead=lead)

    async def _wait(self, active: Drain) -> Release:
        """What needs the API server runs beside the drain, where no slow answer can delay its deadline."""
        self.active[active.pod.uid] = active
        began = self._outcomes.began(active.pod, active.terms)
        beside = [asyncio.create_task(work) for work in (began, self._follow_policy(active))]
        try:
            with self._pods.waking(active.pod.uid, active.order.changed):
                return await self._replicas.until_release(active.order, lambda: self._verdict(active))
        finally:
            del self.active[active.pod.uid]
            for task in beside:
                task.cancel()
            await asyncio.wait(beside)

    async def _follow_policy(self, active: Drain) -> None:
        """Once the pod's workload has gone, only the pod's own annotations can change its drain."""
        orphaned = False
        while True:
            policy = active.policy
            if not orphaned:
                with suppress(ApiError):
                    policy, orphaned = await self._policies.look_up(active.pod)
            if orphaned:
                known = active.policy or drain.recorded_policy(active.pod)
                policy = amend(known, active.pod.annotations or {}, self._settings.max_drain_timeout)
            if policy != active.policy:
                active.policy = policy
                active.order.changed.set()
            await asyncio.sleep(stretch(len(self.active)))

    def _verdict(self, active: Drain) -> Release | Wait:
        pod, order = self._pods.items.get(active.pod.uid), active.order
        if pod is None or not drain.is_same_drain(active.pod, pod):
            raise _Superseded
        active.pod = pod
        if not drain.keeps_terms(pod):
            terms = drain.terms_of(pod, active.start, self._settings.max_drain_timeout, active.policy)
            active.terms = terms.moved(active.lead)
        timing = drain.schedule(pod, active.terms, self._settings.haproxy.head_start, active.policy)
        order.write_at, order.close_at, order.deadline, order.stream_after = timing
        gaps = self._replicas.gaps_for(order)
        return drain.verdict(
            pod, active.terms, order, gaps, self._clock.now(), watched=pod.uid in self.active
        )
