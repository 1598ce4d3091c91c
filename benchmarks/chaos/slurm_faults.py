"""Faults of Slurm's controller, its commands' replies and its node, and preemption."""

import shutil
import time

from benchmarks.chaos.slurm_commands import HOLD_REPLY, HOLD_SBATCH, LOSE_REPLY, LOSE_REQUEST
from benchmarks.chaos.slurm_stage import SlurmStage
from benchmarks.chaos.stage import DEADLINE, POLL_SECONDS, require
from lab import node
from lab.host import wait_for

GRACE = 30  # seconds; a pilot that is told to stop needs far less


def _unread(stage: SlurmStage) -> None:
    """An unread backend keeps its pilots, and gets no launches."""
    stage.expect_unread("backend")
    time.sleep(DEADLINE)  # until then, a call that began earlier may still send its request
    stage.cycles(1)
    sent = stage.commands.calls("sbatch")
    stage.park()
    stage.expect_reason("backend_unread")
    stage.cycles(1)
    require(stage.commands.calls("sbatch") == sent, "an unread backend was sent a launch")
    require(stage.service.status()["live"], "an unread backend is shown as empty")


def _during_launches(stage: SlurmStage) -> None:
    stage.park(2)
    time.sleep(stage.random.uniform(0, 2 * POLL_SECONDS))


def freeze_controller(stage: SlurmStage) -> None:
    """When it goes on, it carries out the requests that it was sent meanwhile."""
    with stage.commands.inject("sbatch", "hold") as hits:
        stage.park(2)
        wait_for(hits, "a launch")
        stage.slurm.signal("slurmctld", "STOP")
    _unread(stage)
    stage.slurm.signal("slurmctld", "CONT")


def restart_controller(stage: SlurmStage) -> None:
    """It saves its state, so no job may notice."""
    with stage.busy_pilot():
        _during_launches(stage)
        stage.slurm.stop("slurmctld", "TERM")
        _unread(stage)
        stage.slurm.start_again("slurmctld")
        wait_for(lambda: stage.sources()["backend"], "the backend to be read")


def _start_with_new_ids(stage: SlurmStage) -> None:
    """Slurm drains a node that is sent the id of a job that it still has."""
    first = max(int(job.id) for job in stage.watch.seen.values()) + 100
    with (stage.slurm.folder / "slurm.conf").open("a") as settings:
        settings.write(f"FirstJobId={first}\n")
    stage.slurm.start_again("slurmctld")
    stage.wait_for_orphans()


def kill_controller(stage: SlurmStage) -> None:
    """It saves its state every few seconds, so it may forget that jobs were submitted, started or ended."""
    stage.feed(3)
    _during_launches(stage)
    stage.excuse_running_jobs()
    stage.slurm.stop("slurmctld")
    recent = time.time() - 10
    stage.unsaved.update(j.pilot for j in stage.watch.seen.values() if not j.has_ended or int(j.end) > recent)
    _unread(stage)
    _start_with_new_ids(stage)


def controller_loses_state(stage: SlurmStage) -> None:
    """It forgets all jobs, and has the node kill those that run."""
    with stage.busy_pilot() as pilot:
        stage.excuse_running_jobs()
        stage.slurm.stop("slurmctld")
        stage.expect_unread("backend")
        for saved in (stage.slurm.folder / "state").iterdir():
            shutil.rmtree(saved) if saved.is_dir() else saved.unlink()
        _start_with_new_ids(stage)
        stage.expect_ending(pilot, "vanished")


def replies_are_slow(stage: SlurmStage) -> None:
    """They come in time. But pilots are submitted while a reading waits for squeue."""
    with (
        stage.commands.inject("squeue", f"sleep {DEADLINE * 0.6}"),
        stage.commands.inject("sbatch", f"sleep {DEADLINE * 0.2}"),
    ):
        stage.park(8)
        stage.expect_served()
        stage.cycles(2)


def squeue_replies_are_lost(stage: SlurmStage) -> None:
    """Then they come after the deadline."""
    with stage.commands.inject("squeue", LOSE_REPLY):
        _unread(stage)
    stage.settle()
    with stage.commands.inject("squeue", HOLD_REPLY):
        _unread(stage)


def sbatch_replies_are_lost(stage: SlurmStage) -> None:
    """Then they come after the deadline. Either way, the service must find the job."""
    for fault in (LOSE_REPLY, HOLD_REPLY):
        with stage.commands.inject("sbatch", fault) as hits:
            stage.park()
            stage.expect_served()
            stage.cycles(2 + int(DEADLINE / POLL_SECONDS))
            require(hits(), "no reply was lost")


def sbatch_is_late(stage: SlurmStage) -> None:
    """The controller gets it after the service has given up, and has deleted the pilot's folder."""
    late = len(stage.watch.late)
    with stage.commands.inject("sbatch", HOLD_SBATCH) as hits:
        stage.park()
        wait_for(lambda: hits() > 1, "a second launch")
    wait_for(lambda: len(stage.watch.late) > late, "the late job")


def kill_service_in_sbatch(stage: SlurmStage) -> None:
    """First sbatch has worked, and then it has not yet. Its successor finds the folders with no job id."""
    for fault in (HOLD_REPLY, HOLD_SBATCH):
        with stage.commands.inject("sbatch", fault) as hits:
            stage.park(2)
            wait_for(hits, "a launch")
            stage.service.kill()
            killed = hits()
            stage.start_service()
            wait_for(lambda: hits() > killed, "a launch of the new service")  # noqa: B023
        stage.settle()


def _brief_job(stage: SlurmStage) -> int:
    """Its pilot is queued when this returns."""
    stage.watch.quotas["brief"] = 1
    lines = 'executable = /bin/true\n+Parked = false\nrequirements = TARGET.PilotFlavor == "brief"\nqueue'
    cluster = stage.pool.submit(lines)
    wait_for(lambda: stage.watch.live("brief"), "a queued pilot")
    return cluster


def scancel_is_lost(stage: SlurmStage) -> None:
    """The withdrawn pilot stays in Slurm's queue. It is of no use to the job that comes next."""
    with stage.commands.inject("scancel", LOSE_REQUEST) as hits:
        stage.pool.condor("condor_rm", str(_brief_job(stage)))
        wait_for(hits, "a withdrawal")
        cluster = _brief_job(stage)
        wait_for(
            lambda: not all(job.is_void for job in stage.watch.live("brief")), "a pilot that can run", 60
        )
    stage.pool.condor("condor_rm", str(cluster))
    wait_for(lambda: not stage.watch.live("brief"), "both pilots to be withdrawn")


def scancel_replies_are_lost(stage: SlurmStage) -> None:
    """Then they come after the deadline."""
    for fault in (LOSE_REPLY, HOLD_REPLY):
        with stage.commands.inject("scancel", fault):
            cluster = _brief_job(stage)
            [job] = stage.watch.live("brief")
            stage.pool.condor("condor_rm", str(cluster))
            stage.expect_ending(job.pilot, "withdrawn")
            wait_for(lambda: not stage.watch.live("brief"), "the job to be cancelled")


def restart_slurmd(stage: SlurmStage) -> None:
    """Before Slurm gives up on the node. Jobs do not need slurmd, so none may notice."""
    with stage.busy_pilot():
        stage.slurm.stop("slurmd")
        stage.cycles(4)
        stage.slurm.start_again("slurmd")


def _node_is_down(stage: SlurmStage, pilot: str) -> None:
    """New pilots wait in the queue, and none is blamed."""
    stage.expect_ending(pilot, "vanished")
    stage.feed()
    wait_for(lambda: stage.watch.live("real"), "a pilot to be queued")
    stage.cycles(4)
    blamed = [row for row in stage.service.status()["live"] if row["problem"]]
    require(not blamed, f"pilots are blamed for a node that is down: {blamed}")


def set_node_down(stage: SlurmStage) -> None:
    with stage.busy_pilot() as pilot:
        stage.excuse_running_jobs()
        stage.as_root("scontrol", "update", f"node={node.NAME}", "state=down", "reason=chaos")
        _node_is_down(stage, pilot)
        stage.excuse_running_jobs()  # the node may end its pilots only now
        stage.as_root("scontrol", "update", f"node={node.NAME}", "state=resume")
        stage.wait_for_orphans()


def crash_node(stage: SlurmStage) -> None:
    """Until Slurm notices, it calls the dead pilots running, and sends the node new ones."""
    with stage.busy_pilot() as pilot:
        stage.excuse_running_jobs()
        stage.slurm.stop("slurmd")
        stage.slurm.kill_jobs(with_slurmstepd=True)
        _node_is_down(stage, pilot)
        stage.slurm.start_again("slurmd")


def _preempt(stage: SlurmStage, mode: str, grace: int) -> None:
    stage.as_root("scontrol", "update", "partition=batch", f"preemptmode={mode}", f"gracetime={grace}")
    with stage.busy_pilot() as pilot:
        stage.excuse_running_jobs()
        stage.as_root("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
        stage.expect_ending(pilot, "preempted")
        wait_for(lambda: not stage.as_root("squeue", "--noheader", "--me"), "the urgent job to run")


def preempt_cancel_at_once(stage: SlurmStage) -> None:
    _preempt(stage, "cancel", 0)


def preempt_cancel_with_grace(stage: SlurmStage) -> None:
    _preempt(stage, "cancel", GRACE)


def preempt_requeue_at_once(stage: SlurmStage) -> None:
    _preempt(stage, "requeue", 0)


def preempt_requeue_with_grace(stage: SlurmStage) -> None:
    _preempt(stage, "requeue", GRACE)
