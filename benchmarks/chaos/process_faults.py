"""Faults of the service's own processes, of HTCondor's daemons, and of jobs."""

import os
import signal
import time
from contextlib import suppress

from benchmarks import processes
from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.stage import POLL_SECONDS, Stage, require
from lab import host, proxy
from lab.host import wait_for
from lab.pool import PILOT_SCOPES

WITHDRAWAL = 6  # cycles: more than `withdraw_after`, so a wrong withdrawal would show
FREEZE_SECONDS = 6  # longer than every deadline, so all have passed when the process resumes


def kill_service(stage: KubernetesStage) -> None:
    """In the middle of a burst of launches."""
    workers = stage.workers()
    with stage.proxy.inject(proxy.lose_reply, lambda request: request.is_create, 1) as fault:
        stage.park(4)
        wait_for(lambda: fault.hits, "a launch")
        time.sleep(stage.random.uniform(0, 0.05))
        stage.service.kill()
    wait_for(lambda: not any(map(processes.is_alive, workers)), "its workers to end")
    wait_for(lambda: not stage.proxy.writes, "its calls in flight, by which it may overshoot, to finish")
    stage.start_service()


def freeze_service(stage: Stage) -> None:
    stage.park()
    time.sleep(stage.random.uniform(0, POLL_SECONDS))
    stage.service.send(signal.SIGSTOP)
    time.sleep(FREEZE_SECONDS)
    stage.service.send(signal.SIGCONT)


def _signal_workers(stage: Stage, number: signal.Signals) -> list[int]:
    workers = wait_for(stage.workers, "a worker")
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker, number)
    return workers


def kill_workers(stage: Stage) -> None:
    stage.park(size="request_cpus = 2")
    time.sleep(stage.random.uniform(0, POLL_SECONDS))
    _signal_workers(stage, signal.SIGKILL)


def freeze_workers(stage: Stage) -> None:
    """They are never resumed. A new job class is waiting, and must not be set aside."""
    workers = _signal_workers(stage, signal.SIGSTOP)
    try:
        stage.park(size="request_cpus = 3")
        stage.expect_served()
        wait_for(lambda: not all(map(processes.is_alive, workers)), "a frozen worker to be replaced")
    finally:
        for worker in set(workers) & set(stage.workers()):
            os.kill(worker, signal.SIGCONT)  # those that no call has needed yet


def _without_second_schedd(stage: Stage) -> None:
    stage.expect_unread(stage.second.name)
    stage.expect_reason("schedd_unread")
    stage.park()
    stage.expect_served()
    stage.cycles(WITHDRAWAL)


def kill_schedd(stage: Stage) -> None:
    stage.excuse_jobs(stage.second)
    stage.second.stop("schedd")
    _without_second_schedd(stage)
    stage.second.start("schedd")


def freeze_schedd(stage: Stage) -> None:
    stage.excuse_jobs(stage.second)
    stage.second.freeze("schedd")
    _without_second_schedd(stage)
    stage.second.resume("schedd")


def kill_collector(stage: Stage) -> None:
    stage.pool.stop("collector")
    stage.expect_unread("collector")
    stage.park()
    stage.expect_reason("collector_unread")  # the schedds are still read, but new pilots could not join
    stage.pool.start("collector")
    stage.expect_served()
    stage.cycles(WITHDRAWAL)  # of a collector that knows no schedd and no pilot


def freeze_collector(stage: Stage) -> None:
    """The schedds hang too, whenever they update it."""
    stage.excuse_jobs(*stage.schedds)
    stage.pool.freeze("collector")
    stage.expect_unread("collector")
    stage.cycles(WITHDRAWAL)
    stage.pool.resume("collector")


def rotate_pool_tokens(stage: KubernetesStage) -> None:
    """The old one is revoked, and the schedd restarted so that no session of it is left."""
    old = stage.random.randbytes(4).hex()
    stage.excuse_jobs(stage.second)
    for identity in (old, "provisioner"):
        stage.secrets.append(stage.pool.token(identity, "READ"))
        host.write_secret(stage.pool.read_token_file, stage.secrets[-1])
        if identity == old:
            stage.second.reconfigure({"SEC_TOKEN_REVOCATION_EXPR": f'sub == "{old}@lab"'})
            stage.second.restart("schedd")
            stage.expect_status(
                lambda status: any("did not accept" in (row["error"] or "") for row in status["sources"]),
                "the refused token",
            )
    stage.secrets.append(stage.pool.token("pilot", *PILOT_SCOPES))
    stage.namespace.set_token(stage.secrets[-1])


def slow_job(stage: Stage) -> None:
    """Its Requirements take 30 ** 7 steps, but not against a real slot, where they would hang HTCondor."""
    slow = "true"
    for _ in range(7):
        slow = f"countMatches({slow}, {{{', '.join(['[a = 1]'] * 30)}}}) > 0"
    predicted_ad = "TARGET.Memory isnt undefined && TARGET.MyType is undefined"
    cluster = stage.pool.submit(
        f"executable = /bin/true\nrequirements = {predicted_ad} && {slow}\nqueue", "bob"
    )
    stage.cycles(2)
    stage.park(size="request_cpus = 4")
    stage.expect_served()
    stage.expect_reason("set_aside")
    stage.pool.condor("condor_rm", str(cluster))


def step_clock(stage: KubernetesStage) -> None:
    """An hour ahead, then an hour behind, each time with a refusal's pause running."""
    for ahead in (3600, -3600, 0):
        with stage.proxy.inject(proxy.refuse(400), lambda request: request.is_create):
            stage.park()
            stage.expect_reason("rejected")
            stage.set_clock(ahead)
        stage.feed()
        stage.expect_served()
        stage.read_afresh()
        blamed = [row for row in stage.service.status()["live"] if row["problem"]]
        require(not blamed, f"with the clock {ahead} s ahead, healthy pilots are blamed: {blamed}")
