"""A private corner of the lab: pools, namespaces and services that nobody else sees."""

import os
import secrets
import shutil
from pathlib import Path

from lab import host
from lab.cluster import Namespace
from lab.daemons import Config, end_processes, new_port
from lab.host import RUN
from lab.pool import Pool
from lab.service import Service

SANDBOXES = RUN / "sandboxes"


class Sandbox:
    """Makes things on request, and removes them all on `close`."""

    def __init__(self) -> None:
        _remove_abandoned()
        self.name = f"t{os.getpid()}-{secrets.token_hex(3)}"
        self.folder = SANDBOXES / self.name
        """Scratch space. It has the same path on the node, so a hostPath volume can name it."""
        self.folder.mkdir(parents=True)
        self.pools: list[Pool] = []
        self.namespaces: list[Namespace] = []
        self.services: list[Service] = []

    def pool(self, config: Config | None = None) -> Pool:
        """A new pool that has never had a worker."""
        pool = Pool(self.folder / f"pool{len(self.pools)}", new_port())
        self.pools.append(pool)
        pool.create(config)
        return pool

    def namespace(self, pool: Pool | None = None, security: str = "restricted") -> Namespace:
        """A new namespace, whose Secret holds the pilots' token of `pool`."""
        namespace = Namespace(f"{self.name}-{len(self.namespaces)}", self.folder)
        self.namespaces.append(namespace)
        namespace.create(pool.pilot_token_file.read_text() if pool else "no pool", security)
        return namespace

    def service(self, pool: Pool, namespace: Namespace) -> Service:
        """A service for that pool and namespace, not yet started."""
        service = Service(self.folder / f"service{len(self.services)}", pool, namespace)
        self.services.append(service)
        return service

    def report(self) -> str:
        parts = [f"=== pool {pool.address}\n{pool.report()}" for pool in self.pools]
        parts += [f"=== namespace {space.name}\n{space.report()}" for space in self.namespaces]
        parts += [f"=== service log\n{host.tail(s.log_file, 60)}" for s in self.services]
        return "\n".join(parts)

    def close(self) -> None:
        for service in self.services:
            service.kill()
        _remove(self.folder, self.namespaces)


def _remove(folder: Path, namespaces: list[Namespace]) -> None:
    for namespace in namespaces:
        namespace.close()
    end_processes(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Clear up after owners that were killed. A sandbox's name holds its owner's process id."""
    with host.lock("sandboxes"):
        for folder in SANDBOXES.glob("t*"):
            if not Path("/proc", folder.name[1:].partition("-")[0]).exists():
                _remove(folder, [Namespace(f.stem, folder) for f in folder.glob("*.kubeconfig")])
