"""Container images from local files, with no registry or daemon, cached by content."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tests.rig import config
from tests.rig.shell import run

STORE = config.CACHE / "layers"


@dataclass(frozen=True)
class Layer:
    tar: Path
    digest: str


@dataclass(frozen=True)
class Image:
    repository: str
    layers: list[Layer]
    settings: dict
    fixed_tag: str = ""

    @property
    def reference(self) -> str:
        return f"{self.repository}:{self.fixed_tag or 'c' + fingerprint(self._config())}"

    def _config(self) -> str:
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{layer.digest}" for layer in self.layers]}
        return json.dumps(
            {"architecture": architecture, "os": "linux", "config": self.settings, "rootfs": rootfs}
        )

    def save(self, target: Path) -> None:
        """Write the image as `docker save` would."""
        names = [f"{layer.digest}.tar" for layer in self.layers]
        manifest = [{"Config": "config.json", "RepoTags": [self.reference], "Layers": names}]
        with tarfile.open(target, "w") as tar:
            for name, text in (("config.json", self._config()), ("manifest.json", json.dumps(manifest))):
                entry = tarfile.TarInfo(name)
                entry.size = len(text)
                tar.addfile(entry, io.BytesIO(text.encode()))
            for name, layer in zip(names, self.layers, strict=True):
                tar.add(layer.tar, name)


def fingerprint(*inputs: str | Path) -> str:
    """A short hash of strings, and of the contents of files and folders."""
    digest = hashlib.sha256()
    for item in inputs:
        if isinstance(item, str):
            digest.update(item.encode())
            continue
        for file in sorted(item.rglob("*")) if item.is_dir() else [item]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(str(file.relative_to(item)).encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def layer(name: str, inputs: Iterable[str | Path], fill: Callable[[Path], None]) -> Layer:
    """The layer that `fill` makes in an empty root. It is only called when `inputs` are new."""
    STORE.mkdir(parents=True, exist_ok=True)
    tar = STORE / f"{name}-{fingerprint(*inputs)}.tar"
    stamp = tar.with_suffix(".sha256")
    if not stamp.exists():
        with tempfile.TemporaryDirectory(dir=STORE) as work:
            root, draft = Path(work, "root"), Path(work, "layer.tar")
            root.mkdir()
            fill(root)
            with tarfile.open(draft, "w") as archive:
                for entry in sorted(root.iterdir()):
                    archive.add(entry, entry.name, filter=_normalise)
            with draft.open("rb") as content:
                Path(work, "stamp").write_text(hashlib.file_digest(content, "sha256").hexdigest())
            draft.replace(tar)
            Path(work, "stamp").replace(stamp)
    return Layer(tar, stamp.read_text())


def _normalise(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    # Whatever the umask was, pods that are not root must be able to read it.
    entry.mode |= 0o555 if entry.mode & 0o100 else 0o444
    return entry


def put(root: Path, source: str | Path, target: str) -> None:
    destination = root / target.lstrip("/")
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def put_libraries(root: Path, binaries: Iterable[str | Path]) -> None:
    """Copy the shared libraries that `binaries` need, and their loader."""
    listing = run("ldd", *binaries, check=False).stdout
    for name, path in set(re.findall(r"^\t(?:(\S+) => )?(/\S+) \(0x", listing, re.MULTILINE)):
        if not Path(path).resolve().is_relative_to(root.resolve()):
            put(root, path, f"/usr/lib/{name}" if name and not os.path.isabs(name) else name or path)
