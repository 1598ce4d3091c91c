"""Faults of the API server: through the proxy, and in the full form of the real one too."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks import processes
from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.stage import DEADLINE, require
from lab import cluster, node, proxy
from lab.host import RUN, wait_for
from lab.proxy import Request

GROUPS = 24  # that want a pilot while launches are refused
WINDOW = 3  # seconds over which requests are counted
MOST_A_SECOND = 20  # to a server that refuses: the first wave's retries, as it polls twice a second


def _is_create(request: Request) -> bool:
    return request.is_create


def _is_read(request: Request) -> bool:
    return request.is_read


def _limits_its_requests(fault: proxy.Fault) -> str:
    before, began = fault.hits, time.monotonic()
    time.sleep(WINDOW)
    rate = (fault.hits - before) / (time.monotonic() - began)
    require(rate <= MOST_A_SECOND, f"the refusing API server got {rate:.0f} requests a second")
    return f"{rate:.1f} refused requests a second"


def _refuse_creates(stage: KubernetesStage, spoil: proxy.Spoiler, reason: str) -> str:
    size = "request_cpus = $(Process) % 4 + 1\nrequest_memory = 1024 * pow(2, $(Process) / 4)"
    with stage.proxy.inject(spoil, _is_create) as fault:
        stage.park(GROUPS, size=size)
        wait_for(lambda: fault.hits, "a launch")
        figure = _limits_its_requests(fault)
        stage.expect_reason(reason)
    return figure


def creates_get_429(stage: KubernetesStage) -> str:
    return _refuse_creates(stage, proxy.refuse(429, retry_after=1), "no_capacity")


def creates_get_500(stage: KubernetesStage) -> str:
    return _refuse_creates(stage, proxy.refuse(500), "launch_failed")


def _unread(stage: KubernetesStage) -> None:
    """An unread backend gets no launches."""
    stage.expect_unread("backend")
    time.sleep(DEADLINE)  # until then, a call that began earlier may still send its request
    stage.cycles(1)
    sent = len(stage.proxy.requests)
    stage.park()
    stage.expect_reason("backend_unread")
    stage.cycles(1)
    require(all(map(_is_read, stage.proxy.requests[sent:])), "an unread backend was sent a change")


def reads_get_500(stage: KubernetesStage) -> str:
    with stage.proxy.inject(proxy.refuse(500), _is_read) as fault:
        _unread(stage)
        return _limits_its_requests(fault)


def watch_and_list_get_410(stage: KubernetesStage) -> None:
    """The watch expires, and so does the list that follows it, after its first page."""
    with (
        stage.proxy.inject(proxy.refuse(410), lambda request: "continue=" in request.target, 1) as fault,
        stage.proxy.inject(proxy.short_page, lambda request: "/pods?limit=" in request.target),
    ):

        def expired() -> int:
            stage.proxy.end_watches(410)  # again and again, as the one that matters may not be open yet
            return fault.hits

        wait_for(expired, "the second page of a list")


def replies_trickle(stage: KubernetesStage) -> None:
    with stage.proxy.inject(proxy.trickle):
        _unread(stage)
    stage.proxy.end_watches()


def create_replies_are_lost(stage: KubernetesStage) -> None:
    """Of the retries too, so the service is never told that the pod was made."""
    with stage.proxy.inject(proxy.lose_reply, _is_create):
        stage.park(3)
        stage.expect_served()
        stage.cycles(4)


def create_is_late(stage: KubernetesStage) -> None:
    """The server carries it out after the service has given up on it."""
    with stage.proxy.inject(proxy.delay, _is_create):
        stage.park()
        stage.expect_status(lambda status: "in time" in str(status["warnings"]), "the unanswered launch")
        stage.cycles(1)


def connections_are_cut(stage: KubernetesStage) -> str:
    with stage.proxy.inject(proxy.hang_up) as fault:
        stage.proxy.end_watches()
        _unread(stage)
        return _limits_its_requests(fault)


def fill_resource_quota(stage: KubernetesStage) -> None:
    quota = {"metadata": {"name": "full"}, "spec": {"hard": {"pods": str(stage.parked)}}}
    stage.namespace.apply({"apiVersion": "v1", "kind": "ResourceQuota", **quota})
    wait_for(lambda: (stage.namespace.get("ResourceQuota", "full") or {})["status"], "the quota to count")
    stage.read_afresh()
    stage.park(3)
    stage.expect_reason("resource_quota")
    sent = len(stage.proxy.requests)
    stage.cycles(3)
    require(not any(map(_is_create, stage.proxy.requests[sent:])), "pods were sent to a full namespace")
    stage.namespace.delete("ResourceQuota", "full")


def rotate_cluster_token(stage: KubernetesStage) -> None:
    """The token in use stops working before the new one is written."""
    stage.sign_in(stage.secrets[-1][::-1])
    _unread(stage)
    stage.sign_in(stage.namespace.account_token())


def _api_server() -> int:
    """Its process id on the host."""
    lab = Path(f"/proc/{node.pid()}/ns/pid")
    for name in Path("/proc").glob("[0-9]*/comm"):
        pid = int(name.parent.name)
        ours = processes.is_alive(pid) and name.read_text() == "kube-apiserver\n"
        if ours and (name.parent / "ns/pid").samefile(lab):
            return pid
    raise LookupError("the lab has no API server")


@contextmanager
def _frozen() -> Iterator[None]:
    pid = _api_server()
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def _killed() -> Iterator[None]:
    pid = _api_server()
    folder = Path(f"/proc/{pid}")
    line = [(folder / "exe").readlink(), *(folder / "cmdline").read_text().split("\0")[1:-1]]
    os.kill(pid, signal.SIGKILL)
    try:
        yield
    finally:
        with (RUN / "logs" / "apiserver.log").open("a") as log:
            command = [*node.enter(), "env", f"--chdir={RUN}", "setsid", "--fork", *map(str, line)]
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
        wait_for(lambda: cluster.request("GET", "/readyz"), "the API server to start again")


def _outage(stage: KubernetesStage, outage: AbstractContextManager[None]) -> None:
    stage.park(2)
    time.sleep(stage.random.uniform(0, 0.5))
    with outage:
        _unread(stage)


def freeze_api_server(stage: KubernetesStage) -> None:
    _outage(stage, _frozen())


def kill_api_server(stage: KubernetesStage) -> None:
    _outage(stage, _killed())
