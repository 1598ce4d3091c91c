"""The demo: a mixed queue of real jobs becomes pilots, gives the right output, and the pilots leave."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live

from lab import host, images, node
from lab.cases import copy_cases
from lab.cluster import Namespace
from lab.pool import Pool
from lab.progress import PodWatch, Progress
from lab.sandbox import Sandbox
from lab.service import BACKEND, Service, Settings

JOBS = Path(__file__).with_name("demo_jobs")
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
            f"The jobs are in lab/{JOBS.name}. A pilot leaves after {IDLE_SECONDS} s without a job.\n"
        )
        progress, problems = _follow(console, pool, namespace, service)
        console.print(progress.results(), progress.summary())
        for problem in problems:
            console.print(f"FAILED: {problem}", style="red", soft_wrap=True)
        if problems:
            console.print(sandbox.report(), soft_wrap=True)
            return 1
        console.print("Every job gave the right output, and every pilot ended itself.", style="bold green")
        return 0


def memory_quota(namespace: Namespace) -> str:
    """Half of the node's memory, but enough for the largest job. On a small machine, the jobs take turns."""
    capacity = (namespace.get("Node", node.NAME) or {})["status"]["allocatable"]["memory"]
    half_mib = int(capacity.removesuffix("Ki")) // 2048
    return f"{max(half_mib, 4096)}Mi"


def _settings(namespace: Namespace) -> Settings:
    simulated = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
    backend = {
        "memory_headroom": "128Mi",
        "quota": {"memory": memory_quota(namespace)},
        "flavors": {"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu", "pilot": simulated}},
    }
    return {"pilot": {"idle_timeout": f"{IDLE_SECONDS}s"}, "backends": {BACKEND: backend}}


def _follow(
    console: Console, pool: Pool, namespace: Namespace, service: Service
) -> tuple[Progress, list[str]]:
    """Submit the queue, and watch it to its end. Returns the last state, and what went wrong."""
    watch = PodWatch(namespace)
    cases = {case.submit(pool.schedd): case for case in copy_cases(JOBS, pool.schedd)}
    claims: dict[str, int] = {}
    began = time.monotonic()
    with _display(console) as show:
        while True:
            # The queue first: a job that leaves it meanwhile is then in the history.
            jobs = [*pool.jobs(), *pool.history()]
            # A pilot that has left the collector is on its way out, not starting.
            claims = dict.fromkeys(claims, 0)
            claims |= {ad["PilotName"]: ad["NumDynamicSlots"] for ad in pool.slots("PartitionableSlot")}
            progress = Progress(cases, jobs, watch.pods(), claims, time.monotonic() - began)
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
