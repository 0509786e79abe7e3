"""A watch's bookmarks move its version on, and never cost a new list."""

from types import SimpleNamespace

from drainer.kube import pods

# As Kubernetes 1.34 sends it.
BOOKMARK = (
    b'{"type":"BOOKMARK","object":{"kind":"Pod","apiVersion":"v1","metadata":{"resourceVersion":"68264"},'
    b'"spec":{"containers":null},"status":{}}}'
)


async def test_a_pod_watch_resumes_from_its_bookmark():
    versions = []

    async def watch(at, query, metadata_only):
        versions.append(query["resourceVersion"])
        yield BOOKMARK

    mirror = pods.mirror(SimpleNamespace(watch=watch), None)
    mirror._version = "1"
    await mirror._follow()
    await mirror._follow()
    assert versions == ["1", "68264"]
    assert not mirror.items
