"""Real jobs in real pilots, which the service starts on Slurm, on the Lancium stand-in and on Kubernetes."""

import socket
import threading
from collections import Counter

import pytest
from queues import LEAVING, wait_for_readings

from lab import images, node
from lab.host import wait_for
from lab.lancium import Lancium, in_apptainer
from lab.slurm import Slurm


@pytest.fixture
def slurm(sandbox):
    return Slurm(sandbox.folder / "slurm").start()


@pytest.fixture
def lancium(sandbox):
    with Lancium(sandbox.folder / "lancium", {"osg/pilot": in_apptainer(images.PILOT.rootfs())}) as server:
        yield server


def table(site, pool, image, name, **changes):
    pilot = {"image": image, "attributes": {"GLIDEIN_Site": name}}
    return {**site.backend_settings(pool.pilot_token_file), "pilot": pilot, **changes}


class Gate:
    """Its jobs run until it opens, and record where."""

    def __init__(self, pool, server):
        self.pool, self.open = pool, server.listen
        self.address = "/dev/tcp/{}/{}".format(*server.getsockname())

    def submit(self, count):
        self.pool.submit(
            f"""executable = /bin/bash
            arguments = "-c 'until echo >{self.address}; do sleep 1; done'"
            request_memory = 512
            request_disk = 10M
            job_machine_attrs = GLIDEIN_Site
            queue {count}"""
        )


@pytest.fixture
def gate(pool):
    with socket.socket() as server:
        server.bind((node.ADDRESS, 0))
        yield Gate(pool, server)


def busy(pool):
    return Counter(slot["GLIDEIN_Site"] for slot in pool.slots('Activity == "Busy"'))


def completed(pool):
    return Counter(job["MachineAttrGLIDEIN_Site0"] for job in pool.history("JobStatus == 4 && ExitCode == 0"))


def test_work_spills_over_in_order_and_a_backend_that_hangs_holds_up_no_other(
    pool, namespace, service, gate, slurm, lancium
):
    one = {"pilots": 1}
    backends = {
        "lab": {"quota": one, "pilot": {"attributes": {"GLIDEIN_Site": "kubernetes"}}},
        # Listed before Slurm, so that only its preference puts it last.
        "cloud": table(lancium, pool, "osg/pilot", "lancium", preference=2, quota=one, timeout="1h"),
        "hpc": table(slurm, pool, str(images.PILOT.rootfs()), "slurm", preference=1, quota=one),
    }
    service.configure({"backends": backends} | LEAVING)
    checked = service.command("check")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    wait_for_readings(service.start())  # work spills over from an unread backend too

    gate.submit(1)
    wait_for(lambda: busy(pool) == {"kubernetes": 1}, "the first job")
    assert (slurm.run("squeue", "-h"), lancium.jobs) == ("", {})
    gate.submit(1)
    wait_for(lambda: busy(pool) == {"kubernetes": 1, "slurm": 1}, "the second job")
    assert lancium.jobs == {}
    gate.submit(2)
    wait_for(
        lambda: busy(pool) == {"kubernetes": 1, "slurm": 1, "lancium": 2}, "two jobs in one Lancium block"
    )

    # With its timeout of an hour, anything that waited for Lancium would outlast this test.
    hung, thaw = threading.Event(), threading.Event()

    def hang(_request, answer):
        hung.set()
        thaw.wait()
        return answer()

    def busy_pilots():
        return {slot["PilotName"] for slot in pool.slots('Activity == "Busy"')}

    before = busy_pilots()
    lancium.intercept = hang
    try:
        assert hung.wait(180)
        slurm.run("scancel", "--me", "--batch", "--signal=TERM")
        namespace.delete("Pod", namespace.pods()[0]["metadata"]["name"])
        wait_for(lambda: len(busy_pilots() - before) == 2, "new pilots to take the two evicted jobs")
        gate.open()
        wait_for(lambda: completed(pool) == {"kubernetes": 1, "slurm": 1, "lancium": 2}, "all jobs")
    finally:
        thaw.set()

    for name in backends:
        wait_for(lambda name=name: f"cause=idle backend={name} " in service.log(), f"{name}'s pilot to leave")
    assert [job["status"] for job in lancium.jobs.values()] == ["finished"]
    assert list(slurm.home.glob("pilots/*/*/*/token")) == []
    assert service.stop() == 0
    assert pool.pilot_token_file.read_text().strip() not in service.log() + checked.stdout


def test_a_preempted_slurm_pilot_returns_its_jobs_and_a_restarted_service_replaces_it(
    pool, service, gate, slurm
):
    flavors = {"node": {"exclusive": True, "shapes": [{"cpus": 3, "memory": "2Gi", "disk": "1Gi"}]}}
    hpc = table(slurm, pool, str(images.PILOT.rootfs()), "slurm", flavors=flavors)
    service.configure({"backends": {"lab": None, "hpc": hpc}}).start()
    gate.submit(3)
    wait_for(lambda: busy(pool) == {"slurm": 3}, "three jobs in one whole-node pilot")
    [first] = slurm.run("squeue", "-h", "-o", "%j").split()

    service.kill()
    slurm.run("sbatch", "--partition=urgent", "--wrap=true")
    wait_for(lambda: len(pool.jobs("JobStatus == 1")) == 3, "the jobs to be idle again")
    wait_for(lambda: not slurm.run("squeue", "-h", "-n", first), "the pilot to end")
    explained = service.command("explain", "--pilot", first)
    assert "preempted" in explained.stdout, explained
    gate.open()
    service.start()
    wait_for(lambda: completed(pool) == {"slurm": 3}, "all jobs")
    assert len(slurm.run("squeue", "-h", "-t", "all", "-p", "batch").splitlines()) == 2
