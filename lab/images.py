"""Build the project's images from their real Containerfiles, and load them into the node."""

import hashlib
import json
import os
import resource
import shlex
import shutil
import ssl
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import node, programs, recipe
from lab.host import CACHE, CHECKOUT, RUN, LabError, lock, run, say

STORE = CACHE / "images"
LAYOUT = STORE / "layout"
UNUSED_ROOTFS_SECONDS = 3600
PIP_SETTINGS = ("index-url", "trusted-host", "proxy", "default-timeout")


@dataclass(frozen=True)
class Image:
    name: str
    containerfile: Path
    """Its base must come from `ARG BASE`: the lab pulls nothing, and passes a Debian tree."""
    context: Path
    base: "Image | None" = None
    """In place of the Debian tree."""

    def build(self) -> str:
        """Build the image unless its files are unchanged. The tag is a hash of them."""
        tag = f"localhost/{self.name}:{self._hash()}"
        base = self.base and self.base.build()
        with lock("images"):
            if not _marker(tag).exists():
                say(f"building {tag}")
                with tempfile.TemporaryDirectory() as scratch:
                    _buildah(
                        "build",
                        "--isolation=chroot",
                        "--layers",
                        "--pull=never",
                        *_own_limits(),
                        f"--build-arg=BASE={base or _base()}",
                        *_pip_mounts(Path(scratch)),
                        f"--file={self.containerfile}",
                        f"--tag={tag}",
                        self.context,
                    )
                _marker(tag).touch()
        return tag

    def load(self) -> str:
        """Build the image and make it available to pods. Returns its name for a pod spec."""
        return _load(self.build())

    def rootfs(self) -> Path:
        """The image's files, unpacked. They are shared, so change none."""
        tag = self.build()
        folder = STORE / "rootfs" / _marker(tag).name
        with lock("images"):
            if not folder.exists():
                for old in folder.parent.glob("*"):  # each edit of a script leaves one behind
                    if time.time() - old.stat().st_mtime > UNUSED_ROOTFS_SECONDS:
                        shutil.rmtree(old)
                draft = folder.with_name("draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
                copy = 'c=$("$@" from "$TAG"); cp -a "$("$@" mount "$c")/." "$TO"; "$@" rm "$c"'
                variables = {**os.environ, "TAG": tag, "TO": str(draft)}
                run(*recipe.sealed(), "sh", "-ec", copy, "sh", *_program(), env=variables)
                draft.chmod(0o755)
                draft.rename(folder)
            os.utime(folder)
        return folder

    def _hash(self) -> str:
        if not self.containerfile.exists():
            raise LabError(f"cannot build the {self.name} image: {self.containerfile} is missing")
        base = self.base._hash() if self.base else repr(recipe.BASE)
        digest = hashlib.sha256(base.encode() + self.containerfile.read_bytes())
        for file in sources(self.containerfile.read_text(), self.context):
            digest.update(f"{file.relative_to(self.context)} {file.stat().st_mode}".encode())
            digest.update(file.read_bytes())
        return digest.hexdigest()[:12]


PILOT = Image("pilot", CHECKOUT / "images/pilot/Containerfile", CHECKOUT / "images/pilot")
PROVISIONER = Image("provisioner", CHECKOUT / "images/provisioner/Containerfile", CHECKOUT)


def sources(containerfile: str, context: Path) -> list[Path]:
    """The files that a Containerfile's COPY lines take from its context, caches left out."""
    found: set[Path] = set()
    for line in containerfile.replace("\\\n", " ").splitlines():
        instruction, *words = line.split() or [""]
        if instruction.upper() in ("COPY", "ADD") and "--from=" not in line:
            for word in (word for word in words[:-1] if not word.startswith("--")):
                for match in [context] if Path(word) == Path() else context.glob(word.rstrip("/")):
                    found.add(match)
                    for folder, folders, files in os.walk(match):
                        folders[:] = [f for f in folders if not f.startswith((".", "__pycache__"))]
                        found.update(Path(folder, file) for file in files)
    return sorted(path for path in found if path.is_file())


def unpack_for_guest(root: Path) -> None:
    """Make a data folder for containerd that has the pause and pilot images.

    An emulated CPU would need many minutes to check and unpack their layers.
    """
    tags = (_build_pause(), PILOT.build())
    with tempfile.TemporaryDirectory() as scratch:
        settings, archive = Path(scratch, "settings"), Path(scratch, "archive")
        settings.write_text(
            f'version = 2\nroot = "{root}"\n'
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        )
        server = shlex.join([*programs.command("containerd"), f"--config={settings}"])
        client = shlex.join([*programs.command("ctr"), "--namespace=k8s.io"])
        script = (
            "mount -t tmpfs tmpfs /run; "  # apart from any containerd of the host's
            f"{server} & until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep .1; done; "
            f"{client} images import {archive}; kill $!; wait"
        )
        for tag in tags:
            with lock("images"):
                _write_archive(tag, archive, present=[])
            run(*recipe.sealed(), "sh", "-ec", script)


def load_pause() -> None:
    _load(_build_pause())


def _build_pause() -> str:
    """The image that holds a pod's namespaces open. With busybox in it, it suits test pods too."""
    with lock("images"):
        if not _marker(node.PAUSE_IMAGE).exists():
            container = _buildah("from", "scratch").strip()
            with tempfile.TemporaryDirectory() as scratch:
                programs = Path(scratch)
                busybox = shutil.copy(recipe.NODE.path() / "usr/bin/busybox", programs)
                for applet in set(run(busybox, "--list").split()) - {"busybox"}:
                    (programs / applet).symlink_to("busybox")
                _buildah("copy", container, programs, "/bin")
            _buildah("config", "--env=PATH=/bin", '--cmd=["/bin/sleep", "2147483647"]', container)
            _buildah("commit", "--rm", container, node.PAUSE_IMAGE)
            _marker(node.PAUSE_IMAGE).touch()
    return node.PAUSE_IMAGE


def _export(tag: str) -> Path:
    """Write a built image's layers to the OCI layout, once. Returns the image's index file."""
    index = LAYOUT / f"{_marker(tag).name}.json"
    if not index.exists():
        (LAYOUT / "index.json").unlink(missing_ok=True)
        container = _buildah("from", tag).strip()  # `push` would compress every layer anew
        _buildah("commit", "--rm", "--disable-compression", container, f"oci:{LAYOUT}:{tag}")
        (LAYOUT / "index.json").rename(index)
    return index


def _write_archive(tag: str, archive: Path, present: list[str]) -> None:
    """Write the image for `ctr images import`, without the layers whose digests are `present`."""
    index = _export(tag)
    manifest = json.loads(index.read_text())["manifests"][0]
    parts = json.loads((LAYOUT / _blob(manifest["digest"])).read_text())
    layers = [part for part in parts["layers"] if part["digest"] not in present]
    blobs = [_blob(part["digest"]) for part in (manifest, parts["config"], *layers)]
    with tarfile.open(archive, "w") as tar:
        tar.add(index, "index.json")
        for name in ("oci-layout", *blobs):
            tar.add(LAYOUT / name, name)


def _load(tag: str) -> str:
    loaded = RUN / "images" / _marker(tag).name
    with lock("images"):
        if not loaded.exists():
            loaded.parent.mkdir(exist_ok=True)
            archive = loaded.with_name("archive.tar")
            # After a change to a script, only that script's layer is copied.
            present = node.run("ctr", "-n", "k8s.io", "content", "list", "--quiet").split()
            _write_archive(tag, archive, present)
            node.run("ctr", "-n", "k8s.io", "images", "import", archive)
            archive.unlink()
            loaded.touch()
    return tag


def _base() -> str:
    tree = recipe.BASE.path()
    tag = f"localhost/debian:{tree.name}"
    if not _marker(tag).exists():
        container = _buildah("from", "scratch").strip()
        _buildah("copy", container, tree, "/")
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        _buildah("config", f"--env=PATH={path}", container)
        _buildah("commit", "--rm", container, tag)
        _marker(tag).touch()
    return tag


def _own_limits() -> list[str]:
    """By default buildah raises these, which even root may not be allowed to do."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    return ["--ulimit={}={}:{}".format(name, *resource.getrlimit(n)) for name, n in limits.items()]


def _pip_mounts(scratch: Path) -> list[str]:
    """Lend a build the host's package index and trusted CAs. Neither stays in the image."""
    lines = ["[global]"]
    bundle = ssl.get_default_verify_paths().cafile
    for line in run(sys.executable, "-m", "pip", "config", "list", check=False).splitlines():
        key, _, value = line.partition("=")
        name, value = key.rpartition(".")[2], value.strip("'")
        if name == "cert":
            bundle = value
        elif name in PIP_SETTINGS:
            lines.append(f"{name} = {value}")
    mounts = [f"--volume={scratch}/pip.conf:/root/.config/pip/pip.conf:ro"]
    if bundle:
        lines.append("cert = /etc/host-ca.crt")
        mounts.append(f"--volume={bundle}:/etc/host-ca.crt:ro")
    (scratch / "pip.conf").write_text("\n".join(lines) + "\n")
    return mounts


def push(tree: Path, settings: Sequence[str], names: Sequence[str], certificates: Path) -> None:
    """Make an image of a folder, with these options of `buildah config`, and push it under each name.

    Call it in the lab's network. It has a store of its own, so it waits for no build.
    """
    with tempfile.TemporaryDirectory() as store:
        buildah = _program(Path(store), "vfs")
        container = run(*buildah, "from", _policy(), "scratch").strip()
        run(*buildah, "copy", container, tree, "/")
        run(*buildah, "config", *settings, container)
        run(*buildah, "commit", _policy(), container, "made")
        for name in names:
            run(*buildah, "push", _policy(), f"--cert-dir={certificates}", "made", f"docker://{name}")


def _program(store: Path = STORE, driver: str = "overlay") -> list[str]:
    storage = [f"--root={store}/storage", f"--runroot={store}/state", f"--storage-driver={driver}"]
    tree = recipe.BUILDAH.path()
    # Builds use the host's network, but buildah does not start unless it can find netavark.
    settings = store / "containers.conf"
    settings.write_text(
        f'engine.helper_binaries_dir = ["{tree}/lib/podman"]\n'
        f'network.network_config_dir = "{store}/networks"\n'
    )
    return ["env", f"CONTAINERS_CONF={settings}", str(tree / "bin/buildah"), *storage]


def _policy() -> str:
    return f"--signature-policy={recipe.BUILDAH.path()}/etc/containers/policy.json"


def _buildah(verb: str, *arguments: str | Path) -> str:
    options = [_policy()] if verb in ("from", "build", "commit", "push") else []
    return run(*recipe.sealed(), *_program(), verb, *options, *arguments)


def _blob(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _marker(tag: str) -> Path:
    """The file whose presence says that this image has been built."""
    (STORE / "built").mkdir(parents=True, exist_ok=True)
    return STORE / "built" / tag.removeprefix("localhost/").replace(":", "-")
