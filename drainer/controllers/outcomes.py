"""Tells the operator about each drain: Events, metrics and spans."""

import time

from drainer.core import names
from drainer.core.drain import Outcome, Release, Terms, drain_id, trace_id
from drainer.core.duration import format_duration
from drainer.core.pod import Pod
from drainer.core.track import count
from drainer.haproxy.order import Order
from drainer.kube.events import Events, Subject
from drainer.telemetry import metrics
from drainer.telemetry.traces import Traces


class Outcomes:
    def __init__(self, events: Events, traces: Traces) -> None:
        self._events, self._traces = events, traces

    async def began(self, pod: Pod, terms: Terms) -> None:
        now = time.time()
        timeout = format_duration(round(terms.deadline - terms.start, 1))
        first = await self._events.record(
            Subject.of(pod),
            names.DRAIN_STARTED,
            f"Waiting up to {timeout} for every HAProxy replica to drain this pod (trace {trace_id(pod)})",
            once=(drain_id(pod), "start"),
        )
        self._traces.span(pod, "started" if first else "resumed by a new leader", now, time.time())

    async def ended(self, pod: Pod, terms: Terms, order: Order, release: Release) -> None:
        now = time.time()
        took = f"{now - terms.start:.1f}s"
        timed_out = release.outcome is Outcome.TIMED_OUT
        if release.outcome is Outcome.DRAINED:
            reason, message = names.DRAINED, f"Clear on {count(len(order.tracks), 'replica')} after {took}"
        elif timed_out:
            reason, message = (
                names.DRAIN_TIMED_OUT,
                f"Released at the deadline; was waiting for {release.detail}",
            )
        else:
            reason, message = names.DRAIN_SKIPPED, f"Released without a drain: {release.detail}"
        once = (drain_id(pod), "outcome")
        if not await self._events.record(Subject.of(pod), reason, message, once=once, warning=timed_out):
            return
        cut = sum(track.sessions or 0 for track in order.tracks.values())
        metrics.DRAINS.labels(release.outcome).inc()
        metrics.DRAIN_SECONDS.observe(max(now - terms.start, 0))
        metrics.SESSIONS_CUT.inc(cut)
        self._trace(pod, terms, order, now, timed_out)
        attributes: dict[str, str | float] = {
            "k8s.node.name": pod.node,
            "drainer.outcome": release.outcome.value,
            "drainer.detail": message,
            "drainer.armed": pod.arming is not None,
            "drainer.timeout_seconds": round(terms.deadline - terms.start, 3),
            "drainer.sessions_cut": cut,
        }
        error = release.detail if timed_out else ""
        self._traces.span(pod, f"drain {pod}", terms.start, now, attributes, error=error, root=True)

    async def outlived(self, pod: Pod, seconds: float) -> None:
        metrics.STOPS_DELAYED.inc()
        await self._events.record(
            Subject.of(pod),
            names.STOP_DELAYED,
            f"Still running {seconds:.0f}s after its release. Either the app ignores SIGTERM, or the gate "
            "cannot reach drainer and is waiting out drainTimeout: run `drainer doctor`",
            once="outlived",
            warning=True,
        )

    def _trace(self, pod: Pod, terms: Terms, order: Order, now: float, timed_out: bool) -> None:
        spans = [(track, track.clear_since or now, timed_out) for track in order.tracks.values()]
        spans += [(track, track.clear_since or track.notes[-1][0], False) for track in order.departed]
        for track, end, blamed in spans:
            attributes: dict[str, str | int] = {"drainer.replica": track.replica}
            if track.sessions is not None:
                attributes["drainer.sessions"] = track.sessions
            error = track.waiting_for if blamed else ""
            name = f"replica {track.replica}"
            self._traces.span(pod, name, terms.start, end, attributes, notes=track.notes, error=error)
