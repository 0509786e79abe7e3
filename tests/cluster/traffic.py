"""Keeps tests that count failed requests from blaming drainer for a busy machine, or for a reload."""

import contextlib

from tests.rig.app import App
from tests.rig.load import Load
from tests.rig.shell import wait_for

# A pod that starves fails its probes, and leaves its backend with no server.
STEADY = {"resources": {"requests": {"cpu": "50m"}}, "readinessProbe": {"failureThreshold": 10}}


def lost(app: App, *loads: Load) -> list:
    """The failures of kept-alive clients, and the requests that the app took but never answered.

    A reload closes idle connections, and a request may cross that on the wire. It reaches no pod and is
    left out. A pod that dies looks the same to a kept-alive client, but has the request on record.
    """
    failures = [f for load in loads for f in load.result.failures if f.error != "connection closed"]

    def unanswered() -> list:
        return app.collector.reports("request")[len(app.collector.reports("response")) :]

    with contextlib.suppress(TimeoutError):  # a client can have its response before the app's report is in
        wait_for(lambda: not unanswered(), timeout=5)
    return failures + unanswered()
