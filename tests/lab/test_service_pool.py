"""Which jobs the service reads, from which schedds."""

import pytest
from queues import (
    NOWHERE,
    backend,
    jobs,
    let_cycles_pass,
    reasons,
    settled_pilots,
    wait_for_history,
    wait_for_reasons,
)

from lab import node
from lab.daemons import new_port
from lab.host import wait_for


def sources(report, kind):
    return {each["name"]: each["ok"] for each in report["sources"] if each["kind"] == kind}


def test_every_schedd_is_served_once_an_anonymous_one_too(pool, namespace, service):
    second, anonymous = pool.add_schedd("ap2"), pool.add_schedd("ap3", anonymous=True)
    for schedd in (pool.schedd, second, anonymous):
        schedd.submit(jobs(1))
    dead = f"{node.ADDRESS}:{new_port()}"
    alias = f"{pool.address}?alias=replica"
    service.configure({"pool": {"collectors": [dead, pool.address, alias]}})
    service.configure({"pilot": {"collectors": [pool.address]}})

    report = service.json("plan")
    assert sources(report, "collector") == {dead: False, pool.address: True, alias: True}
    assert sources(report, "schedd") == {"ap1@lab": True, "ap2@lab": True, "ap3@lab": False}
    assert report["idle_jobs"] == 2
    assert 'authentication = "optional"' in service.command("check").stdout
    assert "ap1@lab#1.0, ap2@lab#1.0" in service.command("explain", "1.0").stderr
    assert service.json("explain", "ap2#1.0")["job"] == "ap2@lab#1.0"

    service.configure({"pool": {"authentication": "optional", "exclude_schedds": "ap2@.*"}})
    assert sources(service.json("plan"), "schedd") == {"ap1@lab": True, "ap3@lab": True}
    service.configure({"pool": {"exclude_schedds": None, "schedd_identities": "nobody@.*"}})
    assert sources(service.json("plan"), "schedd") == {}

    service.configure({"pool": {"schedd_identities": "(condor|root)@.*"}}).start()
    for schedd in (pool.schedd, second, anonymous):
        wait_for_history(schedd, 1)


def test_only_jobs_that_would_use_a_slot_count_and_bad_ones_cost_only_themselves(pool, service):
    project = '+ProjectName = "p"'
    pool.submit(jobs(2, project, "request_memory = 5000"))
    pool.submit(jobs(1, project, "+Base = 2500", "request_memory = Base * 2 + 1"))
    pool.submit(
        jobs(
            1,
            project,
            "request_memory = 5000",
            '+Note = "x\\nJobCount = 999"',
            "requirements = Note =!= 1",
        )
    )
    pool.submit(jobs(5))
    pool.submit(jobs(5, project, "hold = true"))
    for universe in ("scheduler", "local"):
        pool.submit(jobs(1, project, f"universe = {universe}", "requirements = false"))
    for request in ('"lots"', "-5", "undefined", "1/0", "1e30"):
        cluster = pool.submit(jobs(1, project))
        pool.condor("condor_qedit", str(cluster), f"RequestMemory={request}")
    service.configure({"pool": {"job_filter": "ProjectName isnt undefined"}})

    report = service.json("plan")
    assert [(row["memory_mib"], row["wanted"]) for row in report["groups"]] == [(5120, 4)]
    assert reasons(report) == {"pilot_on_its_way": 4, "unsizable": 4, "too_large": 1}
    assert 'RequestMemory is the string "lots"' in [row["detail"] for row in report["unserved"]]
    assert "job filter" in service.json("explain", "4.0")["summary"]
    assert "held" in service.json("explain", "5.0")["summary"]


def test_a_flocking_schedd_counts_only_while_its_submitters_reach_the_pool(pool, service):
    far = pool.add_flocking_schedd("far")
    far.submit(jobs(2))
    service.configure(backend(**NOWHERE)).start()
    wait_for_reasons(service, pilot_on_its_way=2)

    # The schedd's ad outlives its submitters' here, as when its own pool has begun to serve them.
    far.reconfigure({"FLOCK_TO": ""})
    invalidation = 'MyType = "Query"\nTargetType = "Submitter"\nRequirements = true\n'

    def not_flocking():  # until the schedd has read its new settings, it may advertise them again
        pool.condor("condor_advertise", "INVALIDATE_SUBMITTOR_ADS", input=invalidation)
        return reasons(service.status()) == {"not_flocking": 2}

    wait_for(not_flocking, "its jobs to stop counting")


def test_a_frozen_schedd_keeps_its_pilots_and_delays_no_other(pool, namespace, service):
    second = pool.add_schedd("ap2")
    second.submit(jobs(2))
    service.configure(backend(**NOWHERE) | {"pool": {"timeout": "4s"}}).start()
    wait_for_reasons(service, pilot_on_its_way=2)
    second.freeze("schedd")
    pool.submit(jobs(1, "request_cpus = 2"))
    report = wait_for_reasons(service, pilot_on_its_way=1, schedd_unread=2)
    assert sources(report, "schedd") == {"ap1@lab": True, "ap2@lab": False}
    settled_pilots(service, namespace, 3, cycles=6)
    second.resume("schedd")
    wait_for_reasons(service, pilot_on_its_way=3)


@pytest.mark.htcondor(MAX_JOBS_RUNNING=3)
def test_a_schedd_earns_pilots_only_for_the_jobs_that_it_would_start(pool, service):
    curbed = pool.add_schedd("ap2", {"CURB_MATCHMAKING": True})
    curbed.submit(jobs(4))
    pool.submit(jobs(10))
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 3, "schedd_saturated": 11}


def test_unmaterialized_jobs_are_demand_unless_their_number_is_capped(pool, service):
    pool.submit(jobs(100, "max_idle = 2"))
    pool.submit(jobs(100, "max_materialize = 3", "request_cpus = 2"))
    wait_for(lambda: len(pool.jobs()) == 5, "jobs to materialize")
    groups = service.json("plan")["groups"]
    assert [(row["idle_jobs"], row["wanted"]) for row in groups] == [(2, 100), (3, 3)]


def test_a_paid_backend_serves_only_jobs_that_have_waited(pool, service):
    pool.submit(jobs(5))
    pool.condor("condor_qedit", "-constraint", "ProcId < 2", "EnteredCurrentStatus=1700000000")
    report = service.configure(backend(min_job_wait="1h")).json("plan")
    assert reasons(report) == {"pilot_on_its_way": 2, "min_job_wait": 3}


@pytest.mark.htcondor(SCHEDD_INTERVAL=300)
def test_a_restarted_collector_loses_no_schedd_and_one_that_stalled_is_read_again(pool, service):
    service.configure(backend(**NOWHERE)).start()
    pool.submit(jobs(2))
    wait_for_reasons(service, pilot_on_its_way=2)
    pool.restart("collector")
    let_cycles_pass(service, 5)
    assert "no longer lists" not in service.log()
    assert sources(wait_for_reasons(service, pilot_on_its_way=2), "schedd") == {"ap1@lab": True}

    pool.schedd.freeze("schedd")
    let_cycles_pass(service, 4)
    pool.schedd.resume("schedd")
    pool.condor("condor_rm", "-all")
    wait_for_reasons(service)
