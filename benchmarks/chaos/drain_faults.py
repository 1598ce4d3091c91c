"""Requests to drain while many jobs start. `Stage.finish` checks that each of them ran once."""

import time

from benchmarks.chaos.stage import Stage, require
from lab.host import wait_for
from lab.service import BACKEND

ROUNDS = 6
JOBS = 6


def _all_completed(stage: Stage) -> None:
    wait_for(lambda: stage.completed() == stage.submitted, "the jobs to complete", 300)


def _pilot_in_pool(stage: Stage) -> str:
    """One that has not been asked yet. Jobs are added if there is none to wait for."""

    def found() -> str | None:
        if stage.completed() == stage.submitted:
            stage.feed(2)
        slots = stage.pool.slots("PartitionableSlot && GLIDEIN_ToRetire > time()")
        return next((ad["PilotName"] for ad in slots if ad["PilotName"] not in stage.drains.asked), None)

    return wait_for(found, "a pilot to join the pool", 180)


def drain_as_jobs_start(stage: Stage) -> None:
    """In a pilot's first seconds in the pool, it is matched, claimed and given its first job."""
    for _ in range(ROUNDS):
        stage.feed(2)
        name = _pilot_in_pool(stage)
        time.sleep(stage.random.uniform(0, 3))
        stage.drains.ask(name)
    _all_completed(stage)


def drain_by_command(stage: Stage) -> None:
    """With the service dead. Its successor must replace the pilots."""
    stage.feed(JOBS)
    _pilot_in_pool(stage)
    stage.service.kill()
    done = stage.service.command("drain", "--flavor", "real")
    require(done.returncode == 0, f"`provisioner drain` failed: {done.stdout}{done.stderr}")
    stage.start_service()
    _all_completed(stage)


def roll_out_settings(stage: Stage) -> None:
    """The pilots become outdated, and later their flavor is closed and opened again."""
    for change in ({"env": {"VERSION": stage.random.randbytes(4).hex()}}, {"drain": True}):
        stage.feed(JOBS)
        _pilot_in_pool(stage)
        stage.service.reload({"backends": {BACKEND: {"flavors": {"real": change}}}})
    wait_for(lambda: not stage.watch.live("real"), "the closed flavor's pilots to end", 180)
    stage.service.reload({"backends": {BACKEND: {"flavors": {"real": {"drain": None}}}}})
    _all_completed(stage)
