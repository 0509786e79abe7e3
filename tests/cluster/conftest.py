"""Fixtures for tests that run inside the cluster. Several pytest processes may share it."""

import contextlib
import re
import secrets
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.rig import config
from tests.rig.app import App
from tests.rig.cluster import TEST_NAMESPACE_LABEL, Cluster
from tests.rig.fleet import Fleet, default_fleets
from tests.rig.lock import cluster_lock
from tests.rig.release import Drainer

NAMESPACES = pytest.StashKey[list[str]]()


def is_alone(item: pytest.Item) -> bool:
    return item.get_closest_marker("alone") is not None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # Here rather than in a fixture, so that the wait comes before pytest-timeout starts its clock.
    if not config.inside_cluster() or not item.path.is_relative_to(Path(__file__).parent):
        return (yield)
    with cluster_lock(exclusive=is_alone(item)):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when != "teardown" and config.inside_cluster():
        # The test may have failed because the cluster is down, and its own error matters more.
        with contextlib.suppress(Exception):
            report.sections.extend(diagnosis(item))
    return report


def diagnosis(item: pytest.Item) -> Iterator[tuple[str, str]]:
    if config.CRASH_LOG.exists():
        yield f"crashes in the cluster itself; see {config.LOGS}", config.CRASH_LOG.read_text()
    cluster = Cluster()
    namespaces = item.stash.get(NAMESPACES, [])
    for namespace in namespaces:
        yield f"namespace {namespace}", cluster.describe(namespace)
    drainer = Drainer(cluster)
    for pod in drainer.pods():
        # Lines about the namespaces of other tests are noise.
        lines = [
            line
            for line in drainer.logs(pod).splitlines()
            if any(namespace in line for namespace in namespaces) or not re.search(r"\bt-[0-9a-f]{6}", line)
        ]
        yield f"log of {pod['metadata']['name']}", "\n".join(lines[-60:])


@pytest.fixture(scope="session")
def cluster() -> Cluster:
    if not config.inside_cluster():
        pytest.skip("needs the cluster: run ./dev test as root")
    return Cluster()


@pytest.fixture(autouse=True)
def restore_defaults(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[None]:
    """After an `alone` test, put back whatever it changed in the default fleets and in drainer."""
    if not is_alone(request.node):
        yield
        return
    drainer, fleets = Drainer(cluster), default_fleets(cluster)
    installed, revision = drainer.installed(), drainer.revision()
    yield
    for fleet in fleets:
        fleet.restore()
    if installed:
        drainer.restore(changed=drainer.revision() != revision)
    for fleet in fleets:
        fleet.wait_rolled_out()


@pytest.fixture
def make_namespace(
    request: pytest.FixtureRequest, cluster: Cluster, restore_defaults: None
) -> Iterator[Callable[..., str]]:
    names = request.node.stash.setdefault(NAMESPACES, [])

    def make(labels: dict[str, str] | None = None, annotations: dict[str, str] | None = None) -> str:
        names.append(f"t-{secrets.token_hex(3)}")
        return cluster.create_namespace(
            names[-1], {TEST_NAMESPACE_LABEL: "true", **(labels or {})}, annotations
        )

    yield make
    for name in names:
        cluster.discard_namespace(name)


@pytest.fixture
def ns(make_namespace: Callable[..., str]) -> str:
    return make_namespace()


@pytest.fixture
def drainer(cluster: Cluster) -> Drainer:
    return Drainer(cluster)


@pytest.fixture
def fleets(cluster: Cluster) -> list[Fleet]:
    return default_fleets(cluster)


@pytest.fixture
def fleet(fleets: list[Fleet]) -> Fleet:
    """Three replicas in the haproxytech dialect."""
    return fleets[0]


@pytest.fixture
def jm_fleet(fleets: list[Fleet]) -> Fleet:
    """One replica in the haproxy-ingress dialect."""
    return fleets[1]


@pytest.fixture(params=[0, 1], ids=["haproxytech", "haproxy-ingress"])
def each_fleet(request: pytest.FixtureRequest, fleets: list[Fleet]) -> Fleet:
    return fleets[request.param]


@pytest.fixture
def make_app(cluster: Cluster, ns: str, fleets: list[Fleet]) -> Iterator[Callable[..., App]]:
    apps: list[App] = []

    def make(name: str = "app", **where: Any) -> App:
        apps.append(App(cluster, name=name, **{"ns": ns, "fleets": fleets} | where))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app: Callable[..., App]) -> App:
    """Not yet deployed: call its deploy()."""
    return make_app()
