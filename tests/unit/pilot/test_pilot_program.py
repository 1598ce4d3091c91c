"""The configuration of pilots, checked with HTCondor's own evaluator."""

import time
from pathlib import Path

import classad2
import htcondor2  # noqa: F401  (it brings stringListMember)
import pytest
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from provisioner.config.loading import SettingsError, validate
from provisioner.expressions import literal, references
from provisioner.model import Flavor, Group, Pilot, Shape
from provisioner.pilot import condor_config, program, slot_template

CPU = Flavor("k", "default", Shape(16, 65536, 102400))
GPU = Flavor("k", "default", Shape(16, 65536, 102400, 4))
SHAPE = Shape(2, 4096, 8192)
HOUR = 3600
OSG = {"profile": "osg", "attributes": {"GLIDEIN_Site": "Here", "GLIDEIN_ResourceName": "Here-1"}}
PRP = {**OSG, "profile": "prp"}


def load(pilot=None, **pool):
    document = {
        "pool": {"collectors": ["cm.example.org"], **pool},
        "pilot": {"image": "image", **(pilot or {})},
        "backends": {"k": {"type": "kubernetes", "namespace": "space"}},
    }
    return validate(document, Path("x.toml"))


def told(pilot=None, name="p1", **terms):
    terms = {"idle_timeout": 300, "reserve_above": None, **terms}
    return program(load(pilot), CPU, Pilot(name, Group("k", "default", SHAPE)), **terms)


def config(program):
    return dict(line.split(" = ", 1) for line in program.env["PILOT_CONFIG"].splitlines())


def starts(settings, job="", flavor=CPU, left=48 * HOUR, **slot):
    now = int(time.time())
    size = {
        "Cpus": 2,
        "Memory": 4096,
        "Disk": 2**23,
        "GLIDEIN_ToRetire": now + 60,
        "GLIDEIN_ToDie": now + left,
    }
    attributes = {**slot_template(settings, flavor).attributes, **size, **slot}
    ad = classad2.ClassAd("[" + "; ".join(f"{name} = {text}" for name, text in attributes.items()) + "]")
    return ad.symmetricMatch(
        classad2.ClassAd(f"[Requirements = true; RequestMemory = 100; RequestDisk = 100; {job}]")
    )


@pytest.mark.parametrize(
    ("job", "hours"),
    [
        ("", 0),
        ('JobDurationCategory = "Medium"', 20),
        ('JobDurationCategory = "long"', 40),
        ('JobDurationCategory = "XLong"', 72),
        ('JobDurationCategory = "XLong"; OriginalTime = 360000', 100),
        ('MaxWallTimeMins = 2 * Base; Base = 60; JobDurationCategory = "Long"', 2),
        ("AllowedExecuteDuration = 10800; MaxWallTimeMins = 6000", 3),
        ('AllowedExecuteDuration = "soon"; MaxWallTimeMins = 1 / 0; JobDurationCategory = 3', 0),
        ("AllowedExecuteDuration = -5; MaxWallTimeMins = 60", 1),
        ("AllowedJobDuration = 7200", 2),
        ("BatchRuntime = 7200", 2),
        ("MaxRuntime = 2 * 3600", 2),
        ("RequestRuntime = 7200", 2),
        ("RequestWalltime = 7200.5", 2),
        ("JOB_EXPECTED_MAX_LIFETIME = 7200", 2),
        ('JobFlavour = "espresso"', 1 / 3),
        ('JobFlavour = "microcentury"', 1),
        ('JobFlavour = "longlunch"', 2),
        ('JobFlavour = "workday"', 8),
        ('JobFlavour = "tomorrow"', 24),
        ('JobFlavour = "testmatch"', 72),
        ('JobFlavour = "nextweek"', 168),
        ('GPUJobLength = "short"', 12),
        ('GPUJobLength = "medium"', 24),
        ('GPUJobLength = "long"', 168),
        ('JobFlavour = "other"; GPUJobLength = {}; MaxRuntime = true; BatchRuntime = [a = 1]', 0),
        # The smallest number; without one, the longest category.
        ("AllowedJobDuration = 360000; MaxRuntime = 7200", 2),
        ('MaxRuntime = 36000; JobFlavour = "espresso"', 10),
        ('JobDurationCategory = "Medium"; GPUJobLength = "long"', 168),
        # The wait on the slot.
        ("DeferralTime = time() + 7200; DeferralPrepTime = 36000; ScheddInterval = 300", 2),
        ("DeferralTime = time() + 7200; DeferralPrepTime = 36000; MaxRuntime = 3600", 3),
        ("DeferralTime = time() - 7200; DeferralPrepTime = 36000; MaxRuntime = 3600", 1),
        ('DeferralTime = "noon"; MaxRuntime = 3600', 1),
    ],
)
def test_a_declared_duration_must_fit(job, hours):
    assert starts(load(), job, left=int(hours * HOUR) + 600)
    assert not starts(load(), job, left=hours * HOUR - 600)


def test_the_operators_duration_replaces_the_built_in_one():
    settings = load({"job_duration": "Hours * 3600"})
    assert not starts(settings, "Hours = 49")
    assert starts(settings, 'Hours = "many"; AllowedExecuteDuration = 1000000')
    assert not starts(settings, "Hours = 47; DeferralTime = time() + 7200")


@pytest.mark.parametrize("pilot", [{}, OSG])
def test_only_a_pilot_that_shares_files_starts_a_job_that_transfers_none(pilot):
    for mode, expected in (("NO", False), ("no", False), ("YES", True), ("IF_NEEDED", True)):
        job = f'ProjectName = "P"; ShouldTransferFiles = "{mode}"'
        assert starts(load(pilot), job) is expected
        assert starts(load({**pilot, "htcondor_config": {"filesystem_domain": "example.org"}}), job)


def test_start():
    assert starts(load(), "RequestGPUs = 0")
    assert starts(load(), "RequestGPUs = undefined")
    assert not starts(load(), "RequestGPUs = 1")
    assert not starts(load(), "RequestCpus = 3")
    assert not starts(load(), GLIDEIN_ToRetire=1)
    assert starts(load(), "RequestGPUs = 1", GPU, GPUs=1)
    assert not starts(load(), "", GPU, GPUs=1)
    assert not starts(load({"start": 'TARGET.Owner == "a"'}), 'Owner = "b"')
    assert not starts(load(), 'SingularityImage = "x"')
    assert starts(load({"containers": "required"}), 'SingularityImage = "x"')


def test_the_job_filter_is_about_the_job():
    assert starts(load(job_filter="Memory == 1"), "Memory = 1")
    assert not starts(load(job_filter="Memory == 4096"), "Memory = 1")
    assert starts(load({"start_includes_job_filter": False}, job_filter="false"))


def test_reservation():
    lines = config(told(reserve_above=Shape(1, 3072, 4096)))
    slot = {name: lines[f"SLOT1_{name}"] for name in ("PilotReserved", "PilotOwnShape")}
    slot["PilotStartTime"] = int(time.time())
    own = "RequestCpus = 2; RequestMemory = 3073; RequestDisk = 4194305"
    assert starts(load(), own, **slot)
    for smaller in ("RequestCpus = undefined", "RequestMemory = 3072", "RequestDisk = 4194304"):
        assert not starts(load(), f"{own}; {smaller}", **slot)
    for lapse in (
        ("JobStarts", 1),
        ("NumDynamicSlots", 1),
        ("PilotStartTime", 1),
        ("PartitionableSlot", "undefined"),
    ):
        assert starts(load(), **dict([*slot.items(), lapse]))
    for empty_for, reserved in ((0, True), (121, False)):
        used = {"JobStarts": 1, "NumDynamicSlotsTime": int(time.time()) - empty_for}
        assert starts(load(), **slot | used) is not reserved
    assert config(told())["SLOT1_PilotReserved"] == "false"


@pytest.mark.parametrize("pilot", [{}, OSG, {**PRP, "prp_match_namespace": True}])
def test_start_reads_only_the_template_the_clock_and_the_job(pilot):
    attributes = slot_template(load(pilot, job_filter="Owner == MY.User"), GPU).attributes
    read = {name for scope, name in references(attributes["START"]) if scope != "target"}
    assert read - set(attributes) == {"GLIDEIN_ToRetire", "GLIDEIN_ToDie"}


def test_declared_attributes_win_in_any_case_and_are_certain():
    template = slot_template(load({"attributes": {"arch": "aarch64", "OPSYSANDVER": "Rocky9"}}), CPU)
    assert (template.attributes["Arch"], template.attributes["OpSysAndVer"]) == ('"aarch64"', '"Rocky9"')
    assert "arch" not in template.attributes
    assert "OpSysAndVer" not in template.assumed
    assert "HasFileTransferPluginMethods" in template.assumed
    assert "HasSIF" not in slot_template(load({"containers": "auto"}), CPU).attributes


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('$()"\\\n')))
@example("$(A) $ENV(HOME) \\")
@hypothesis_settings(derandomize=True, deadline=None, database=None)
def test_text_stays_text(text):
    setting = condor_config.value(literal(text))
    assert not {"$", "\n", "\r"} & set(setting)
    assert classad2.parseOne(f"A = {setting}\nB = 1\n", classad2.ParserType.Old).eval("A") == text


def test_each_pilot_takes_a_port_of_the_range():
    pilot = {"ccb": ["a.example.org:9618?sock=x", "[::1]"], "ccb_port_range": [9700, 9701]}
    found = {config(told(pilot, f"p{number}"))["CCB_ADDRESS"] for number in range(20)}
    assert found == {f"a.example.org:{port}, [::1]:{port}" for port in (9700, 9701)}


@pytest.mark.parametrize(
    ("pilot", "job", "expected"),
    [
        (OSG, "", True),
        (OSG, "ProjectName = undefined", False),
        (OSG, 'DESIRED_SITES = "There, Here"', True),
        (OSG, 'DESIRED_Sites = "There"', False),
        (OSG, 'UNDESIRED_Sites = "Here"', False),
        (OSG, "Want_MPI = true", False),
        ({**OSG, "osg_project": "Q"}, "", False),
        ({**OSG, "osg_pool": "ospool"}, "ITB_Sites = true", False),
        ({**OSG, "osg_pool": "itb-ospool"}, "", False),
        ({**PRP, "prp_match_namespace": True}, 'RequestK8SNamespace = "^spa"', True),
        ({**PRP, "prp_match_namespace": True}, "", False),
    ],
)
def test_stock_images_bring_their_own_start(pilot, job, expected):
    assert starts(load(pilot), f'ProjectName = "P"; {job}') is expected


def test_osgs_rule_for_long_jobs_outlasts_the_operators_duration():
    job = 'ProjectName = "P"; JobDurationCategory = "Long"'
    assert not starts(load({**OSG, "job_duration": "1"}), job, left=39 * HOUR)


@pytest.mark.parametrize("pilot", [OSG, PRP])
def test_stock_images_join_osgs_pool_only_when_it_is_named(pilot):
    own = told(pilot)
    assert (own.env["POOL"], own.env["ENABLE_REMOTE_SYSLOG"]) == ("pool.invalid", "false")
    assert own.env["CONDOR_HOST"] == config(own)["COLLECTOR_HOST"] == "cm.example.org"
    named = told({**pilot, "osg_pool": "ospool"})
    assert (named.env["POOL"], named.env["CONDOR_HOST"]) == ("ospool", "")
    assert "COLLECTOR_HOST" not in config(named)


def test_the_derived_image_gets_its_environment():
    program = told({**PRP, "prp_app_name": "osg-wn", "lifetime": "2h"}, wait=601)
    assert program.env.items() >= {
        "K8S_NAMESPACE": "space", "K8S_PROVISIONER_NAME": "osg-wn", "NUM_CPUS": "2", "MEMORY": "4096",
        "DISK": "8388608", "NUM_GPUS": "0", "ACCEPT_JOBS_FOR_HOURS": "2", "ACCEPT_IDLE_MINUTES": "11",
    }.items()  # fmt: skip
    assert (program.token_path, program.user) == ("/etc/condor/tokens.d/prp-wn.token", None)


def test_a_namespace_that_only_the_credentials_name_is_left_to_the_pod():
    pilot = {"image": "image", **PRP, "prp_match_namespace": True}
    document = {"pool": {"collectors": ["cm"]}, "pilot": pilot, "backends": {"k": {"type": "kubernetes"}}}
    settings = validate(document, Path("x.toml"))
    one = Pilot("p1", Group("k", "default", SHAPE))
    made = program(settings, CPU, one, idle_timeout=300, reserve_above=None)
    assert "K8S_NAMESPACE" not in made.env
    assert "SLOT1_K8SNamespace" not in config(made)
    assert "K8SNamespace" in slot_template(settings, CPU).assumed


@pytest.mark.parametrize(
    ("pilot", "message"),
    [
        ({"attributes": {"memory": 1}}, "sets memory itself"),
        ({"attributes": {"Sites": ["a"]}}, "write a list as one string"),
        ({"htcondor_config": {"STARTD.Start": "true"}}, "use the key `start`"),
        ({"htcondor_config": {"A": "b \\"}}, "backslash"),
        ({"ccb_port_range": [2, 1]}, "not a range of ports"),
        ({"osg_pool": "ospool"}, 'set profile = "osg"'),
        ({"profile": "osg"}, "needs GLIDEIN_Site"),
        ({**OSG, "attributes": {**OSG["attributes"], "GLIDEIN_Site": "$(id)"}}, "needs GLIDEIN_Site"),
        ({**OSG, "lifetime": "90m"}, "lifetime: .* whole hours"),
        ({**PRP, "retirement": "0"}, "retirement: .* at least one"),
        ({**OSG, "idle_timeout": "90s"}, "whole minutes"),
        ({**OSG, "cvmfsexec": True}, "nothing to mount"),
        ({**OSG, "osg_pool": "ospool", "ccb": ["a.example.org"]}, "brokers of its own"),
        ({**OSG, "collectors": ["cm-1.ospool.osg-htc.org"]}, 'set osg_pool = "ospool"'),
    ],
)
def test_refusals(pilot, message):
    with pytest.raises(SettingsError, match=message):
        load(pilot)
