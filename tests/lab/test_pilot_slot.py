"""What a pilot advertises, and which jobs it runs."""

import shutil

import pytest
from pilot_launcher import SMALL, Launcher, job

from lab import recipe
from lab.host import run, wait_for
from provisioner.model import Shape

AWKWARD = {
    "Macros": "$(NUM_CPUS) $ENV(HOME) $$(Cpus) $$ $(PILOT_GPUS) $RANDOM_CHOICE(a,b) `id` ${HOME}",
    "Quotes": '"; Memory = 1; x = "\\" \'',
    "Lines": "one\nSTART = false\r\n# two\t\x1b[31m",
    "Slash": "C:\\new\\",
    "Accents": " Zürich 東京 # @=end ",
    "Empty": "",
    "Log": "not the log directory",
    "Real": 1e-7,
    "Whole": -3,
}


@pytest.fixture
def pilots(pool, namespace):
    return Launcher(pool, namespace)


def test_the_slot_is_the_shape_and_the_template(pilots, pool, namespace, sandbox):
    for repository in ("oasis.opensciencegrid.org/data", "un-mounted.example.org"):
        (sandbox.folder / "cvmfs" / repository).mkdir(parents=True)
    namespace.enforce("privileged")  # for the host path
    # A token with the one scope that a pilot needs, saved with a byte order mark and stray spaces.
    namespace.set_token(f"\ufeff {pool.token('pilot', 'ADVERTISE_STARTD').strip()} \r\n")
    backend = {
        "job_filter": r'regexp("^a\\.b$", Label) /* a comment */',
        "volumes": [{"mount_path": "/cvmfs", "host_path": str(sandbox.folder / "cvmfs")}],
    }
    shape = Shape(7, 1001, 333)
    hidden = {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}
    pilot = {"attributes": AWKWARD, "htcondor_config": hidden}
    pilots.launch("odd", shape, pilot=pilot, backend=backend, change=lambda _: {"user": 54321})

    ad = pilots.slot("odd")
    assert (ad["Cpus"], ad["Memory"], ad["Disk"], ad["GPUs"]) == (7, 1001, 333 * 1024, 0)
    assert ad["GLIDEIN_ToDie"] - ad["GLIDEIN_ToRetire"] == 24 * 3600
    assert ad["HAS_CVMFS_oasis_opensciencegrid_org"] is ad["HAS_oasis_opensciencegrid_org"] is True
    assert "HAS_CVMFS_un_mounted_example_org" not in ad
    assert "CCBID=" in ad["MyAddress"]
    assert pilots.disagreements("odd") == {}

    assert not pool.condor(
        "condor_status", "-direct", ad["MyAddress"], "-af", "Name", check=False
    ).startswith("slot")

    denial = "grep -aE 'authentication of .* failed|PERMISSION DENIED' /pilot/*/log/StartLog"
    wait_for(lambda: namespace.kubectl("exec", "odd", "--", "sh", "-c", denial), "it to refuse a stranger")

    filtered = pool.submit(job("true", **{"+Label": '"axb"'}))
    label = {"+Label": '"a.b"'}
    trusts = "[ -s /etc/ssl/certs/ca-certificates.crt ]"
    whole = pool.submit(job(trusts, request_cpus=7, request_memory=1001, request_disk="333M", **label))
    pilots.completed(whole)
    wait_for(lambda: pilots.slot("odd")["Cpus"] == 7, "the claim to end")
    # Requests that are no multiple of anything, and fill the slot exactly.
    pool.submit(job("sleep 1000", request_memory=143, request_disk=333 * 1024 // 7, queue=7, **label))
    wait_for(lambda: len(pool.jobs("JobStatus == 2")) == 7, "seven jobs to share the pilot")
    pilots.refused(filtered)


def test_a_gpu_pilot_has_only_its_share_and_runs_only_gpu_jobs(pilots, pool, namespace):
    namespace.add_resource()
    pilots.launch(
        "gpu",
        SMALL._replace(cpus=2, gpus=1),
        pilot={"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,3"}},
        backend={"flavors": {"gpu": {"gpu": "nvidia.com/gpu"}}},
    )
    ad = pilots.slot("gpu")
    assert (ad["GPUs"], ad["TotalGPUs"]) == (1, 1)
    plain = pool.submit(job("true"))
    gpu = pool.submit(job("env | grep ^CUDA_VISIBLE_DEVICES=", request_gpus=1, gpus_minimum_capability=1))
    pilots.completed(gpu)
    pilots.refused(plain)


def test_reservation_and_duration(pilots, pool):
    pilots.launch("large", Shape(2, 2048, 256), above=Shape(0, 1536, 0), pilot={"retirement": "1h"})
    pilots.slot("large")
    small = pool.submit(job("true", request_memory=1536, **{"+JobDurationCategory": '"Medium"'}))
    long = pool.submit(job("true", request_memory=2000, **{"+JobDurationCategory": '"Long"'}))
    pilots.refused(small)
    pilots.refused(long)

    pilots.completed(pool.submit(job("true", request_memory=1537, allowed_execute_duration=3600)))
    pilots.completed(small)
    assert [ad.get("NumJobStarts") for ad in pool.jobs()] == [0]
    wait_for(lambda: pilots.slot("large")["JobStarts"] == 2, "the slot to count its jobs")


def test_reservation_lapses(pilots, pool):
    small = pool.submit(job("true"))
    pilots.launch("large", above=Shape(0, 384, 0), idle=20, wait=600)
    began = pilots.slot("large")["PilotStartTime"]
    assert pilots.completed(small)["JobStartDate"] >= began + 10


def test_a_pilot_that_falls_empty_is_reserved_again(pilots, pool):
    pilots.launch("large", above=Shape(0, 384, 0), idle=40, wait=600)
    own = pilots.completed(pool.submit(job("true", request_memory=385)))
    wait_for(lambda: pilots.slot("large")["NumDynamicSlots"] == 0, "the claim to end")
    assert pilots.completed(pool.submit(job("true")))["JobStartDate"] >= own["CompletionDate"] + 20


@pytest.mark.parametrize("separate_users", [False, True])
def test_container_jobs(pilots, pool, namespace, sandbox, separate_users):
    namespace.enforce("privileged")
    mode = {"separate_users": separate_users}
    pilots.launch("denied", pilot={"containers": "auto", **mode}, change=lambda _: {"containers": False})
    pilots.launch("nested", Shape(4, 1024, 256), pilot={"containers": "required", **mode})
    assert pilots.slot("denied")["HasContainer"] is False
    assert pilots.disagreements("nested") == {}

    root = sandbox.folder / "root"
    for folder in ("bin", "proc", "dev", "etc", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    shutil.copy(recipe.NODE.path() / "usr/bin/busybox", root / "bin/sh")
    (root / "only-in-the-container").touch()
    (root / ".singularity.d/env/10-docker2singularity.sh").write_text("export PATH=/own:/bin")
    sif = pool.schedd.home() / "tiny.sif"
    tools = recipe.APPTAINER.path() / "bin"
    run(tools / "apptainer", "build", sif, root, env={"PATH": str(tools)})
    inside = "[ -e /only-in-the-container ] && ! [ -e /etc/pilot/token ] && echo $PWD ${PATH%%:*} >where"
    modern = pool.submit(job(inside, container_image=sif.name))
    older = pool.submit(job(inside, transfer_input_files=sif.name, **{"+SingularityImage": '"./tiny.sif"'}))
    greedy = pool.submit(job("cat /dev/zero >/dev/shm/big", container_image=sif.name))
    fetches = pool.submit(job("true", container_image=sif.name, transfer_output_files="/etc/pilot/token"))

    for cluster in (modern, older):
        assert "nested" in pilots.completed(cluster)["LastRemoteHost"]
    assert (pool.schedd.home() / "where").read_text() == "/srv /own\n"
    wait_for(lambda: pool.jobs(f"ClusterId == {greedy} && HoldReasonSubCode == 102"), "a hold for memory")
    # As docs/pilot.md says, the container does not keep the token from a job. Only separate users do.
    if separate_users:
        wait_for(lambda: pool.jobs(f"ClusterId == {fetches} && HoldReasonCode == 12"), "a failed transfer")
    else:
        pilots.completed(fetches)
    fetched = (pool.schedd.home() / "token").read_text()
    assert fetched == ("" if separate_users else pool.pilot_token_file.read_text())
