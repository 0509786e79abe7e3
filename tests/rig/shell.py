"""Running programs and waiting for conditions, with failures that explain themselves."""

import subprocess
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tests.rig.config import RigError

T = TypeVar("T")


def run(
    *args: object, check: bool = True, timeout: float = 300, **options: Any
) -> subprocess.CompletedProcess[str]:
    command = [str(arg) for arg in args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    if check and done.returncode:
        raise RigError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def wait_for(
    check: Callable[[], T | None],
    what: str = "a condition",
    timeout: float = 60,
    interval: float = 0.1,
    ignore: tuple[type[Exception], ...] = (),
) -> T:
    """Return the first truthy result of `check`, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := check():
                return last
        except ignore as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {last!r}")
        time.sleep(interval)
