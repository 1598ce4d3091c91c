"""Sizes and verdicts for real forms of job, against the slot ad that a pilot would advertise."""

import time

import classad2
import pytest

from offers import OSG, fit_of
from provisioner import sizes
from provisioner.model import Shape, SlotAd
from provisioner.pool import ads, slots

USUAL = (
    '(TARGET.Arch == "X86_64") && (TARGET.OpSys == "LINUX")'
    ' && (versionGE(split(TARGET.CondorVersion)[1], "25.12.0") || (TARGET.Disk >= RequestDisk))'
    " && (TARGET.Memory >= RequestMemory) && (TARGET.HasFileTransfer)"
)
ON_GPU = "countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs"
T4 = {"name": "Tesla T4", "capability": 7.5, "memory": "15000Mi"}
A100 = {"name": "NVIDIA A100", "capability": 8.0, "memory": "40Gi", "runtime": 12.4}


def fit(job="", needs="true", real=(), **flavor):
    ad = classad2.ClassAd(
        f"[RequestCpus=1; RequestMemory=128; RequestDisk=1024; Requirements=({needs}) && {USUAL}]"
    )
    ad.update(classad2.ClassAd(f"[{job}]"))
    return fit_of(ad, real, **flavor)


def real_ad(*asked, **attributes):
    return SlotAd(str(attributes), attributes, frozenset({*asked, *attributes}))


CMS_CPUS = (
    "RequestCpus = WMCore_ResizeJob ? (!isUndefined(Cpus) ? RequestResizedCpus : JobCpus) : OriginalCpus;"
    "RequestResizedCpus = (Cpus > MaxCores) ? MaxCores : ((Cpus < MinCores) ? MinCores : Cpus);"
    "JobCpus = OriginalCpus; OriginalCpus = 4; MinCores = 2; MaxCores = 8;"
    "RequestMemory = 2000 + 500 * (WMCore_ResizeJob ? RequestCpus - OriginalCpus : 0);"
)


@pytest.mark.parametrize(
    ("job", "shape"),
    [
        (
            "RequestMemory = ifthenelse(MemoryUsage =!= UNDEFINED, MemoryUsage, (ImageSize + 1023) / 1024);"
            "ImageSize = 2500000; RequestDisk = DiskUsage; DiskUsage = 40",
            (1, 2560, 1024, 0),
        ),
        (
            "RequestDisk = MAX({1024, (TransferInputSizeMB + 1) * 1.25}) * 1024; TransferInputSizeMB = 2000",
            (1, 1024, 2560, 0),
        ),
        ("RequestMemory = 4096; RequestDisk = 16 * 1024 * 1024", (1, 4096, 16384, 0)),
        ("RequestMemory = 5000", (1, 5120, 1024, 0)),
        ("RequestMemory = 5001", (1, 5120, 1024, 0)),
        ("RequestMemory = min({Base * 2, 6000}); Base = 4000", (1, 6144, 1024, 0)),
        (
            "RequestMemory = ifthenelse(isUndefined(MemoryUsage), 2000, int(3 * MemoryUsage))",
            (1, 2048, 1024, 0),
        ),
        (
            "RequestMemory = ifthenelse(isUndefined(MemoryUsage), 2000, int(3 * MemoryUsage));"
            "MemoryUsage = 2000",
            (1, 6144, 1024, 0),
        ),
        (
            "RequestMemory = ifThenElse(MemoryUsage =!= undefined, MAX({MemoryUsage * 3/2, 2000}), 2000)",
            (1, 2048, 1024, 0),
        ),
        (CMS_CPUS + "WMCore_ResizeJob = false", (4, 2048, 1024, 0)),
        (CMS_CPUS + "WMCore_ResizeJob = true", (4, 2048, 1024, 0)),
        ("RequestGPUs = 0; GPUsMinMemory = undefined", (1, 1024, 1024, 0)),
        ("RequestGPUs = UNDEFINED; RequestMemory = 3 * 1000; RequestDisk = 3 * 1000000", (1, 3072, 3072, 0)),
        ("RequestMemory = TARGET.Memory; RequestCpus = TARGET.TotalCpus", (1, 1024, 1024, 0)),
        ("RequestMemory = 1500 * TARGET.Cpus; RequestCpus = 4", (4, 6144, 1024, 0)),
        ("requestcpus = 7; RequestMemory = 1024.5", (8, 1280, 1024, 0)),
        ("RequestCpus = 0; RequestMemory = 0", (1, 1024, 1024, 0)),
    ],
)
def test_sizes(job, shape):
    found = fit(job)
    assert (found.verdict, found.shape) == ("yes", shape)


@pytest.mark.parametrize(
    ("job", "reason", "detail"),
    [
        ('RequestMemory = "4GB"', "unsizable", 'RequestMemory is the string "4GB"'),
        ("RequestMemory = undefined", "unsizable", "RequestMemory is undefined"),
        ("RequestCpus = -1", "unsizable", "RequestCpus is -1"),
        ("RequestDisk = 1 / 0", "unsizable", "RequestDisk = 1 / 0 is an error"),
        ("RequestMemory = A; A = B; B = A", "unsizable", "RequestMemory = A is"),
        ('RequestMemory = real("INF")', "unsizable", "RequestMemory"),
        ("RequestMemory = [a = 1]", "unsizable", "is [ a = 1 ]"),
        ("RequestMemory = TARGET.Memory - 70000", "unsizable", "TARGET.Memory - 70000 is -"),
        ("MaxWallTimeMins = 1e300", "too_long", f"declares {2**50} s"),
        ("RequestCpus = 64", "too_large", "RequestCpus is 64, and a pilot has at most 16"),
        ("RequestMemory = 1e30", "too_large", "RequestMemory"),
        ("RequestGPUs = 1", "other_kind", "needs 1 GPU"),
        ('JobDurationCategory = "XLong"; OriginalTime = 1209600', "too_long", "declares 1209600 s"),
        ("MaxWallTimeMins = Hours * 60; Hours = 49", "too_long", "declares 176400 s"),
        ("AllowedExecuteDuration = 48 * 3600", "too_long", "declares 172800 s"),
        ('SingularityImage = "/cvmfs/x"', "no_match", "the pilot's requirement (TARGET.SingularityImage"),
    ],
)
def test_jobs_that_no_pilot_could_run(job, reason, detail):
    found = fit(job)
    assert (found.verdict, found.reason) == ("no", reason)
    assert detail in found.detail


@pytest.mark.parametrize(
    ("needs", "verdict"),
    [
        ('stringListMember(TARGET.Arch, "X86_64,ppc64le")', "yes"),
        ('stringListMember(TARGET.Arch, "aarch64")', "no"),
        ('stringListMember(GLIDEIN_Site, "ISI,Here")', "yes"),
        ('GLIDEIN_Site != "Here"', "no"),
        ('GLIDEIN_ResourceName != "MWT2"', "unknown"),
        ("IS_GLIDEIN =?= True", "yes"),
        ('IS_GLIDEIN =?= "False"', "no"),
        ("HAS_SINGULARITY =?= TRUE", "no"),
        ("TARGET.HasContainer && TARGET.HasSIF", "no"),
        ("HAS_CVMFS_singularity_opensciencegrid_org =?= True", "unknown"),
        ('Microarch >= "x86_64-v3"', "unknown"),
        ('HAS_AVX2 == True && Arch == "aarch64"', "no"),
        ('stringListIMember("https", TARGET.HasFileTransferPluginMethods)', "yes"),
        ('stringListIMember("osdf", TARGET.HasFileTransferPluginMethods)', "unknown"),
        ('eval("TARGET.HasFoo")', "unknown"),
        ('TARGET["HasFoo"]', "unknown"),
        ("MY.Nope", "no"),
        ("MemoryUsage > 5", "no"),
        ("false", "no"),
        ("TARGET.GLIDEIN_ToDie - time() > 3600", "yes"),
    ],
)
def test_verdicts(needs, verdict):
    assert fit(needs=needs, pilot={"attributes": {"GLIDEIN_Site": "Here"}}).verdict == verdict


@pytest.mark.parametrize(("containers", "verdict"), [("off", "no"), ("auto", "unknown"), ("required", "yes")])
def test_container_jobs(containers, verdict):
    assert (
        fit(needs="TARGET.HasContainer && TARGET.HasDockerURL", pilot={"containers": containers}).verdict
        == verdict
    )


def test_requirements_that_ask_for_more_than_the_requests_get_a_larger_pilot():
    found = fit(needs="TARGET.Cpus >= 7 && TotalMemory > 9000")
    assert (found.verdict, found.shape, found.reserve) == ("yes", (8, 10240, 1024, 0), False)
    assert fit(needs="TARGET.Cpus == 4").shape.cpus == 4
    assert fit(needs="TARGET.Cpus >= 17").verdict == "no"


def test_a_clause_about_several_sizes_gets_no_more_than_it_asks_for():
    needs = '(TARGET.Cpus >= 4 && TARGET.Memory > 8000) || Arch == "aarch64"'
    assert fit(needs=needs).shape == (4, 8192, 1024, 0)
    assert fit("RequestGPUs = 1", needs, gpu=T4, max={"gpus": 4}).shape == (4, 8192, 1024, 1)


def test_a_job_that_takes_what_is_left_of_a_slot_gets_one_with_something_left():
    found = fit("RequestMemory = TARGET.Memory - 2000")
    assert (found.verdict, found.shape, found.reserve) == ("yes", (1, 3072, 1024, 0), False)
    assert found.need.memory_mib == 3072


def test_a_resizable_job_gets_the_cpus_with_which_it_ends_in_time():
    job = CMS_CPUS + "WMCore_ResizeJob = true; MaxWallTimeMins = OneCoreMins / RequestCpus; OneCoreMins = "
    found = fit(job + "16200")
    assert (found.verdict, found.shape, found.duration) == ("yes", (6, 3072, 1024, 0), 2700 * 60)
    assert fit(job + "24000").reason == "too_long"  # even on its MaxCores


def test_the_pilots_side_of_the_match():
    start = 'stringListMember(MY.GLIDEIN_Site, TARGET.DESIRED_Sites ?: "Here")'
    settings = {"start": start, "attributes": {"GLIDEIN_Site": "Here"}}
    assert fit('DESIRED_SITES = "There, Here"', pilot=settings).verdict == "yes"
    refused = fit('DESIRED_Sites = "There"', pilot=settings)
    assert (refused.verdict, "the pilot's requirement stringListMember" in refused.detail) == ("no", True)


def test_a_job_filter_is_about_the_job_even_where_the_slot_has_the_same_name():
    assert fit('Arch = "mine"', job_filter='Arch == "mine" && MY.RequestCpus < 2').verdict == "yes"
    found = fit("RequestCpus = 2", job_filter="true && RequestCpus < 2")
    assert (found.reason, found.detail) == ("filtered", "the job filter RequestCpus < 2 is not true")


def test_durations():
    assert fit('JobDurationCategory = "Long"').duration == 40 * 3600
    assert fit('JobDurationCategory = "Long"', pilot={"retirement": "1h"}).reason == "too_long"
    assert fit("Hours = 3", pilot={"job_duration": "Hours * 3600"}).duration == 3 * 3600


def test_one_real_yes_is_enough_and_a_real_no_is_marked_as_learned():
    has, lacks, not_asked = real_ad(has_x="true"), real_ad("has_x"), real_ad(other="1")
    found = fit(needs="HAS_X", real=[lacks, has])
    assert (found.verdict, found.refused_by) == ("yes", {lacks.id})
    found = fit(needs="HAS_X", real=[lacks])
    assert (found.verdict, found.learned) == ("no", True)
    assert fit(needs="HAS_X", real=[not_asked]).verdict == "unknown"
    assert fit(needs="HAS_X =!= true", real=[has]).learned
    assert not fit(needs='Arch == "aarch64"', real=[has]).learned


def test_a_request_that_reads_an_unknown_attribute_earns_a_trial():
    assert fit("RequestMemory = TARGET.PerCore * 2").verdict == "unknown"
    assert fit("RequestMemory = TARGET.PerCore * 2", real=[real_ad(percore="2000")]).shape.memory_mib == 4096


@pytest.mark.parametrize(
    ("job", "verdict", "models"),
    [
        ("RequireGPUs = Capability >= GPUsMinCapability; GPUsMinCapability = 7.0", "yes", ()),
        ("RequireGPUs = Capability >= GPUsMinCapability; GPUsMinCapability = 8.0", "yes", ("NVIDIA A100",)),
        ("RequireGPUs = Capability <= GPUsMaxCapability; GPUsMaxCapability = 7.5", "yes", ("Tesla T4",)),
        ("RequireGPUs = GlobalMemoryMb >= GPUsMinMemory; GPUsMinMemory = 16000", "yes", ("NVIDIA A100",)),
        ('RequireGPUs = (Capability =!= 8.0) && !regexp("A100|A30", DeviceName)', "yes", ("Tesla T4",)),
        (
            "RequireGPUs = MaxSupportedVersion >= GPUsMinRuntime; GPUsMinRuntime = 12010",
            "yes",
            ("NVIDIA A100",),
        ),
        ("RequireGPUs = MaxSupportedVersion >= 13000", "unknown", ("Tesla T4",)),
        ("RequireGPUs = Capability > 8 && ECCEnabled", "no", ()),
        ("RequireGPUs = Capability > 7.5; GPUsMinCapability = 9.0", "yes", ("NVIDIA A100",)),
    ],
)
@pytest.mark.parametrize("needs", [ON_GPU, "TARGET.GPUs > 0"])
def test_gpu_models(job, needs, verdict, models):
    found = fit(f"RequestGPUs = 1; {job}", needs, gpu=[T4, A100])
    assert (found.verdict, found.gpu_models) == (verdict, models)


def test_any_gpu_is_unknown_until_a_pilot_shows_it():
    job = "RequestGPUs = 2; RequireGPUs = Capability >= 8"
    flavor = {"gpu": "amd.com/gpu", "max": {"gpus": 4}}
    assert fit(job, ON_GPU, **flavor).verdict == "unknown"
    found = fit(job, ON_GPU, [real_ad("capability", gpus_capability="8.6")], **flavor)
    assert (found.verdict, found.shape.gpus) == ("yes", 2)
    assert fit(job, ON_GPU, [real_ad("capability", gpus_capability="7.0")], **flavor).learned
    assert fit(**flavor).reason == "other_kind"


def test_a_gpu_request_that_depends_on_the_slot():
    job = "RequestGPUs = countMatches(Big, TARGET.AvailableGPUs) > 0 ? 1 : 2; Big = GlobalMemoryMb > 20000"
    assert fit(job, gpu=A100, max={"gpus": 2}).shape.gpus == 1
    assert fit(job, gpu=T4, max={"gpus": 2}).shape.gpus == 2


def test_the_smallest_fixed_shape_that_holds_a_job():
    shapes = [{"cpus": 48, "memory": "96Gi"}, {"cpus": 16, "memory": "32Gi"}]
    assert fit("RequestCpus = 2", shapes=shapes).shape.cpus == 16
    assert fit("RequestMemory = 40000", shapes=shapes).shape.cpus == 48
    assert fit("RequestCpus = 49", shapes=shapes).reason == "too_large"
    assert fit(CMS_CPUS + "WMCore_ResizeJob = true", shapes=shapes).need.cpus == 8


def test_rounding_adds_at_most_a_third_and_agrees_with_the_reservation():
    largest = Shape(100, 70_000, 10**6, 8)
    for size in range(1, 70_001, 7):
        need = Shape(1 + size % 100, size, size * 3, size % 9)
        shape = sizes.round_up(need, largest)
        assert largest.holds(shape)
        assert shape.holds(need)
        for asked, given, floor, below in zip(need, shape, sizes.FLOOR, sizes.rung_below(shape), strict=True):
            assert given <= max(floor, asked * 4 / 3)
            assert asked > below or below == 0


def test_a_string_cannot_pose_as_another_attribute():
    ad = classad2.ClassAd({"JobCount": 1, "Note": 'x"; JobCount = 9\nJobCount = 8', "odd = name": 2})
    assert ads.lines(ad)["jobcount"] == "1"
    assert classad2.ClassAd(ads.ad_text(ads.lines(ad)))["note"] == ad["Note"]


def test_a_real_gpu_applies_only_to_its_own_model():
    job = "RequestGPUs = 1; RequireGPUs = Capability >= 8"
    for name, capability, memory in (
        ("Tesla T4", 7.5, 14900),
        ("T4", 7.5, 14900),
        ("A100-PCIE", 8, 40000),
        ("H100", 9, 80000),
    ):
        shown = {
            "gpus_devicename": f'"{name}"',
            "gpus_capability": str(capability),
            "gpus_globalmemorymb": str(memory),
        }
        found = fit(job, ON_GPU, [real_ad("capability", **shown)], gpu=[T4, A100])
        assert (found.verdict, found.gpu_models) == ("yes", ("NVIDIA A100",))


def test_a_job_that_avoids_one_card_gets_any_other():
    job = 'RequestGPUs = 1; RequireGPUs = Id != "GPU-bad"'
    assert fit(job, ON_GPU, [real_ad("id")], gpu=T4).verdict == "yes"


def test_odd_jobs():
    assert fit("RequestCpus = 7", "TARGET.Cpus == 7").shape.cpus == 7
    assert fit('SingularityImage = ""').verdict == "yes"
    assert "dedicated slot" in fit("JobUniverse = 11").detail
    assert 'containers = "auto"' in fit(needs="TARGET.HasContainer").detail
    assert fit('Project = "p"', job_filter='TARGET.Project == "p"').verdict == "yes"


@pytest.mark.parametrize("profile", [{}, OSG, {**OSG, "profile": "prp"}])
def test_an_ordinary_job_of_the_newest_condor_submit_needs_no_trial(profile):
    assert fit('ProjectName = "P"', pilot=profile).verdict == "yes"


def test_a_job_that_needs_a_newer_htcondor_gets_a_trial():
    needs = 'versionGE(split(TARGET.CondorVersion)[1], "25.0.0")'
    assert fit('ProjectName = "P"', needs, pilot=OSG).verdict == "unknown"


def read_slots(hosts, *asked):
    """What the service makes of the pilots on these hosts."""
    found = [
        classad2.ClassAd(
            {"PilotName": host.split(".")[0], "Machine": host, "Name": f"slot1@{host}"}
            | {"MyAddress": f"<10.0.0.{number}:9618>", "MyCurrentTime": number}
        )
        for number, host in enumerate(hosts)
    ]
    return slots.read(lambda *_: found, slots.Request("s", frozenset(asked)), {}).slots


@pytest.mark.parametrize(
    ("needs", "history", "avoided"),
    [
        ("Machine =!= MachineAttrMachine0", 'MachineAttrMachine0 = "p1.org"', {"p1"}),
        (
            "TARGET.Machine =!= MY.MachineAttrMachine0 && Machine =!= MachineAttrMachine1",
            'MachineAttrMachine0 = "p1.org"; MachineAttrMachine1 = "p2.org"; MachineAttrMachine2 = "p3.org"',
            {"p1", "p2"},
        ),
        ("TARGET.Machine =!= splitSlotName(LastRemoteHost)[1]", 'LastRemoteHost = "slot1_1@p1.org"', {"p1"}),
        ("TARGET.Name =!= LastMatchName0", 'LastMatchName0 = "slot1@p1.org"', {"p1"}),
        ("Name =!= MachineAttrName0", 'MachineAttrName0 = "slot1@p2.org"', {"p2"}),
        # The negotiator matches the partitionable slot, whose name is not that of the dynamic one.
        ("Name =!= LastRemoteHost", 'LastRemoteHost = "slot1_1@p1.org"', set()),
        ("Name =!= LastMatchName0", 'LastMatchName0 = "slot1_1@p1.org"', set()),
        ("PilotName =!= MachineAttrPilotName0", 'MachineAttrPilotName0 = "p3"', {"p3"}),
        ("MyAddress =!= MachineAttrMyAddress0", 'MachineAttrMyAddress0 = "<10.0.0.1:9618>"', {"p2"}),
        ('!stringListIMember(Machine, MY.Bad ?: "")', 'Bad = "P1.org, p3.org"', {"p1", "p3"}),
    ],
)
def test_a_job_that_avoids_its_last_machine_fits_every_other_pilot(needs, history, avoided):
    live = read_slots(["p1.org", "p2.org", "p3.org"], "machine", "name", "pilotname", "myaddress")
    for real in ([], [live["p1"].ad]):
        first, again = fit("", needs, real), fit(history, needs, real)
        assert (first.verdict, first.avoids) == ("yes", set())
        assert (again.verdict, again.refused_by) == ("yes", set())
        assert {name for name, slot in live.items() if again.avoids.intersection(slot.names)} == avoided


def test_the_pilots_start_may_refuse_a_job_by_name_too():
    start = {"start": "MY.Machine =!= TARGET.MachineAttrMachine0"}
    found = fit('MachineAttrMachine0 = "p1"; Owner = "p2"', pilot=start)
    assert (found.verdict, found.avoids) == ("yes", {"p1"})


def test_pilots_that_differ_only_by_name_share_one_ad():
    live = read_slots([f"p{number}.org" for number in range(50)], "machine", "name", "mycurrenttime")
    assert len({slot.ad.id for slot in live.values()}) == 1


def test_a_job_that_wants_one_machine_gets_no_pilot_and_a_pattern_gets_a_trial():
    real = [read_slots(["p1.example.org"], "machine")["p1"].ad]
    for known in ([], real):
        found = fit(needs='Machine == "p1.example.org" || Machine == "other"', real=known)
        assert (found.verdict, found.learned) == ("no", False)
    pattern = 'regexp("^p[0-9]+[.]example[.]org$", Machine)'
    assert fit(needs=pattern).verdict == "unknown"
    assert fit(needs=pattern, real=real).verdict == "yes"
    assert fit(needs='regexp("^gpu", Machine)', real=real).learned
    assert fit(needs="K8SPodName is undefined").verdict == "yes"


def test_a_job_that_avoids_its_last_site_gets_no_pilot_there():
    needs, site = "GLIDEIN_Site =!= MachineAttrGLIDEIN_Site0", {"attributes": {"GLIDEIN_Site": "Here"}}
    assert fit("", needs, pilot=site).verdict == "yes"
    assert fit('MachineAttrGLIDEIN_Site0 = "Here"', needs, pilot=site).verdict == "no"


@pytest.mark.parametrize(
    "job",
    [
        "AllowedJobDuration = 216000",
        "MaxRuntime = 200000",
        "JOB_EXPECTED_MAX_LIFETIME = 306000",
        'JobFlavour = "nextweek"',
        'GPUJobLength = "long"',
    ],
)
def test_a_long_job_gets_no_pilot_even_if_one_of_an_earlier_release_takes_it(job):
    assert fit(job).reason == "too_long"
    assert fit(job, real=[real_ad(pilotjobduration="0")]).reason == "too_long"


def test_a_deferred_job_counts_the_longest_wait_that_it_can_have_on_a_pilot():
    job = f"DeferralTime = {int(time.time()) + 10**6}; ScheddInterval = 300; MaxRuntime = 3600;"
    assert fit(job + "DeferralPrepTime = 300").duration == 4200
    found = fit(job + "DeferralPrepTime = 172800")
    assert (found.reason, "with its wait for DeferralTime" in found.detail) == ("too_long", True)


@pytest.mark.parametrize(
    ("job", "needs", "shape"),
    [
        ("RequestMemory = 5000", "TARGET.Memory <= 5000", (1, 5000, 1024, 0)),
        ("RequestMemory = 4500", "TARGET.Memory < 5000", (1, 4999, 1024, 0)),
        ("RequestMemory = 5000", "TARGET.Memory == RequestMemory", (1, 5000, 1024, 0)),
        ("RequestMemory = 4500", "Memory <= RequestMemory + 100", (1, 4600, 1024, 0)),
        ("", "TotalMemory == 7 * 1000", (1, 7000, 1024, 0)),
        ("Limit = 7000; Fits = TARGET.Memory == Limit", "Fits =?= true", (1, 7000, 1024, 0)),
        ("", "Memory >= 4500 && Memory <= 4800", (1, 4500, 1024, 0)),
        ("", "Memory == 5000 || Memory == 32768", (1, 5000, 1024, 0)),
        ("", "Memory <= 500", (1, 500, 1024, 0)),
        ("", "Cpus == 7", (7, 1024, 1024, 0)),
        ("RequestCpus = 9", "Cpus < 10", (9, 1024, 1024, 0)),
        ("RequestDisk = 5000 * 1024", "TARGET.Disk <= 5000 * 1024", (1, 1024, 5000, 0)),
        ("", "TARGET.Disk > 4500000 && TARGET.Disk < 4600000", (1, 1024, 4395, 0)),
        ("RequestCpus = 2; RequestMemory = 5000", "Memory / Cpus <= 2500", (2, 5000, 1024, 0)),
        ("RequestCpus = 7; RequestMemory = 5000", "Cpus == 7 && Memory == 5000", (7, 5000, 1024, 0)),
        ("RequestCpus = 7; RequestMemory = 5000", "Cpus == 7 && Memory == 5000 || false", (7, 5000, 1024, 0)),
    ],
)
def test_a_bound_between_two_steps_of_the_ladder_is_met(job, needs, shape):
    found = fit(job, needs)
    assert (found.verdict, found.shape, found.exact) == ("yes", shape, True)
    assert found.shape.holds(found.need)


def test_other_bounds():
    assert fit("RequestGPUs = 1", "TotalGPUs == 3", gpu=T4, max={"gpus": 4}).shape.gpus == 3
    assert fit("RequestMemory = 5000", pilot={"start": "TARGET.RequestMemory == MY.Memory"}).shape[1] == 5000
    assert not fit("RequestMemory = 5000", "Cpus >= 2").exact
    assert fit("RequestMemory = 5000", "Memory <= 4000").detail == "Memory <= 4000 is false"


GPUS = [
    {"name": "T4", "memory": "15Gi", "capability": 7.5, "runtime": 12.2},
    {"name": "A100", "memory": "40Gi", "capability": 8.0, "runtime": 12.2},
]


def test_the_clause_that_fails_on_every_pilot_is_named():
    needs, blamed = 'TARGET.Arch == "ppc64le"', 'TARGET.Arch == "ppc64le" is false'
    job = "RequestGPUs = 1; RequireGPUs = GlobalMemoryMb >= 30000"
    assert fit(job, f"{ON_GPU} && {needs}", gpu=GPUS).detail == blamed
    shapes = [{"cpus": 4, "memory": "8Gi"}, {"cpus": 16, "memory": "32Gi"}]
    assert fit("", f"Cpus >= 8 && {needs}", shapes=shapes).detail == blamed
    assert fit("RequestMemory = 5000", f"Memory <= 5000 && {needs}").detail == blamed
    assert fit(f"{job} && Capability < 8", ON_GPU, gpu=GPUS).detail == (
        "for T4, GlobalMemoryMb >= 30000 is not true of the GPU,"
        " and for A100, Capability < 8 is not true of the GPU"
    )


@pytest.mark.parametrize(
    ("required", "needs", "verdict"),
    [
        ("DriverVersion >= 12.6", ON_GPU, "no"),
        ("DriverVersion == 12.2", ON_GPU, "yes"),
        ("undefined", "TARGET.GPUs_DriverVersion >= 11.8", "yes"),
        ("undefined", "TARGET.CUDADriverVersion >= 12.0", "yes"),
        ("undefined", "TARGET.CUDADriverVersion >= 12.6", "no"),
        ("undefined", "12001 <= TARGET.CUDAMaxSupportedVersion", "yes"),
        ("undefined", 'CUDACapability >= 8 && CUDAGlobalMemoryMb > 30000 && CUDADeviceName == "A100"', "yes"),
    ],
)
def test_the_settings_decide_a_gpus_versions(required, needs, verdict):
    job = f"RequestGPUs = 1; RequireGPUs = {required}"
    assert fit(job, needs, gpu=GPUS).verdict == verdict
    assert fit(job, needs, gpu="nvidia.com/gpu").verdict == "unknown"


@pytest.mark.parametrize("models", [GPUS[1:], [{**GPUS[0], "capability": 7.0, "runtime": 11.0}, GPUS[1]]])
@pytest.mark.parametrize("name", ["MaxSupportedVersion", "Capability"])
def test_a_property_that_a_real_gpu_lacks_is_not_taken_from_the_settings(models, name):
    job = f"RequestGPUs = 1; RequireGPUs = {name} >= {8 if name == 'Capability' else 12000}"
    mig = {"gpus_devicename": '"A100 MIG 7g.40gb"', "gpus_globalmemorymb": "40192"}
    found = fit(job, ON_GPU, [real_ad(name.lower(), **mig)], gpu=models)
    assert (found.verdict, found.learned) == ("no", True)
    assert fit(job, ON_GPU, [real_ad(**mig)], gpu=models).verdict == "yes"  # it was not asked


SAME_FILES = "TARGET.FileSystemDomain == MY.FileSystemDomain"
NO_TRANSFER = 'ShouldTransferFiles = "NO"; FileSystemDomain = "example.org"'


@pytest.mark.parametrize("needs", [SAME_FILES, 'TARGET.FileSystemDomain =!= ""'])
def test_a_job_that_transfers_no_files_needs_a_pilot_that_shares_them(needs):
    for real in ([], [real_ad(start="true")]):  # the second is a pilot of an earlier release
        found = fit(NO_TRANSFER, needs, real)
        assert (found.verdict, found.detail.endswith("set should_transfer_files = yes)")) == ("no", True)
    for domain, verdict in (("example.org", "yes"), ("$(DEFAULT_DOMAIN_NAME)", "unknown")):
        found = fit(NO_TRANSFER, needs, pilot={"htcondor_config": {"FILESYSTEM_DOMAIN": domain}})
        assert found.verdict == (verdict if needs == SAME_FILES else "yes")


def test_a_job_filter_leaves_out_jobs_that_may_expect_shared_files():
    only = 'ShouldTransferFiles =!= "IF_NEEDED"'
    assert fit('ShouldTransferFiles = "IF_NEEDED"').verdict == "yes"
    assert fit('ShouldTransferFiles = "IF_NEEDED"', job_filter=only).reason == "filtered"
    assert fit('ShouldTransferFiles = "YES"', job_filter=only).verdict == "yes"


@pytest.mark.parametrize(
    ("needs", "containers", "real", "hint"),
    [
        ("TARGET.HasSandboxImage", "off", [], 'container jobs need the setting containers = "auto"'),
        ("TARGET.HasContainer", "auto", [real_ad(hascontainer="false")], "Apptainer does not work on these"),
        ("TARGET.HasSingularity =!= true", "required", [], None),
        ("TARGET.HasDocker", "required", [], "pilots have no Docker; use the container universe; or"),
        ("TARGET.HasDocker", "off", [], "pilots have no Docker; use the container universe, which needs"),
        ('TARGET.FileSystemDomain == "example.org"', "off", [], None),
    ],
)
def test_a_hint_is_true_for_the_settings(needs, containers, real, hint):
    found = fit('ShouldTransferFiles = "YES"', needs, real, pilot={"containers": containers})
    assert found.verdict == "no"
    assert f"is false ({hint}" in found.detail if hint else found.detail.endswith("is false")


@pytest.mark.parametrize("profile", [{}, OSG])
@pytest.mark.parametrize(("job", "needs"), [("", "TARGET.HasContainer"), ('SingularityImage = "x"', "true")])
def test_pilots_that_lack_the_container_attributes_show_that_apptainer_does_not_work(job, needs, profile):
    real = [real_ad("hascontainer", "has_singularity")]
    found = fit(f'ProjectName = "p"; {job}', needs, real, pilot={"containers": "auto", **profile})
    assert "Apptainer does not work on these nodes" in found.detail
    assert "containers =" not in found.detail


@pytest.mark.parametrize("text", ["Zürich 博", r"a\\303\\274", r"\374", r"\342\200\256"])
def test_a_failed_clause_shows_its_letters_and_keeps_other_bytes_as_escapes(text):
    assert fit(needs=f'TARGET.Arch == "{text}"').detail == f'TARGET.Arch == "{text}" is false'
