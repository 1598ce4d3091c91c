"""Small images for jobs to name. Each function fills a folder, and returns options for `buildah config`."""

import platform
import shutil
from collections.abc import Callable
from pathlib import Path

from lab import programs, recipe
from lab.host import run


def busybox(root: Path) -> list[str]:
    program = recipe.NODE.path() / "usr/bin/busybox"
    (root / "bin").mkdir()
    shutil.copy(program, root / "bin")
    for applet in set(run(program, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    _add_system_files(root)
    return ["--env=PATH=/bin", '--cmd=["sh"]']


def debian(root: Path) -> list[str]:
    unwanted = shutil.ignore_patterns("dev", "cache", "lists", "doc", "gconv", "info", "locale", "man")
    shutil.copytree(recipe.OLDER_DEBIAN.path(), root, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
    _add_system_files(root)
    return ["--env=PATH=/usr/local/bin:/usr/bin:/bin", '--cmd=["bash"]']


def musl(root: Path) -> list[str]:
    """Debian has no program that is linked to musl's shared library, so one is compiled."""
    settings, tree, machine = busybox(root), recipe.REGISTRY.path(), platform.machine()
    library, loader = tree / f"usr/lib/{machine}-linux-musl/libc.so", f"lib/ld-musl-{machine}.so.1"
    (root / "lib").mkdir()
    shutil.copy(library, root / loader)
    # It has no `main`, which would need the package musl-dev, and so gcc.
    source = r'void _start(void) { write(1, "hello from musl\n", 16L); _exit(0); }'
    compiler = ["env", f"LD_SO=/{loader}", *programs.in_tree(tree, "tcc")]
    run(*compiler, "-nostdlib", "-o", root / "bin/hello", "-", library, input=source)
    return settings


def no_shell(root: Path) -> list[str]:
    (root / "bin").mkdir()
    shutil.copy(recipe.NODE.path() / "usr/bin/busybox", root / "bin/echo")
    for name in ("cat", "env"):
        (root / "bin" / name).symlink_to("echo")
    return ["--env=PATH=/bin"]


def of_root(root: Path) -> list[str]:
    (root / "root").mkdir(mode=0o700)
    return [*busybox(root), "--user=root", "--workingdir=/root", "--env=HOME=/root"]


def entrypoint(root: Path) -> list[str]:
    busybox(root)
    folder = root / "opt/tool/bin"
    folder.mkdir(parents=True)
    scripts = {"enter": 'ENTERED=yes exec "$@"', "greet": 'echo "$GREETING $*${ENTERED:+ (entered)}"'}
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    env = ["--env=PATH=/opt/tool/bin:/bin", "--env=GREETING=hello"]
    return [*env, '--entrypoint=["/opt/tool/bin/enter"]', '--cmd=["greet", "world"]']


def _add_system_files(root: Path) -> None:
    for name, mode in (("etc", 0o755), ("tmp", 0o1777)):
        (root / name).mkdir(exist_ok=True)
        (root / name).chmod(mode)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")


BY_NAME: dict[str, Callable[[Path], list[str]]] = {
    "busybox": busybox,
    "debian": debian,
    "musl": musl,
    "no-shell": no_shell,
    "root": of_root,
    "entrypoint": entrypoint,
}
