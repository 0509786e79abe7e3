"""One task for each pod that needs something: a drain, or the removal of a hold that led nowhere."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from drainer.controllers.outcomes import Outcomes
from drainer.controllers.world import World
from drainer.core import drain, names
from drainer.core.drain import Outcome, Release, Start, Terms, Wait
from drainer.core.holds import DELETION_FOLLOWS
from drainer.core.pod import Pod
from drainer.core.policy import Policy
from drainer.haproxy.order import Order
from drainer.haproxy.replicas import Replicas
from drainer.kube import pods
from drainer.kube.api import Api, ApiError
from drainer.kube.mirror import persistently
from drainer.kube.policies import Policies
from drainer.settings import Settings
from drainer.tasks import wait_until
from drainer.telemetry.traces import log_as

log = logging.getLogger(__name__)

# Past its own grace by this, a released pod's gate has plainly not heard.
_STOP_MARGIN = 5.0


@dataclass
class Drain:
    pod: Pod
    start: Start
    terms: Terms
    order: Order
    policy: Policy | None = None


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
        self._api, self._settings, self._world = api, settings, world
        self._replicas, self._policies, self._outcomes = replicas, policies, outcomes
        self._pods = world.pods
        self._tended: set[str] = set()
        self._tasks = asyncio.TaskGroup()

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
        until, changed = time.time() + seconds, asyncio.Event()
        with self._pods.waking(pod.uid, changed):
            while (now := self._pods.items.get(pod.uid)) and holds(now):
                if time.time() >= until:
                    return True
                changed.clear()
                await wait_until(changed, until)
        return False

    async def _drain(self, pod: Pod) -> None:
        active = await self._prepare(pod)
        release = self._verdict(active)
        if isinstance(release, Wait):
            release = await self._wait(active)
        # The outcome goes on record first. A leader that dies between the two leaves the finalizer,
        # and the next finds the record, so there is exactly one.
        await self._outcomes.ended(active.pod, active.terms, active.order, release)
        await persistently("release the pod")(pods.release, self._api, pod)
        await self._while(pod, lambda now: now.has_finalizer and now.hold == pod.hold, 5)
        if pod.arming and release.outcome is Outcome.DRAINED:
            expected = pod.arming.grace + _STOP_MARGIN
            spare = active.terms.deadline - time.time() > _STOP_MARGIN
            if spare and await self._while(pod, lambda now: bool(now.running), expected):
                await self._outcomes.outlived(pod, expected)

    async def _prepare(self, pod: Pod) -> Drain:
        start = drain.start_of(pod, time.time())
        terms = drain.terms_of(pod, start, self._settings.max_drain_timeout)
        if pod.host_ports is not None:  # its Services may name ports that it does not declare
            with suppress(TimeoutError):
                await asyncio.wait_for(self._world.slice_mirror.synced.wait(), terms.deadline - time.time())
        # A held pod is still an endpoint, so no ingress controller is going to withdraw it.
        head_start = min(self._settings.haproxy.head_start, (terms.deadline - terms.start) / 2)
        order = Order(
            pod.uid,
            self._world.endpoints.target(pod),
            terms.start,
            write_at=terms.start + (head_start if pod.arming else 0),
            close_at=terms.earliest if pod.arming else math.inf,
            foreign=lambda address: self._world.endpoints.belongs_to_another(address, pod),
        )
        return Drain(pod, start, terms, order)

    async def _wait(self, active: Drain) -> Release:
        self.active[active.pod.uid] = active
        aside = asyncio.create_task(self._aside(active))
        try:
            with self._pods.waking(active.pod.uid, active.order.changed):
                return await self._replicas.until_release(active.order, lambda: self._verdict(active))
        finally:
            del self.active[active.pod.uid]
            aside.cancel()
            await asyncio.wait([aside])

    async def _aside(self, active: Drain) -> None:
        """What a drain needs from the API server, where no slow answer can delay its deadline."""
        await self._outcomes.began(active.pod, active.terms)
        while True:
            with suppress(ApiError):
                policy = await self._policies.of(active.pod)
                if policy != active.policy:
                    active.policy = policy
                    active.order.changed.set()
            await asyncio.sleep(1)

    def _verdict(self, active: Drain) -> Release | Wait:
        pod, order = self._pods.items.get(active.pod.uid), active.order
        if pod is None or pod.hold != active.pod.hold:
            raise _Superseded
        if not pod.has_finalizer:
            return Release(Outcome.FORCED, "the finalizer was removed by hand")
        if pod.uid not in self.active and drain.found_stopped(pod):
            return Release(Outcome.TIMED_OUT, "no drainer was leading, so the gate opened by itself")
        if order.own and not pod.arming:
            return Release(Outcome.NOT_HELD, "a replica gets traffic until it terminates, and needs a gate")
        if pod.deletion_grace or not pod.terminating:  # the kubelet's last DELETE sets the grace to zero
            active.terms = drain.terms_of(pod, active.start, self._settings.max_drain_timeout, active.policy)
            order.close_at = active.terms.earliest if pod.arming else math.inf
        active.pod = pod
        return drain.decide(
            pod, active.terms, order.tracks.values(), self._replicas.gaps_for(order), time.time()
        )
