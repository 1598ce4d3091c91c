"""Our grants beside the real negotiator's matches, and a full quota that is shared anew on real pilots."""

from collections import Counter
from statistics import fmean

import pytest
from pilot_launcher import job
from queues import (
    NOWHERE,
    backend,
    jobs,
    let_cycles_pass,
    name,
    pilots,
    reasons,
    wait_for_history,
    wait_for_reasons,
)
from test_service_draining import UNTIL_TOLD, busy_pilots, end_job, ending, requests

from lab.host import wait_for

SLOTS = 20
NESTED = {
    "GROUP_NAMES": "physics, physics.hep, physics.astro, Chem",
    "GROUP_QUOTA_physics": 12,
    "GROUP_QUOTA_physics.hep": 8,
    "GROUP_QUOTA_physics.astro": 4,
    "GROUP_QUOTA_chem": 8,
}
IN_GROUPS = {"physics.hep.a": 30, "physics.hep.b": 30, "physics.astro.c": 1, "chem.d": 3}
# The pool's settings, the options of condor_userprio, each submitter's jobs, and what they should get.
CASES = {
    "equal": ({}, [], {"a": 30, "b": 30, "c": 2}, [9, 9, 2]),
    "factors": ({}, ["-setfactor b@lab 3000", "-setfactor c@lab 6000"], dict.fromkeys("abc", 30), [13, 5, 2]),
    "ceiling": ({}, ["-setceiling a@lab 3"], dict.fromkeys("abc", 30), [3, 9, 8]),
    "floor": ({}, ["-setfactor a@lab 100000", "-setfloor a@lab 6"], dict.fromkeys("abc", 30), [6, 7, 7]),
    "nested": (NESTED, ["-setfactor physics.hep.b@lab 3000"], IN_GROUPS, [6, 2, 1, 3]),
    "surplus within a group": (
        NESTED | {"GROUP_ACCEPT_SURPLUS_physics.hep": True},
        [],
        IN_GROUPS,
        [6, 5, 1, 3],
    ),
    "surplus everywhere": (NESTED | {"GROUP_ACCEPT_SURPLUS": True}, [], IN_GROUPS, [8, 8, 1, 3]),
    "dynamic": (
        {"GROUP_NAMES": "x, y", "GROUP_QUOTA_DYNAMIC_x": 0.5, "GROUP_QUOTA_DYNAMIC_y": 0.2},
        [],
        {"x.a": 30, "y.b": 30, "unknown.c": 30},
        [10, 4, 6],
    ),
}
EQUAL = {"equal": (0, 2), "ceiling": (1, 3), "floor": (1, 3), "surplus everywhere": (0, 2)}


def submit(pool, submitter, count, *lines):
    return pool.submit(jobs(count, f'+AccountingGroup = "{submitter}"', *lines, seconds=600))


def granted(service, submitters):
    """Each submitter's jobs have a memory of their own."""
    by_memory = {row["memory_mib"]: row["granted"] for row in service.json("plan")["groups"]}
    return [by_memory.get(1024 * number, 0) for number in range(1, len(submitters) + 1)]


def matched(pool, submitters, slots=SLOTS, cpus=1):
    """What the negotiator gives each of them, of slots that it finds all at once."""

    def cycles():
        return pool.log("NegotiatorLog").count("Finished Negotiation Cycle")

    wait_for(lambda: len(pool.ads("submitters", "IdleJobs > 0")) == len(submitters), "the submitters' ads")
    pool.freeze("negotiator")
    pool.start_static_slots(slots, cpus)
    pool.resume("negotiator")
    before = cycles()
    wait_for(lambda: cycles() > before + 3, "some negotiation cycles")

    def running():
        claimed = Counter(slot["AccountingGroup"] for slot in pool.slots('State == "Claimed"'))
        assert claimed == Counter(f"{ad['AccountingGroup']}@lab" for ad in pool.jobs("JobStatus == 2"))
        return [claimed[f"{submitter}@lab"] for submitter in submitters]

    return wait_for(running, "the matched jobs to run")


@pytest.mark.parametrize("case", CASES)
def test_grants_agree_with_the_negotiators_matches(sandbox, case):
    settings, commands, queue, expected = CASES[case]
    pool = sandbox.pool(settings)
    service = sandbox.service(pool, sandbox.namespace(pool)).configure(backend(quota={"pilots": SLOTS}))
    wait_for(lambda: pool.ads("negotiator"), "the negotiator")
    for command in commands:
        pool.condor("condor_userprio", *command.split())
    for number, (submitter, count) in enumerate(queue.items(), 1):
        submit(pool, submitter, count, f"request_memory = {number}G")
    ours = granted(service, queue)
    if case == "dynamic":
        [finding] = [row for row in service.json("check")["checks"] if "fair share" in row["subject"]]
        assert "group x has a dynamic quota and takes no surplus" in finding["problem"]
    theirs = matched(pool, queue)
    print(f"{case}: ours {ours}, the negotiator's {theirs}")
    assert ours == pytest.approx(expected, abs=1) and sum(ours) == sum(expected) == sum(theirs)
    # Of two equal submitters, the negotiator gives whichever comes first what a third one leaves.
    equal = slice(*EQUAL.get(case, (0, 0)))
    theirs[equal] = [fmean(theirs[equal]) for _ in theirs[equal]]
    assert ours == pytest.approx(theirs, abs=1)


@pytest.mark.htcondor(GROUP_NAMES="x", GROUP_QUOTA_x=4)
def test_a_job_may_exceed_its_groups_quota_but_not_its_submitters_ceiling(pool, service):
    wait_for(lambda: pool.ads("negotiator"), "the negotiator")
    pool.condor("condor_userprio", "-setceiling", "a@lab", "4")
    for number, submitter in enumerate(("a", "x.b"), 1):
        submit(pool, submitter, 3, "request_cpus = 8", f"request_memory = {number}G")
    service.configure(backend(**NOWHERE))
    assert granted(service, "ab") == matched(pool, ["a", "x.b"], slots=3, cpus=8) == [0, 1]


@pytest.mark.htcondor(
    ACCOUNTING_DOMAIN="accounts", GROUP_NAMES="closed", LICENSE_LIMIT=5, CONCURRENCY_LIMIT_DEFAULT_DB=1
)
def test_the_policy_is_read_for_every_name_and_with_use_on_other_slots(pool, service):
    wait_for(lambda: pool.ads("negotiator"), "the negotiator")
    for number in range(1, 25):  # the bindings return more than nine records in another form
        pool.condor("condor_userprio", "-setfactor", f"user{number}@accounts", str(100 * number))
    pool.condor("condor_userprio", "-setceiling", "bob@accounts", "3")
    pool.start_static_slots(2)
    pool.submit(jobs(2, "concurrency_limits = License:2", seconds=600), user="bob")
    wait_for(lambda: len(pool.slots('Activity == "Busy"')) == 2, "bob's jobs to run")
    pool.submit(jobs(9), user="bob")
    pool.submit(jobs(9, "nice_user = true", "concurrency_limits = db.one"))
    submit(pool, "user23", 9, "concurrency_limits = license")
    for submitter in ("closed.x", "a@b", "first.last", "<b>ü"):
        submit(pool, submitter, 2)

    report = service.configure(backend(**NOWHERE)).json("plan")
    rows = {
        row["name"]: (round(row["priority"]), row["cpus"]["held"], row["cpus"]["demand"])
        for row in report["submitters"]
    }
    assert rows == {
        "bob@accounts": (500, 2, 1),
        "nice-user.alice@accounts": (5e9, 0, 1),
        "user23@accounts": (1150, 0, 1),
        "closed.x@accounts": (500, 0, 0),
        **{f"{each}@accounts": (500, 0, 2) for each in ("a@b", "first.last", "<b>ü")},
    }
    assert reasons(report) == {"pilot_on_its_way": 9, "fair_share": 10, "concurrency_limit": 16}
    assert report["warnings"] == []
    explained = service.command("explain", "2.8").stdout
    assert "bob@accounts holds 2 CPUs, and has a ceiling of 3" in explained
    assert "The submitter holds 2 CPUs, wants 1 more, and has a share of 3." in explained


@pytest.mark.htcondor(GROUP_NAMES="small", GROUP_QUOTA_small=2)
def test_without_the_negotiator_the_collectors_ads_are_used_and_then_equal_shares(pool, service):
    def warning():
        [finding] = [row for row in service.json("check")["checks"] if "fair share" in row["subject"]]
        return finding["problem"]

    submit(pool, "small.a", 5)
    wait_for(lambda: pool.ads("negotiator") and pool.ads("any", 'Name == "small"'), "the group's ad")
    assert not warning()
    pool.stop("negotiator")
    assert "(cannot connect: Connection refused), so concurrency limits" in warning()
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 2, "fair_share": 3}
    pool.restart("collector")
    assert warning().endswith("(the collector lists no negotiator), so submitters share equally")


def test_a_larger_job_starts_when_the_first_drained_pilot_has_finished_its_job(pool, namespace, service):
    pool.submit(UNTIL_TOLD.replace("queue 1", "queue 9"))
    service.configure(backend(quota={"pilots": 3})).start()
    before = busy_pilots(pool, 3)
    larger = pool.submit(job("true", request_cpus=2), user="bob")
    [(drained, reason)] = wait_for(lambda: requests(namespace), "a pilot to be asked").items()
    wait_for(lambda: pool.slots("GLIDEIN_ToRetire <= time()"), "the pilot to take no more jobs")
    let_cycles_pass(service, 3)
    assert (reason, list(requests(namespace))) == ("fair_share", [drained])
    report = wait_for_reasons(service, fair_share=6, **{"quota.pilots": 1})
    assert [(row["name"], row["cpus"]) for row in report["submitters"]] == [
        ("alice@lab", {"demand": 6, "held": 3, "share": 1.5}),
        ("bob@lab", {"demand": 2, "held": 0, "share": 1.5}),
    ]
    assert 'submitter_held{resource="cpu",submitter="alice@lab"} 3.0' in service.get("/metrics").text

    end_job(namespace, drained)
    assert ending(namespace, drained) == ("drained", 1)
    done = wait_for_history(pool, 2)
    assert sorted((ad["ClusterId"], ad["NumJobStarts"]) for ad in done) == [(1, 1), (larger, 1)]
    assert [ad["NumShadowStarts"] for ad in pool.jobs("JobStatus == 2")][:2] == [1, 1]
    assert before - {drained} <= {name(pod) for pod in pilots(namespace, "Running")}
    assert not requests(namespace).keys() & (before - {drained})
