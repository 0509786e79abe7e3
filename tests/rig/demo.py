"""Rolls a Deployment under load without drainer, with `preStop: sleep 15` and with drainer."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import webbrowser
from collections.abc import Iterator

from tests.rig import config, lifecycle, rollout
from tests.rig.cluster import Cluster
from tests.rig.config import RigError
from tests.rig.figures import progress
from tests.rig.jaeger import Jaeger
from tests.rig.lock import cluster_lock
from tests.rig.relay import relay
from tests.rig.release import Drainer

UI_SOCKET = config.STATE / "jaeger-ui.sock"
UI_PORT = 16686
URL_ENV = "DRAINER_RIG_JAEGER_URL"


def compare(cluster: Cluster) -> bool:
    """True if no request failed with drainer."""
    progress(f"Three rollouts. Each has {rollout.SCENARIO}.")
    protections = (rollout.UNPROTECTED, rollout.SLEEP_15, rollout.DRAINER)
    results = [rollout.measure(cluster, protection) for protection in protections]
    print(f"\n{rollout.side_by_side(results)}\n", flush=True)
    return not results[-1].failed


@contextlib.contextmanager
def tracing(cluster: Cluster) -> Iterator[None]:
    """drainer sends its traces to a Jaeger, whose UI answers at UI_SOCKET."""
    progress("Starting Jaeger, and pointing drainer at it.")
    drainer = Drainer(cluster)
    UI_SOCKET.unlink(missing_ok=True)
    with Jaeger() as jaeger, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(UI_SOCKET))
        try:
            drainer.install(jaeger.values)
            with relay(listener, jaeger.ui_address):
                yield
        finally:
            UI_SOCKET.unlink()
            progress("Turning drainer's tracing off again.")
            drainer.install()


def with_browser(args: list[str]) -> int:
    """Runs outside the cluster: runs the demo inside it, and brings Jaeger's UI to this loopback."""
    try:
        listener = socket.create_server(("127.0.0.1", UI_PORT))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/search?service=drainer"
    command = lifecycle.enter(sys.executable, "-m", "tests.rig.demo", *args)
    env = lifecycle.environment() | {URL_ENV: url}
    # Without a display, webbrowser would give this terminal to a text browser.
    has_browser = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    with (
        relay(listener, UI_SOCKET),
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo,
    ):
        try:
            for line in demo.stdout:
                print(line, end="", flush=True)
                if url in line and has_browser:
                    webbrowser.open(url)
        except KeyboardInterrupt:
            # Ctrl-C reaches the demo too. Its output ends once it has put drainer back.
            with contextlib.suppress(subprocess.TimeoutExpired):
                demo.communicate(timeout=120)
            demo.kill()
            raise
    return demo.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__, allow_abbrev=False)
    parser.add_argument("--jaeger", action="store_true", help="show the traces in Jaeger, until Ctrl-C")
    jaeger = parser.parse_args().jaeger
    cluster = Cluster()
    with cluster_lock(exclusive=jaeger), tracing(cluster) if jaeger else contextlib.nullcontext():
        passed = compare(cluster)
        if jaeger:
            where = os.environ.get(URL_ENV, f"the unix socket {UI_SOCKET}")
            print(f"Jaeger has one trace for each drain, at {where} until Ctrl-C.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (RigError, TimeoutError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
