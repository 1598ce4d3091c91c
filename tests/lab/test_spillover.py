"""Real jobs in real pilots, which the service starts on Slurm, on the Lancium stand-in and on Kubernetes."""

import threading
from collections import Counter

import pytest

from lab import images
from lab.host import wait_for
from lab.lancium import Lancium, in_apptainer
from lab.slurm import Slurm

SMALL = "request_memory = 512\nrequest_disk = 10M\n"


@pytest.fixture
def slurm(sandbox):
    return Slurm(sandbox.folder / "slurm").start()


@pytest.fixture
def lancium(sandbox):
    with Lancium(sandbox.folder / "lancium", {"osg/pilot": in_apptainer(images.PILOT.rootfs())}) as server:
        yield server


def table(site, pool, image, name, **changes):
    pilot = {"image": image, "attributes": {"GLIDEIN_Site": name}}
    pilot["htcondor_config"] = {"SEC_USE_FAMILY_SESSION": False}
    return {**site.backend_settings(pool.pilot_token_file), "pilot": pilot, **changes}


def gated_jobs(pool, count):
    """Jobs that run until `open_gate`, and record where."""
    ask = "/usr/libexec/condor/condor_chirp get_job_attr Go"
    pool.submit(
        f"""{SMALL}executable = /bin/sh
        arguments = "-c 'until {ask} | grep -q true; do sleep 2; done'"
        +WantIOProxy = true
        +Go = false
        job_machine_attrs = GLIDEIN_Site
        queue {count}"""
    )


def open_gate(pool):
    pool.condor("condor_qedit", "-constraint", "true", "Go", "true", user="alice")


def busy(pool):
    return Counter(slot["GLIDEIN_Site"] for slot in pool.slots('Activity == "Busy"'))


def completed(pool):
    return Counter(job["MachineAttrGLIDEIN_Site0"] for job in pool.history("JobStatus == 4 && ExitCode == 0"))


def test_work_spills_over_in_order_and_a_backend_that_hangs_holds_up_no_other(
    pool, namespace, service, slurm, lancium
):
    one = {"pilots": 1}
    backends = {
        "lab": {"quota": one, "pilot": {"attributes": {"GLIDEIN_Site": "kubernetes"}}},
        # Listed before Slurm, so that only its preference puts it last.
        "cloud": table(lancium, pool, "osg/pilot", "lancium", preference=2, quota=one, timeout="1h"),
        "hpc": table(slurm, pool, str(images.PILOT.rootfs()), "slurm", preference=1, quota=one),
    }
    service.configure({"backends": backends, "pilot": {"idle_timeout": "20s"}})
    checked = service.command("check")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    service.start()

    gated_jobs(pool, 1)
    wait_for(lambda: busy(pool) == {"kubernetes": 1}, "the first job")
    assert (slurm.run("squeue", "-h"), lancium.jobs) == ("", {})
    gated_jobs(pool, 1)
    wait_for(lambda: busy(pool) == {"kubernetes": 1, "slurm": 1}, "the second job")
    assert lancium.jobs == {}
    gated_jobs(pool, 2)
    wait_for(
        lambda: busy(pool) == {"kubernetes": 1, "slurm": 1, "lancium": 2}, "two jobs in one Lancium block"
    )

    # With its timeout of an hour, anything that waited for Lancium would outlast this test.
    hung, thaw = threading.Event(), threading.Event()

    def hang(_request, answer):
        hung.set()
        thaw.wait()
        return answer()

    lancium.intercept = hang
    try:
        assert hung.wait(180)
        slurm.run("scancel", "--me", "--batch", "--signal=TERM")
        namespace.delete("Pod", namespace.pods()[0]["metadata"]["name"])
        wait_for(
            lambda: len(pool.jobs("NumShadowStarts == 2")) == 2, "new pilots to take the two evicted jobs"
        )
        open_gate(pool)
        wait_for(lambda: completed(pool) == {"kubernetes": 1, "slurm": 1, "lancium": 2}, "all jobs")
    finally:
        thaw.set()

    wait_for(
        lambda: not (lancium.jobs or list(slurm.home.glob("pilots/*/*/*"))), "ended pilots to be cleared"
    )
    assert service.stop() == 0
    assert pool.pilot_token_file.read_text().strip() not in service.log() + checked.stdout


def test_a_preempted_slurm_pilot_returns_its_jobs_and_a_restarted_service_replaces_it(pool, service, slurm):
    flavors = {"node": {"exclusive": True, "shapes": [{"cpus": 3, "memory": "2Gi", "disk": "1Gi"}]}}
    hpc = table(slurm, pool, str(images.PILOT.rootfs()), "slurm", flavors=flavors)
    service.configure({"backends": {"lab": None, "hpc": hpc}}).start()
    gated_jobs(pool, 3)
    wait_for(lambda: busy(pool) == {"slurm": 3}, "three jobs in one whole-node pilot")
    [first] = slurm.run("squeue", "-h", "-o", "%j").split()

    service.kill()
    slurm.run("sbatch", "--partition=urgent", "--wrap=true")
    wait_for(lambda: len(pool.jobs("JobStatus == 1")) == 3, "the jobs to be idle again")
    open_gate(pool)
    service.start()
    wait_for(lambda: completed(pool) == {"slurm": 3}, "all jobs")
    assert "preempted" in service.command("explain", "--pilot", first).stdout + service.log()
    assert len(slurm.run("squeue", "-h", "-t", "all", "-p", "batch").splitlines()) == 2
