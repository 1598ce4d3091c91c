"""The jobs that people really submit run unchanged, or get their reason. See tests/corpus/README.md."""

import os
from contextlib import suppress
from fnmatch import fnmatch

import pytest
from data_server import serving
from queues import LEAVING, backend

from lab import demo, host
from lab.cases import USER, copy_cases
from lab.host import CHECKOUT, LabError, wait_for

CORPUS = CHECKOUT / "tests" / "corpus"
GIVE_UP_SECONDS = 600
IDLE, RUNNING, COMPLETED, HELD = 1, 2, 4, 5
VARIABLES = {"LANG": "en_US.UTF-8", "IMAGE": "registry.example.org/analysis:1"}
V100 = {"name": "Tesla V100-PCIE-16GB", "capability": 7.0, "memory": "24220Mi", "runtime": 11.2}
FLAVORS = {
    "cpu": {},
    "gpu": {"gpu": V100, "pilot": {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:2,1"}}},
}


# One test with a subtest for each case: parallel workers would each set up a pool for parametrized tests.
@pytest.mark.timeout(GIVE_UP_SECONDS + 300)
@pytest.mark.htcondor(PERIODIC_EXPR_INTERVAL=3, DAGMAN_USER_LOG_SCAN_INTERVAL=1)
def test_corpus(pool, namespace, service, subtests):
    cases = [*copy_cases(CORPUS, pool.schedd), *copy_cases(demo.JOBS, pool.schedd)]
    cases = [case for case in cases if fnmatch(case.name, os.environ.get("CORPUS", "*"))]
    assert cases
    namespace.add_resource("nvidia.com/gpu")
    quota = {"memory": demo.memory_quota(namespace), "pilots_per_group": 4}
    service.configure(LEAVING | backend(flavors=FLAVORS, quota=quota, memory_headroom="128Mi")).start()

    with serving(pool.schedd.home(USER)) as url:
        clusters = {
            case: case.submit(pool.schedd, {**VARIABLES, "DATA_SERVER": f"{url}/{case.name}"})
            for case in cases
        }
        with suppress(LabError):  # the cases that are late fail by name below
            wait_until_settled(clusters, pool, service)

    ads = read_jobs(pool, clusters.values())
    for case, cluster in clusters.items():
        with subtests.test(case.name):
            jobs = ads[cluster]
            if case.expected.reason:
                check_reason(case, jobs, service)
            else:
                check_output(case, jobs)
            if constraint := case.expected.constraint:
                meeting = pool.history(f"ClusterId == {cluster} && ({constraint})")
                assert len(meeting) == len(jobs), f"not true: {constraint}"


def read_jobs(pool, clusters):
    """The jobs' latest ads, by cluster. A job that leaves the queue meanwhile is in the history."""
    found = {cluster: {} for cluster in clusters}
    wanted = f"member(ClusterId, {{{', '.join(map(str, found))}}})"
    for ad in (*pool.jobs(wanted), *pool.history(wanted)):
        found[ad["ClusterId"]][ad["ProcId"]] = ad
    return {cluster: list(ads.values()) for cluster, ads in found.items()}


def wait_until_settled(clusters, pool, service):
    pending = dict(clusters)

    def none_pending():
        ads = read_jobs(pool, pending.values())
        for case, cluster in list(pending.items()):
            if is_settled(case, ads[cluster], service):
                del pending[case]
        return not pending

    wait_for(none_pending, "every case to end or to get its reason", GIVE_UP_SECONDS)


def is_settled(case, jobs, service):
    """Whether more waiting would change nothing, for better or worse."""
    if any(job["JobStatus"] == HELD and not job.get("PeriodicRelease") for job in jobs):
        return True
    if len(jobs) < case.expected.jobs:
        return False
    if all(job["JobStatus"] == COMPLETED for job in jobs):
        return True
    if case.expected.reason:
        return all(job.get("NumJobStarts") or has_reason(case, waiting(service, job)) for job in jobs)
    return case.expected.running and not case.wrong_files()


def waiting(service, job):
    """The reasons and details that `provisioner explain` gives."""
    answer = service.get(f"/explain?job={job['ClusterId']}.{job['ProcId']}").json()
    return [(row["reason"], row["detail"]) for row in answer.get("waiting", [])]


def has_reason(case, rows):
    expected = case.expected
    return bool(rows) and all(reason == expected.reason and expected.detail in text for reason, text in rows)


def check_reason(case, jobs, service):
    states = [(job["JobStatus"], job["NumJobStarts"]) for job in jobs]
    assert states == [(IDLE, 0)] * case.expected.jobs, describe(case, jobs)
    for job in jobs:
        rows = waiting(service, job)
        assert has_reason(case, rows), f"the service says {rows}"


def check_output(case, jobs):
    assert case.expected.files, "a case needs `files` or a `reason`"
    right = (RUNNING, None) if case.expected.running else (COMPLETED, 0)
    states = [(job["JobStatus"], job.get("ExitCode")) for job in jobs]
    assert states == [right] * case.expected.jobs, describe(case, jobs)
    assert case.wrong_files() == [], describe(case, jobs)


def describe(case, jobs):
    """What a user would look at: the hold reasons, and the ends of the error files and of DAGMan's log."""
    logs = [*case.folder.rglob("*.err"), *case.folder.glob("*.dagman.out")]
    lines = [job["HoldReason"] for job in jobs if "HoldReason" in job]
    return "\n".join([*lines, *(f"{log.name}: {text}" for log in logs if (text := host.tail(log, 10)))])
