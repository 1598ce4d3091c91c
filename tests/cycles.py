"""Cycles for the tests of what reports them: made-up readings, put through the real engine."""

import asyncio
import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from engines import Replay
from provisioner.config.loading import validate
from provisioner.model import (
    Cause,
    Ending,
    Fit,
    Flavor,
    Group,
    JobClass,
    Observation,
    Pilot,
    PoolView,
    Queue,
    Shape,
    Slot,
    SlotAd,
    Snapshot,
    State,
    Verdict,
)
from provisioner.reporting.making import make_report
from provisioner.service import http
from provisioner.service.daemon import Daemon
from provisioner.sources import SourceState

SHAPE = Shape(4, 4096, 4096, 1)
FLAVOR = Flavor("k", "default", SHAPE)
GROUP = Group(*FLAVOR.id, SHAPE)
HOSTILE = '<img src=x onerror="document.title=1">"\'[bold]\n<3>forged\x1b[2J\x9b\u202e'


def jobs(count, key="a", *, no=None):
    """`no` is the clause that fails."""
    fit = Fit(Verdict.NO, "no_match", no) if no else Fit(Verdict.YES, need=SHAPE, shape=SHAPE)
    return JobClass(key, count, "ap1", first_job="1.0", fits={FLAVOR.id: fit})


def running(name, at, **changes):
    return Pilot(name, GROUP, state=State.STARTING, created=at, placed=at, started=at, **changes)


def ended(name, at, cause=Cause.IDLE, detail="", **changes):
    """After 100 s, and two jobs."""
    times = {"created": at - 110, "placed": at - 100, "started": at - 90}
    return Pilot(name, GROUP, state=State.ENDED, ending=Ending(cause, at, detail, 2, 50), **times, **changes)


def slot(cpus_used=0):
    free = SHAPE._replace(cpus=SHAPE.cpus - cpus_used, gpus=int(not cpus_used))
    return Slot(SlotAd("ad", {}, frozenset()), free, running=int(cpus_used > 0))


def schedd(name, error=None, age=1.0):
    return SourceState("schedd", name, error is None, error, age, True)


class Script:
    """Each call of `next` is one more cycle of one process."""

    def __init__(self, step=15, service=None, **backend):
        document = {
            "service": {"poll_interval": "1s", **(service or {})},
            "pool": {"collectors": ["127.0.0.1:1"]},
            "pilot": {"image": "pilot:1"},
            "backends": {"k": {"type": "kubernetes", "kubeconfig": "none", "namespace": "n", **backend}},
        }
        self.settings = validate(document, Path("provisioner.toml"))
        self.now, self._step = float(int(time.time())), step
        self._replay = Replay(self.settings)

    def next(self, classes=(), pilots=(), slots=None, *, schedds=None, unread=False, seen=None, **cycle):
        """`seen` is more of the backend's observation, and `cycle` more of the cycle."""
        self.now += self._step
        snapshot = Snapshot(
            self.now,
            (Queue("ap1", self.now, tuple(classes)),),
            PoolView(slots or {}),
            {"k": Observation((FLAVOR,), tuple(pilots), **(seen or {}))},
            frozenset({"k"} if unread else ()),
        )
        sources = (
            SourceState("collector", "cm", True, None, 1, True),
            *(schedds or [schedd("ap1")]),
            SourceState("backend", "k", not unread, "it is down" if unread else None, 1, True),
        )
        return replace(self._replay.step(snapshot, sources, self.settings), **cycle)

    def report(self, *readings, **more):
        return make_report(self.next(*readings, **more))


class Served:
    """The real routes on a real socket. The test stands in for the loop."""

    def __init__(self, script, port):
        async def make():
            return Daemon(Path("provisioner.toml"), script.settings, dry_run=False)

        with ThreadPoolExecutor() as elsewhere:  # Playwright has an event loop in this thread
            self.daemon = elsewhere.submit(asyncio.run, make()).result()
        self.routes = http.Routes(self.daemon)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.start()

    def start(self):
        self._server = http.serve(f"127.0.0.1:{self.port}", self.routes)

    def stop(self):
        self._server.close()

    def show(self, cycle):
        self.daemon._progress = time.monotonic()
        self.daemon.publish(cycle)


def families(server):
    return list(text_string_to_metric_families(server.routes.answer("/metrics").body.decode()))


def series(server, name, *labels):
    """Those that are not zero, by the values of some labels."""
    samples = (s for family in families(server) for s in family.samples if s.name == f"provisioner_{name}")
    return {" ".join(s.labels[label] for label in labels): s.value for s in samples if s.value}


@contextlib.contextmanager
def served(script):
    with socket.socket() as holder:  # keeps the port ours while the server is stopped
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        server = Served(script, holder.getsockname()[1])
        try:
            yield server
        finally:
            server.stop()
