"""A real file system that a test can fill. It needs root."""

import errno
from contextlib import contextmanager

import pytest

from lab import host


class Disk:
    def __init__(self, path):
        self.path = path

    @contextmanager
    def full(self):
        filler = self.path / "filler"
        with pytest.raises(OSError) as raised, filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        assert raised.value.errno == errno.ENOSPC
        try:
            yield
        finally:
            filler.unlink()


@contextmanager
def small_disk(path, size, uid=0):
    path.mkdir()
    host.run("mount", "-t", "tmpfs", "-o", f"size={size},uid={uid},mode=700", "tmpfs", path)
    try:
        yield Disk(path)
    finally:
        host.run("umount", "--lazy", path)
