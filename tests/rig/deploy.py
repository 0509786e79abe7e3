"""Brings the default fleets and drainer in the cluster up to date. Runs inside it."""

import json
import sys

from tests.rig import config
from tests.rig.cluster import IMAGES_FILE, Cluster
from tests.rig.config import RigError, say
from tests.rig.fleet import default_fleets
from tests.rig.layers import fingerprint
from tests.rig.lock import cluster_lock
from tests.rig.release import NAMESPACE, Drainer

DEPLOYED = config.STATE / "deployed"


def deploy(images: dict[str, str], force: bool) -> None:
    wanted = fingerprint(json.dumps(images), config.CHART, config.REPO / "tests/rig/fleet.py")
    if not force and DEPLOYED.exists() and DEPLOYED.read_text() == wanted:
        return
    say("deploying, once no test is using the cluster")
    cluster = Cluster()
    with cluster_lock(exclusive=True):
        DEPLOYED.unlink(missing_ok=True)
        IMAGES_FILE.write_text(json.dumps(images))
        fleets = [fleet.deploy(wait=False) for fleet in default_fleets(cluster)]
        drainer = Drainer(cluster)
        try:
            if "drainer" in images:
                drainer.install(wait=False)
                drainer.wait_ready(timeout=75)
            for fleet in fleets:
                fleet.wait_rolled_out(timeout=60)
        except TimeoutError as error:
            namespaces = "\n".join(map(cluster.describe, [*(fleet.ns for fleet in fleets), NAMESPACE]))
            raise RigError(f"{error}\n{namespaces}\n{drainer.logs()[-6000:]}") from None
        DEPLOYED.write_text(wanted)


if __name__ == "__main__":
    try:
        deploy(json.loads(sys.argv[1]), force="--force" in sys.argv)
    except RigError as error:
        sys.exit(f"dev: {error}")
