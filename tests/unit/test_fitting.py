"""Sizes and verdicts for real forms of job, against the slot ad that a pilot would advertise."""

from pathlib import Path

import classad2
import pytest

from provisioner import pilot, sizes
from provisioner.config.loading import validate
from provisioner.model import Shape, SlotAd
from provisioner.pool import ads
from provisioner.pool.fitting import Offer, fit_all
from provisioner.service.cycle import make_backend

USUAL = (
    '(TARGET.Arch == "X86_64") && (TARGET.OpSys == "LINUX") && (TARGET.Disk >= RequestDisk)'
    " && (TARGET.Memory >= RequestMemory) && (TARGET.HasFileTransfer)"
)
ON_GPU = "countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs"
T4 = {"name": "Tesla T4", "capability": 7.5, "memory": "15000Mi"}
A100 = {"name": "NVIDIA A100", "capability": 8.0, "memory": "40Gi", "runtime": 12.4}


def fit(job="", needs="true", real=(), **flavor):
    document = {
        "pool": {"collectors": ["localhost"]},
        "pilot": {"image": "pilot"},
        "backends": {"b": {"type": "kubernetes", "flavors": {"f": flavor}}},
    }
    settings = validate(document, Path("provisioner.toml"))
    [offered] = make_backend(settings, "b").flavors()
    policy = settings.policy(offered.id)
    life = policy.pilot.lifetime, policy.pilot.retirement
    offer = Offer(offered, pilot.slot_template(settings, offered), policy.job_filter, *life, tuple(real))
    ad = classad2.ClassAd(
        f"[RequestCpus=1; RequestMemory=128; RequestDisk=1024; Requirements=({needs}) && {USUAL}]"
    )
    ad.update(classad2.ClassAd(f"[{job}]"))
    [fits] = fit_all([(repr(ad), [offered.id])], [offer])
    return fits[offered.id]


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


def test_a_real_gpu_speaks_only_for_its_own_model():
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


def test_a_job_that_shuns_one_card_gets_any_other():
    job = 'RequestGPUs = 1; RequireGPUs = Id != "GPU-bad"'
    assert fit(job, ON_GPU, [real_ad("id")], gpu=T4).verdict == "yes"


def test_odd_jobs():
    assert fit("RequestCpus = 7", "TARGET.Cpus == 7").shape.cpus == 7
    assert fit('SingularityImage = ""').verdict == "yes"
    assert "dedicated slot" in fit("JobUniverse = 11").detail
    assert 'containers = "auto"' in fit(needs="TARGET.HasContainer").detail
    assert fit('Project = "p"', job_filter='TARGET.Project == "p"').verdict == "yes"
