"""The real engine on made-up readings: of the pool only, or of the backends too."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from provisioner.config.loading import validate
from provisioner.engine import BackendsView, Engine
from provisioner.model import Fit, JobClass, PoolView, Queue, Shape, Snapshot, Verdict
from provisioner.service.backends import BackendSet
from provisioner.sources import start_thread
from provisioner.testing import FakeBackend, FakeSite
from provisioner.testing.runtime import VirtualRuntime

PATIENCE = 60  # only a failing test waits this long


class GivenPool:
    """Shows the pool of a snapshot, whose job classes already have their fits."""

    slots_only = False

    def __init__(self):
        self.snapshot, self.sources = Snapshot(0), ()

    async def read(self, *_):
        pass

    def queues(self):
        return self.snapshot.queues

    def view(self):
        return self.snapshot.pool

    def is_complete(self):
        return self.snapshot.complete

    async def fit(self, queues, *_):
        return tuple(queues)

    def states(self):
        return self.sources

    def token_expiry(self):
        return None


class GivenBackends:
    """Shows the backends of a snapshot, and changes nothing."""

    def __init__(self, pool):
        self._pool = pool

    async def read(self, *_):
        pass

    def view(self):
        snapshot = self._pool.snapshot
        return BackendsView(snapshot.backends, snapshot.unread, snapshot.launching)

    def take_launch_results(self):
        return self._pool.snapshot.launch_results

    def act(self, plan, snapshot):
        pass


class Replay:
    """One process, whose engine reads each snapshot that it is given."""

    def __init__(self, settings):
        self._pool = pool = GivenPool()
        runtime = VirtualRuntime(lambda: pool.snapshot.now)
        self._engine = Engine(
            settings, runtime, pool, GivenBackends(pool), lambda: 1, lambda: pool.snapshot.spent
        )

    def step(self, snapshot, sources=(), settings=None):
        self._pool.snapshot, self._pool.sources = snapshot, sources
        if settings and settings is not self._engine.settings:
            self._engine.reconfigure(settings, self._pool)
        with ThreadPoolExecutor(1) as elsewhere:  # Playwright has an event loop in this thread
            return elsewhere.submit(asyncio.run, self._engine.step()).result()


class ThreadedRuntime(VirtualRuntime):
    def start(self, function):
        return start_thread(function)


def settings_with(backends):
    document = {
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "pilot:1"},
        "backends": {name: {"type": "kubernetes", **table} for name, table in backends.items()},
    }
    return validate(document, Path("provisioner.toml"))


class Process:
    """The engine with real readers, launchers and threads, on fake sites. The test moves its clock.

    Each namespace is one site. `calls` has the method and the argument of every call to the site "main".
    """

    def __init__(self, beside=None, **backends):
        """`beside` is another process, whose sites and clock this one shares."""
        self.term, self.waiting = 1, {}  # CPUs -> idle jobs
        if beside:
            self.time, self.sites, self.calls = beside.time, beside.sites, beside.calls
        else:
            self.time, self.calls = [1_800_000_000.0], []
            self.sites = {name: FakeSite(lambda: self.time[0]) for name in ("main", "other")}
            self.sites["main"].intercept = lambda *call: self.calls.append(call)
        self.site, self.pool = self.sites["main"], GivenPool()
        settings = settings_with(backends or {"a": {}})
        self.seed = beside.seed + 1 if beside else 0
        self.runtime = runtime = ThreadedRuntime(lambda: self.time[0], self.seed)
        self.backends = BackendSet(settings, runtime, lambda: self.term, self._backend)
        self.engine = Engine(settings, runtime, self.pool, self.backends, lambda: self.term)

    def _backend(self, settings, name):
        table = settings.backends[name]
        backend = FakeBackend(name, table, settings.service.name, self.sites[table.namespace or "main"])
        backend.concurrency = 1
        return backend

    async def begin_cycle(self, after=15, wait_timeout=None):
        """Returns before its launches and removals are made."""
        self.time[0] += after
        flavors = [f.id for each in self.backends.view().observations.values() for f in each.flavors]
        classes = []
        for cpus, count in self.waiting.items():
            shape = Shape(cpus, 1024, 1024)
            fits = dict.fromkeys(flavors, Fit(Verdict.YES, need=shape, shape=shape))
            classes.append(JobClass(f"{cpus} CPUs", count, "ap1", first_job="1.0", fits=fits))
        self.pool.snapshot = Snapshot(0, (Queue("ap1", self.time[0], tuple(classes)),), PoolView())
        return await self.engine.step(wait_timeout)

    async def cycle(self, after=15):
        cycle = await self.begin_cycle(after)
        await self.backends.finish()
        return cycle

    async def reload(self, **backends):
        settings = settings_with(backends)
        await self.backends.reconfigure(settings)
        self.engine.reconfigure(settings, self.pool)

    def called(self, method):
        return [argument for name, argument in self.calls if name == method]

    def pending(self):
        return [pilot.name for pilot in self.backends.pending.pilots()]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


class Gate:
    """Holds the calls of some methods to a site, until it is opened."""

    def __init__(self, site, *methods):
        self.held, self._open = [], threading.Event()
        before = site.intercept

        def intercept(method, argument):
            before(method, argument)
            if method in methods and not self._open.is_set():
                self.held.append(threading.current_thread())
                assert self._open.wait(PATIENCE)

        site.intercept = intercept

    @property
    def is_open(self):
        return self._open.is_set()

    async def open(self):
        """Returns when the threads that were held have ended."""
        self._open.set()
        await until(lambda: not any(thread.is_alive() for thread in self.held))
