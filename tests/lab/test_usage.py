"""The ledger's hours beside those of condor_history, on real pilots and PostgreSQL."""

import time
from collections import Counter

import pytest
from queues import backend, jobs, name, pilots

from lab.host import wait_for
from postgres import postgres, postgres_server  # noqa: F401
from provisioner.ledger.store import Ledger
from provisioner.usage import Period

SIZE = ("request_memory = 200", "request_disk = 10000")
FORGED = ('+User = "alice@lab"', "+JobFinishedHookDone = 5", '+ProjectName = "=1+1; ö"')


@pytest.mark.htcondor(JOB_EPOCH_HISTORY="")
def test_each_users_hours_agree_with_condor_history(sandbox, pool, namespace, postgres):  # noqa: F811
    plain, with_epochs = pool.schedd, pool.add_schedd("ap2", {"JOB_EPOCH_HISTORY": "$(SPOOL)/epoch_history"})
    schedds, ledger = (plain, with_epochs), Ledger(postgres.database)
    settings = backend(
        flavors={"four": {"shapes": [{"cpus": 4, "memory": "1Gi", "disk": "1Gi"}]}},
        quota={"pilots": 2},
        budget={"cpu_hours": 1000},
    )
    settings |= {
        "service": {"leader_election": "lab", **postgres.settings()},
        "pilot": {"idle_timeout": "10m"},
    }
    first, second = (sandbox.service(pool, namespace).configure(settings) for _ in range(2))

    def used():
        """CPU seconds, by user."""
        rows = first.json("report", "--since", "1d", "--by", "user")["rows"]
        return {row["user"]: row["used_cpu_hours"] * 3600 for row in rows if not row["idle"]}

    def runs(schedd, cluster):
        return [run for run in ledger.job_runs(f"{cluster}.0") if run.schedd == schedd.name]

    def wait_until_running(schedd, cluster, starts):
        running = f"ClusterId == {cluster} && JobStatus == 2 && NumShadowStarts == {starts}"
        wait_for(lambda: schedd.jobs(f"{running} && time() - JobCurrentStartDate > 1"), "a job to run")

    first.start()
    long = plain.submit(jobs(1, *SIZE, "request_cpus = 2", "accounting_group = physics", seconds=900))
    evicted = plain.submit(jobs(1, *SIZE, seconds=900), user="bob")
    held = with_epochs.submit(jobs(1, *SIZE, seconds=900))
    with_epochs.submit(jobs(1, *SIZE, seconds=900), user="bob")
    wait_for(lambda: len(ledger.unfinished().runs) == 4, "the running jobs to be recorded")
    wait_for(lambda: len(used()) == 2, "their hours to count while they run")
    for schedd, cluster in ((plain, evicted), (with_epochs, held)):
        wait_until_running(schedd, cluster, 1)

    first.kill()
    short = plain.submit(jobs(2, *SIZE, *FORGED, seconds=3), user="bob")
    plain.condor("condor_vacate_job", "-fast", str(evicted))
    with_epochs.condor("condor_vacate_job", "-fast", str(held))
    wait_until_running(with_epochs, held, 2)
    with_epochs.condor("condor_hold", str(held))
    wait_for(lambda: with_epochs.jobs("JobStatus == 5 && RemoteHost is undefined"), "the job to be held")
    with_epochs.condor("condor_release", str(held))
    wait_until_running(plain, evicted, 2)
    plain.condor("condor_rm", str(evicted))
    wait_for(lambda: len(plain.history()) == 3, "three jobs to leave the queue during the outage")
    assert runs(plain, short) == []

    first.start()
    wait_for(lambda: runs(plain, short), "the jobs of the outage to be recorded")
    second.start()
    [budget] = wait_for(lambda: [b for b in second.status()["budgets"] if b["spent"]], "the standby's budget")
    assert (second.status()["acting"], budget["kind"]) == (False, "cpu_hours")
    with_epochs.submit(jobs(2, *SIZE, seconds=2))
    assert first.stop() == 0
    wait_for(lambda: second.status()["acting"], "the handover")
    wait_for(lambda: len(with_epochs.history()) == 2, "the short jobs of the handover")
    wait_until_running(with_epochs, held, 3)
    names = [name(pod) for pod in pilots(namespace)]
    second.reload(backend(drain=True))
    for schedd in schedds:
        schedd.condor("condor_rm", "-constraint", "true")
    wait_for(lambda: not (plain.jobs() or with_epochs.jobs()), "the queues to be empty")
    emptied = time.time()

    def is_all_recorded():
        left, recorded = ledger.unfinished(), ledger.pilots()
        assert not (left.runs or left.pilots)
        last = max(emptied, *(each.ended for each in recorded))
        return all(cursor.until > last for cursor in left.cursors.values()) and all(p.log for p in recorded)

    wait_for(is_all_recorded, "every run and pilot to have its end")

    expected = Counter()
    for schedd in schedds:
        for job in schedd.history():
            found = ledger.job_runs(f"{job['ClusterId']}.{job['ProcId']}")
            found = [run for run in found if run.schedd == schedd.name]
            assert len(found) == job["NumShadowStarts"]
            assert {(run.user, run.memory_mib) for run in found} == {(job["User"], job["MemoryProvisioned"])}
            seconds = sum(run.end - run.start for run in found)
            # An epoch record is written before its shadow has ended, which takes seconds on a busy machine.
            assert seconds == pytest.approx(job["RemoteWallClockTime"], abs=1 + 10 * (len(found) - 1))
            expected[job["User"]] += job["RemoteWallClockTime"] * job["CpusProvisioned"]
    print("CPU seconds in condor_history:", dict(expected), "and in the ledger:", used())
    assert used() == pytest.approx(dict(expected), rel=0.05)
    assert [(run.user, run.project) for run in runs(plain, short)] == [("bob@lab", "=1+1; ö")]
    assert runs(plain, long)[0].accounting_group == "physics"

    recorded = ledger.pilots()
    assert {(each.name, each.cause) for each in recorded} == {(each, "drained") for each in names}
    assert all(
        each.created <= each.placed <= each.started <= each.registered < each.ended for each in recorded
    )
    usage = ledger.usage(Period(min(each.created for each in recorded), time.time()))
    assert [gap.why for gap in usage.gaps] == ["the ledger had not begun"]
    assert usage.unknown.cpu_hours == pytest.approx(0, abs=1e-6)
    assert usage.total.cpu_hours * 3600 == pytest.approx(sum(4 * (p.ended - p.placed) for p in recorded))

    checks = {row["subject"]: row for row in second.json("check")["checks"]}
    assert checks["schedd ap2@lab: history"]["result"] == "ok"
    assert "JOB_EPOCH_HISTORY" in checks["schedd ap1@lab: history"]["remedy"]
    assert "Traceback" not in first.log() + second.log()
