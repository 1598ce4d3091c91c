"""The negotiator's records and settings, and the claims in slot ads, as they are read."""

import math

import classad2
import pytest

from provisioner.accounting import Account, AccountingGroup, Holding
from provisioner.pool import ads, claims, negotiator
from provisioner.pool.daemon_config import DaemonConfig


def parsed(*records, **settings):
    found = negotiator.numbered_records(classad2.ClassAd(f"[{text}]") for text in records)
    return negotiator.parse(found, DaemonConfig(settings, "NEGOTIATOR"))


def test_records_that_the_bindings_join_into_one_ad_are_told_apart():
    policy, _ = parsed(
        'Name = "a@x"; Priority = 600.0; Name1 = "b@x"; Priority1 = 700; Ceiling1 = 4; Floor1 = 9'
    )
    assert policy.accounts == {"a@x": Account(600), "b@x": Account(700, 4, 4)}


@pytest.mark.parametrize(
    ("text", "priority"),
    [
        *(
            (f"Priority = {bad}", 50)
            for bad in ("0", "-5", '"high"', "undefined", 'real("NaN")', "0.01", "{1}")
        ),
        ("Floor = -3; Ceiling = -1", 50),
        ("Priority = 1e300", negotiator.WORST_PRIORITY),
    ],
)
def test_a_priority_that_cannot_be_right_affects_only_its_owner(text, priority):
    policy, _ = parsed(
        f'Name = "a@x"; {text}', 'Name = "b@x"; Priority = 9', "Name = 7", DEFAULT_PRIO_FACTOR="100"
    )
    assert policy.accounts == {"a@x": Account(priority), "b@x": Account(9)}


GROUPS = [
    f'Name = "{name}"; ConfigQuota = {quota}; SurplusPolicy = "{surplus}"'
    for name, quota, surplus in [
        ("<none>", 0, "byquota"),
        ("Phys", 1, "no"),
        ("Phys.hep", 1, "byquota"),
        ("chem", 0.25, "regroup"),
        ("lost.child", 5, "no"),
    ]
]


def test_groups_are_static_only_if_the_negotiator_has_a_static_quota_for_them():
    policy, _ = parsed(*GROUPS, 'Name = "defunct"', GROUP_QUOTA_PHYS="1", GROUP_PRIO_FACTOR_chem="2 * 20")
    assert policy.groups == {
        "phys": AccountingGroup("Phys", 1),
        "phys.hep": AccountingGroup("Phys.hep", 1, dynamic=True, surplus=True),
        "chem": AccountingGroup("chem", 0.25, dynamic=True, surplus=True, regroup=True, factor=40),
    }


@pytest.mark.parametrize(
    ("submitter", "group", "priority"),
    [
        ("PHYS.Hep.a@x", "phys.hep", 500),
        ("phys.hep@x", "phys", 500),
        ("phys.first.last@x", "phys", 500),
        ("phys@x", "", 500),
        ("a@phys.hep.org", "", 5e6),
        ("chem.a@b@far", "chem", 20),
        ("..@x", "", 500),
        ("", "", 500),
        ("nice-user.chem.a@x", "", 5e9),
    ],
)
def test_a_submitter_without_a_record_gets_the_group_and_the_factor_that_the_negotiator_will_give(
    submitter, group, priority
):
    settings = {"GROUP_PRIO_FACTOR_chem": "40", "ACCOUNTANT_LOCAL_DOMAIN": "x", "REMOTE_PRIO_FACTOR": "1e7"}
    policy, _ = parsed(*GROUPS, **settings)
    assert (policy.group_of(submitter), policy.account(submitter)) == (group, Account(priority))


def test_a_pool_that_counts_slots_gives_only_its_priorities():
    settings = {"NEGOTIATOR_USE_SLOT_WEIGHTS": "true", "NEGOTIATOR.NEGOTIATOR_USE_SLOT_WEIGHTS": "false"}
    policy, warning = parsed(*GROUPS, 'Name = "a@x"; Priority = 9; Ceiling = 1', **settings)
    assert (policy.groups, policy.accounts) == ({}, {"a@x": Account(9)}) and "are not used" in warning


def test_a_concurrency_limit_is_its_own_or_that_of_its_set_or_the_default():
    settings = {
        "Matlab_LIMIT": "3",
        "DB.big_LIMIT": "0",
        "CONCURRENCY_LIMIT_DEFAULT_db": "7",
        "BAD_LIMIT": "x +",
    }
    policy, _ = parsed(**settings)
    limits = [policy.concurrency_limit(name) for name in ("matlab", "db.big", "db.small", "bad", "other")]
    assert limits == [3, 0, 7, math.inf, math.inf]


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        ('"A,db.Big:2.5  c:0 d:x"', (("a", 1), ("db.big", 2.5), ("c", 1), ("d", 1))),
        ('"a.b.c, 1x, <b>, e:nan"', (("e", 1),)),
        ('strcat("a", TARGET.Name)', ()),
    ],
)
def test_a_jobs_concurrency_limits(text, limits):
    assert claims.concurrency_limits(classad2.ClassAd(f"[ConcurrencyLimits = {text}]")) == limits


def test_claims_on_partitionable_and_static_slots_count_for_their_submitters():
    slots = [
        r"""PartitionableSlot = true; Cpus = 3; ChildCpus = {1, 2, 4, 1}; ChildGPUs = {0, undefined, 1};
        ChildRemoteUser = {"a@x", "a@x", "a@x", "b@x"};
        ChildAccountingGroup = {undefined, undefined, undefined, "g, {\"ü\"}@x"}""",
        'Cpus = 8; RemoteUser = "a@x"; AccountingGroup = "g.a@x"',
        "Cpus = 5",
        'PartitionableSlot = true; Cpus = "many"; ChildRemoteUser = 7; ChildCpus = {-1}',
    ]
    found = [classad2.ClassAd(f"[{text}]") for text in slots]
    held = {"a@x": Holding(3, 1, 7), 'g, {"ü"}@x': Holding(1, 0, 1), "g.a@x": Holding(8, 0, 8)}
    assert claims.of_slots(found) == (24, held)
    assert claims.held(ads.lines(found[2])) == ()
