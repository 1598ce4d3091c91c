"""Times and rules in what a schedd answers."""

import asyncio
import math
import time
from types import SimpleNamespace

import classad2
import pytest

from provisioner.model import RunningLimit, Timing
from provisioner.pilot import slot_template
from provisioner.pool import ads, kept_answer, policy, policy_reader, vanilla_start
from provisioner.pool.access import PoolError
from provisioner.pool.classes import ClassMaker, merged
from provisioner.pool.collector import Schedd
from provisioner.pool.fitting import FlavorDescription, fit_all
from provisioner.pool.policy import Config, Policy, Records
from provisioner.simulation.runs import default_settings
from provisioner.simulation.service import flavors_of

SCHEDD = Schedd("ap", "", "[]", None, (25, 14, 1))
DEFERRED = (
    "Requirements = TARGET.HasJobDeferral"
    " && (((time() + ScheddInterval) >= (DeferralTime - DeferralPrepTime))"
    " && (time() < (DeferralTime + DeferralWindow))); DeferralPrepTime = 60; DeferralWindow = 9;"
    " ScheddInterval = 300"
)


def classes(*texts, rules=None, needed=(), ordered=False, now=1000):
    maker = ClassMaker(SCHEDD, rules or Policy(), needed, now)
    found = [
        classad2.ClassAd(f'[JobCount = 2; JobIds = "{number}.0 {number}.1"; {text}]')
        for number, text in enumerate(texts, 9)
    ]
    return [
        part.job_class for part in merged(maker.part(ad, ads.lines(ad), (), ordered=ordered) for ad in found)
    ]


def test_jobs_that_differ_only_in_their_times_are_one_class():
    times = ("DeferralTime = 5000", "DeferralTime = QDate + 60 * 60; QDate = 2400", "")
    [found] = classes(*(f"{DEFERRED}; {each}" for each in times))
    assert (found.count, found.first_job, found.slot_attributes) == (6, "9.0", {"hasjobdeferral"})
    assert found.timings == (
        Timing(2, 4640, 5009, 5000, 60, first_job="9.0"),
        Timing(2, 5640, 6009, 6000, 60, first_job="10.0"),
        Timing(2, math.inf, math.inf, math.inf, 60, first_job="11.0"),
    )
    assert "time()" not in found.ad


@pytest.mark.parametrize(
    "time", ["time() + 60", "CurrentTime + 60", '"soon"', "1 / 0", "A + A; A = B + B; B = 1", "1 +undefined"]
)
def test_a_time_that_is_no_fixed_number_is_left_to_the_requirements(time):
    [found] = classes(f"{DEFERRED}; DeferralTime = {time}")
    assert not found.timings
    assert "time() + ScheddInterval" in found.ad


def test_a_time_stays_in_the_ad_if_the_job_reads_it():
    texts = [f"{DEFERRED}; DeferralTime = {time}; RequestMemory = DeferralTime" for time in (5000, 6000)]
    assert len(classes(*texts)) == 2


@pytest.mark.parametrize(("prep", "durations"), [(60, [360]), (200_000, [200_300, 600])])
def test_jobs_stay_one_class_although_pilots_count_their_wait(prep, durations):
    settings, now = default_settings(), int(time.time())
    flavor = flavors_of(settings)[0]
    template = slot_template(settings, flavor)
    needed = {name for text in template.attributes.values() for _, name in ads.references(text)}
    job = f"{DEFERRED}; DeferralPrepTime = {prep}; RequestMemory = 1; RequestDisk = 1"
    texts = (f"{job}; DeferralTime = {now + start}" for start in (10**6, 10**7, 600))
    jobs = [(each.ad, [flavor.id]) for each in classes(*texts, needed=needed, now=now)]
    fits = fit_all(jobs, [FlavorDescription(flavor, template)])
    assert [fit[flavor.id].duration for fit in fits] == pytest.approx(durations, abs=120)


def test_only_a_cool_down_that_is_not_over_counts():
    [found] = classes("JobCoolDownExpiration = 999", "JobCoolDownExpiration = 1000", "")
    assert (found.count, found.timings) == (6, (Timing(2, cool_down=1000, first_job="10.0"),))


def test_priorities_come_before_ids_in_the_order_of_a_queue():
    texts = ("JobPrio = 0", "JobPrio = 5; A = 1", "JobPrio = -1; PreJobPrio1 = 1; A = 2", "JobPrio = -3")
    found = classes(*texts, ordered=True)
    assert [(each.first_job, each.count) for each in sorted(found, key=lambda each: each.places)] == [
        ("11.0", 2),
        ("10.0", 2),
        ("9.0", 4),
    ]


def test_a_class_counts_against_the_limits_of_its_user_and_project():
    users = ['[User = "a@x"; MaxJobsRunning = 5; NumRunning = 3; NumSuspended = 1]', '[User = "b@x"]']
    projects = ['[Name = "Physics"; MaxJobsRunning = 0]', '[Name = "odd"; MaxJobsRunning = "many"]']
    limits = policy.parse_limits(*([classad2.ClassAd(text) for text in some] for some in (users, projects)))
    assert limits == {"user a@x": RunningLimit(5, 4), "project physics": RunningLimit(0, 0)}
    texts = ('User = "a@x"; ProjectName = "PHYSICS"', 'User = "b@x"; ProjectName = "odd"')
    found = classes(*texts, rules=Policy(records=Records(limits)))
    assert [each.running_limits for each in found] == [("user a@x", "project physics"), ()]


@pytest.mark.parametrize(
    ("version", "settings", "limit"),
    [
        ((25, 11, 0), {}, 20),
        ((25, 10, 9), {}, None),
        ((), {}, None),
        ((26, 0, 0), {"SCHEDD_ENABLE_PER_USER_MATCH_LIMITS": "False"}, None),
        ((26, 0, 0), {"schedd.max_concurrent_uploads_per_user": "7"}, 7),
        *(
            ((26, 0, 0), {policy.MATCH_LIMIT: text}, None)
            for text in ("0", "4/5", "((", "lots", "Not defined")
        ),
    ],
)
def test_the_match_limit_needs_both_the_version_and_the_setting(version, settings, limit):
    assert policy.parse_config({policy.MATCH_LIMIT: "100/5"} | settings, version).match_limit == limit


def test_clauses_of_start_vanilla_universe_that_cannot_be_evaluated_count_as_true():
    start = vanilla_start.usable_clauses(
        'SCHEDD.Load < 2 && JOB.ProcId < 5 && Bare && owner.JobsHeld < 3 && JOB.Site != "JOB.x"'
        " && SLOT.Cpus > OWNER.JobsIdle"
    )
    assert vanilla_start.job_attributes(start) == ["Site"]
    assert vanilla_start.for_owner(start, None) == ("", '(MY.Site != "JOB.x")')
    owner = {"jobsheld": "2", "jobsidle": "7"}
    assert vanilla_start.for_owner(start, owner) == ("", '(MY.Site != "JOB.x") && (TARGET.Cpus > 7)')
    assert vanilla_start.for_owner(start, owner | {"jobsheld": "3"}) == ("owner.JobsHeld < 3", "")
    assert vanilla_start.usable_clauses("JOB.A && (") == ()


def test_rules_that_cannot_be_read_are_asked_for_seldom_and_then_forgotten(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(kept_answer, "time", clock)
    known, calls = Policy(Config(20), Records({"user a": RunningLimit(1, 1)})), []

    async def call(function, *arguments):
        calls.append(function)
        if clock.now > 20:
            raise PoolError("no answer")
        return known.config if function is policy.read_config else known.records

    reader = policy_reader.PolicyReader()

    def at(now):
        clock.now = now
        calls.clear()
        asyncio.run(reader.refresh(call, SCHEDD))
        return len(calls), reader.latest

    assert [at(now) for now in (0, 15, 30, 45)] == [(2, known), (1, known), (1, known), (0, known)]
    assert at(700) == (2, Policy())
    assert "no answer" in reader.problem
