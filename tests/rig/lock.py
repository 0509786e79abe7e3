"""A reader/writer lock on the cluster, across processes."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from tests.rig.config import STATE


@contextmanager
def cluster_lock(exclusive: bool) -> Iterator[None]:
    with (STATE / "use.lock").open("w") as use:
        # A waiting writer holds the turnstile, so new readers queue behind it instead of starving it.
        with (STATE / "turnstile.lock").open("w") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(use, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
