"""The demo: a mixed queue becomes pilots, runs, and the pilots leave."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console, Group
from rich.live import Live

from lab import host, images, node
from lab.cluster import Namespace
from lab.pool import Pool
from lab.progress import JobKind, PodWatch, Progress
from lab.sandbox import Sandbox
from lab.service import BACKEND, Service, Settings

QUEUE = (
    JobKind("small", count=8, memory_mib=512),
    JobKind("large-memory", count=2, memory_mib=3000),
    JobKind("multi-core", count=2, memory_mib=1024, cpus=4),
    JobKind("GPU (simulated)", count=2, memory_mib=1024, gpus=1),
)
JOB_SECONDS = 10
IDLE_SECONDS = 15
GIVE_UP_SECONDS = 600


def main() -> int:
    console = Console(highlight=False, markup=False)
    images.PILOT.load()
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool()
        namespace = sandbox.namespace(pool)
        namespace.add_resource("nvidia.com/gpu")
        service = sandbox.service(pool, namespace).configure(_settings(namespace)).start()
        console.print(
            "A real HTCondor pool with no workers, and a real Kubernetes cluster.\n"
            "Only the GPU is simulated: the node claims some, and HTCondor makes one up.\n"
            f"Each job takes {JOB_SECONDS} s, and a pilot leaves after {IDLE_SECONDS} s without one.\n"
        )
        progress, problems = _follow(console, pool, namespace, service)
        console.print(f"\n{progress.summary()}")
        for problem in problems:
            console.print(f"FAILED: {problem}", style="red", soft_wrap=True)
        if problems:
            console.print(sandbox.report(), soft_wrap=True)
            return 1
        console.print("Every job completed, and every pilot ended itself.", style="bold green")
        return 0


def _settings(namespace: Namespace) -> Settings:
    capacity = (namespace.get("Node", node.NAME) or {})["status"]["allocatable"]["memory"]
    half_mib = int(capacity.removesuffix("Ki")) // 2048
    simulated = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
    backend = {
        "memory_headroom": "128Mi",
        # On a small machine, the jobs take turns.
        "quota": {"memory": f"{max(half_mib, 4096)}Mi"},
        "flavors": {"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu", "pilot": simulated}},
    }
    return {"pilot": {"idle_timeout": f"{IDLE_SECONDS}s"}, "backends": {BACKEND: backend}}


def _follow(
    console: Console, pool: Pool, namespace: Namespace, service: Service
) -> tuple[Progress, list[str]]:
    """Submit the queue, and watch it to its end. Returns the last state, and what went wrong."""
    watch = PodWatch(namespace)
    kinds = {pool.submit(kind.submit_text(JOB_SECONDS)): kind for kind in QUEUE}
    claims: dict[str, int] = {}
    began = time.monotonic()
    with _display(console) as show:
        while True:
            # The queue first: a job that leaves it meanwhile is then in the history.
            jobs = [*pool.jobs(), *pool.history()]
            # A pilot that has left the collector is on its way out, not starting.
            claims = dict.fromkeys(claims, 0)
            claims |= {ad["PilotName"]: ad["NumDynamicSlots"] for ad in pool.slots("PartitionableSlot")}
            progress = Progress(kinds, jobs, watch.pods(), claims, time.monotonic() - began)
            show(progress)
            problems = progress.problems()
            if service.process and service.process.poll() is not None:
                problems.append(f"the service exited:\n{host.tail(service.log_file)}")
            if not progress.finished() and progress.seconds > GIVE_UP_SECONDS:
                problems.append(f"not finished after {GIVE_UP_SECONDS} s")
            if problems or progress.finished():
                return progress, problems
            time.sleep(1)


@contextmanager
def _display(console: Console) -> Iterator[Callable[[Progress], None]]:
    """Tables that update in place on a terminal; elsewhere, a line for each change."""
    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda progress: live.update(Group(*progress.tables()), refresh=True)
        return
    shown: list[Progress] = []

    def print_change(progress: Progress) -> None:
        if not shown or progress.line() != shown[0].line():
            console.print(f"{progress.seconds:4.0f} s  {progress.line()}", soft_wrap=True)
        shown[:] = [progress]

    yield print_change
    console.print("", *shown[0].tables())
