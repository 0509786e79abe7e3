"""When each pod of a namespace was seen to change, on a watch. Times are wall-clock, as time.time()."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time

from drainer.core.names import FINALIZER
from tests.rig import config
from tests.rig.kube import Kube, Object, is_ready, is_terminating, name_of, path_of


class Timeline:
    """Each dict holds, by pod name, the first time that this was seen. Use it as a context manager."""

    def __init__(self, kube: Kube, ns: str) -> None:
        self.ready: dict[str, float] = {}
        self.terminating: dict[str, float] = {}
        self.released: dict[str, float] = {}  # terminating, and without drainer's finalizer
        self.gone: dict[str, float] = {}
        self.unarmed: set[str] = set()  # created without the finalizer
        path = path_of("pod", ns=ns)
        version = kube.request("GET", path)["metadata"]["resourceVersion"]
        context = ssl.create_default_context(cafile=config.CA_FILE)
        self._api = http.client.HTTPSConnection(config.NODE_IP, config.API_PORT, context=context)
        headers = {"Authorization": f"Bearer {config.ADMIN_TOKEN}"}
        self._api.request("GET", f"{path}?watch=1&resourceVersion={version}", headers=headers)
        self._thread = threading.Thread(target=self._follow, args=(self._api.getresponse(),), daemon=True)
        self._thread.start()

    def _follow(self, lines: http.client.HTTPResponse) -> None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            for event in map(json.loads, lines):
                if event["type"] == "ERROR":
                    return
                self._note(event["type"], event["object"], time.time())

    def _note(self, change: str, pod: Object, now: float) -> None:
        name, held = name_of(pod), FINALIZER in pod["metadata"].get("finalizers", [])
        if change == "ADDED" and not held:
            self.unarmed.add(name)
        if is_ready(pod):
            self.ready.setdefault(name, now)
        if is_terminating(pod) or change == "DELETED":
            self.terminating.setdefault(name, now)
            if not held or change == "DELETED":
                self.released.setdefault(name, now)
        if change == "DELETED":
            self.gone[name] = now

    def __enter__(self) -> "Timeline":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError, AttributeError):  # the server may have hung up first
            self._api.sock.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._api.close()
