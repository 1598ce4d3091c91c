"""A pilot that is asked to drain takes no new job, finishes those that it has, and ends."""

import pytest
from pilot_launcher import Launcher, already_asked, job

from lab import node
from lab.host import wait_for
from provisioner.model import Cause, Shape

UNTIL_TOLD = "until [ -e /tmp/go ]; do sleep 0.2; done"


@pytest.fixture
def pilots(pool, namespace):
    namespace.enforce("baseline")
    return Launcher(pool, namespace)


def test_a_pilot_without_jobs_ends_at_any_stage(pilots, pool, namespace):
    pool.submit(job("true", requirements='PilotName == "early"'))
    pilots.launch("early", change=already_asked)
    pilots.launch("unconnected", pilot={"collectors": [f"{node.ADDRESS}:9"]})
    pilots.launch("idle")
    assert pilots.slot("idle")["PilotCanDrain"] is True
    wait_for(
        lambda: namespace.kubectl("exec", "unconnected", "--", "sh", "-c", "ls /pilot/*/log/PingLog"),
        "a ping",
    )
    pilots.drain("idle", "unneeded")
    pilots.drain("unconnected", "setting")

    for name, reason in {"early": "a 'reason'", "idle": "unneeded", "unconnected": "setting"}.items():
        record, code = pilots.ending(name)
        assert (record.cause, record.jobs_run, code) == (Cause.DRAINED, 0, 0), name
        assert record.detail == f"asked to drain ({reason})"
    wait_for(lambda: not pool.slots(), "the pilot to take its ad with it")
    assert [ad["NumJobStarts"] for ad in pool.jobs()] == [0]


@pytest.mark.parametrize("separate_users", [False, True])
def test_a_busy_pilot_finishes_its_jobs_and_takes_no_more(pilots, pool, namespace, separate_users):
    # With this, as with nice_user, HTCondor's own ways to drain would evict the job.
    first = pool.submit(job(UNTIL_TOLD, max_job_retirement_time=0))
    pilots.launch("busy", Shape(4, 1024, 256), pilot={"separate_users": separate_users})
    pilots.running(first)
    wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to start")
    pilots.drain("busy")
    wait_for(lambda: pool.slots("PartitionableSlot && GLIDEIN_ToRetire <= time()"), "the pilot to retire")
    pilots.refused(pool.submit(job("true")))
    namespace.kubectl("exec", "busy", "--", "touch", "/tmp/go")

    assert pilots.completed(first)["NumJobStarts"] == 1
    record, code = pilots.ending("busy")
    assert (record.cause, record.jobs_run, code) == (Cause.DRAINED, 1, 0)
    assert record.busy_seconds > 0
    assert [ad["NumJobStarts"] for ad in pool.jobs()] == [0]


# The schedd starts one job a second, so at any moment some jobs have a claim and have not started.
@pytest.mark.htcondor(JOB_START_DELAY=1)
def test_a_job_that_is_matched_during_a_request_runs_once_or_not_at_all(pilots, pool):
    moments = {"first": 'State == "Claimed"', "second": 'Activity == "Busy"', "third": "JobStarts > 0"}
    pool.submit(job("sleep 0.5", log="events", max_job_retirement_time=0, queue=200))
    for name in moments:
        pilots.launch(name, Shape(3, 512, 256))
    for name, moment in moments.items():
        query = f'PilotName == "{name}" && {moment}'
        wait_for(lambda query=query: pool.slots(query), query)
        pilots.drain(name)

    records = [pilots.ending(name)[0] for name in moments]
    assert {record.cause for record in records} == {Cause.DRAINED}
    started = sum(record.jobs_run for record in records)
    wait_for(lambda: not pool.jobs("JobStatus != 1"), "the refused jobs to be idle again")
    assert {ad["NumJobStarts"] for ad in pool.jobs()} == {0}
    done = wait_for(lambda: len(ads := pool.history()) >= started and ads, "the history")
    assert [(ad["NumJobStarts"], ad["ExitCode"]) for ad in done] == [(1, 0)] * started
    events = (pool.schedd.home() / "events").read_text()
    assert (events.count("Job executing"), events.count("evicted")) == (started, 0)
