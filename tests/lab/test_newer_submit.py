"""Verdicts for the job ads that HTCondor 24 and 25 really write. The lab's own HTCondor is older."""

import re
import time

import classad2
import pytest
from queues import backend, jobs, reasons, wait_for_history
from submitters import TOOLS, dry_run, submit, submit_with_bindings

from offers import OSG, fit_of

GPUS = {
    "gpu": [
        {"name": "T4", "memory": "15Gi", "capability": 7.5, "runtime": 12.2},
        {"name": "A100", "memory": "40Gi", "capability": 8.0, "runtime": 12.2},
    ]
}
CONTAINERS = {"pilot": {"containers": "required"}}
GPU = "request_gpus = 1"


@pytest.fixture(params=TOOLS)
def verdict(request, tmp_path):
    return lambda *lines, **flavor: fit_of(dry_run(request.param, jobs(1, *lines), tmp_path), **flavor)


def test_jobs_that_get_a_pilot(verdict):
    soon = f"deferral_time = {int(time.time()) + 200}"
    for lines, flavor, shape in (
        (["request_cpus = 3", "request_memory = 7G", "request_disk = 9G"], {}, (3, 8192, 10240, 0)),
        (["request_memory = 5000", "requirements = TARGET.Memory <= 5000"], {}, (1, 5000)),
        (["should_transfer_files = if_needed"], {}, (1, 1024)),
        (["transfer_input_files = https://example.org/a, file:///b"], {}, (1, 1024)),
        (["transfer_input_files = osdf:///a", '+ProjectName = "P"'], {"pilot": OSG}, (1, 1024)),
        (["job_machine_attrs = Machine", "requirements = Machine =!= MachineAttrMachine0"], {}, (1, 1024)),
        (["checkpoint_exit_code = 85", "transfer_checkpoint_files = state"], {}, (1, 1024)),
        (["container_image = docker://debian"], CONTAINERS, (1, 1024)),
        (["container_image = /cvmfs/example.org/image.sif"], CONTAINERS, (1, 1024)),
        (["+RequestRuntime = 3600"], {"pilot": {"attributes": {"Runtime": 9999999}}}, (1, 1024)),
        ([soon, "deferral_window = 86400"], {}, (1, 1024)),
    ):
        found = verdict(*lines, **flavor)
        assert (found.verdict, found.shape[: len(shape)]) == ("yes", shape), (lines, found)


def test_gpu_jobs(verdict):
    for line, models in (
        ("gpus_minimum_memory = 30GB", ("A100",)),
        ("gpus_minimum_capability = 8.0", ("A100",)),
        ("gpus_maximum_capability = 7.5", ("T4",)),
        ("gpus_minimum_runtime = 12.1", ()),
        ("cuda_version = 12.1", ()),
        ("require_gpus = DriverVersion >= 11.8", ()),
    ):
        found = verdict(GPU, line, **GPUS)
        assert (found.verdict, found.shape.gpus, found.gpu_models) == ("yes", 1, models), (line, found)


def test_jobs_that_get_none(verdict):
    far = f"deferral_time = {int(time.time()) + 200000}"
    for lines, flavor, reason, detail in (
        (["allowed_job_duration = 216000"], {}, "too_long", "declares 216000 s"),
        (["allowed_execute_duration = 216000"], {}, "too_long", "declares 216000 s"),
        ([far, "deferral_prep_time = 200000"], {}, "too_long", "its wait for DeferralTime"),
        (["should_transfer_files = no"], {}, "no_match", "set should_transfer_files = yes"),
        (["container_image = docker://debian"], {}, "no_match", 'containers = "auto"'),
        (["universe = docker", "docker_image = debian"], CONTAINERS, "no_match", "the container universe"),
        ([GPU], {}, "other_kind", "needs 1 GPU"),
        ([GPU, "gpus_minimum_runtime = 12.6"], GPUS, "no_match", "with GPUsMinRuntime = 12060"),
        ([GPU, "gpus_minimum_memory = 30000", 'requirements = Arch == "ppc64le"'], GPUS, "no_match", "Arch"),
        (
            [GPU, "gpus_minimum_memory = 30000", "gpus_maximum_capability = 7.5"],
            GPUS,
            "no_match",
            "for T4, GlobalMemoryMb",
        ),
    ):
        found = verdict(*lines, **flavor)
        assert (found.verdict, found.reason, detail in found.detail) == ("no", reason, True), (lines, found)


@pytest.mark.parametrize("version", TOOLS)
def test_default_requests_follow_the_input(version, tmp_path):
    assert fit_of(dry_run(version, jobs(1), tmp_path)).shape == (1, 1024, 1024, 0)
    with (tmp_path / "input").open("wb") as sparse:
        sparse.truncate(2000 * 2**20)
    found = fit_of(dry_run(version, jobs(1, "transfer_input_files = input"), tmp_path))
    assert found.shape.disk_mib == (2560 if version >= "25" else 2048)  # 25 adds a quarter


def test_a_job_is_sized_by_its_first_request_until_the_schedd_raises_it(tmp_path):
    ad = dry_run("25.7.2", jobs(1, "request_memory = 2G", "retry_request_memory = 6G"), tmp_path)
    assert fit_of(ad).shape.memory_mib == 2048
    # A schedd of version 25 applies this rule after an overrun. The lab has none, so the test does.
    [raised] = re.findall(r"SET RequestMemory (.+)", ad["TransformBody_RequestMemory"])
    ad["RequestMemory"] = classad2.ExprTree(raised)
    assert fit_of(ad).shape.memory_mib == 6144


def test_jobs_of_each_version_run_on_a_pilot_with_no_trial(pool, service, sandbox):
    project = '+ProjectName = "P"'
    for version in TOOLS:
        submit(version, pool, jobs(1, project, seconds=0))
    newest = submit_with_bindings(pool, jobs(1, project, seconds=0), sandbox.folder)
    assert "TARGET.CondorVersion" in pool.jobs(f"ClusterId == {newest}")[0]["Requirements"]
    versions = {job["CondorVersion"].split()[1] for job in pool.jobs()}
    assert len(versions - TOOLS.keys()) == 1

    for profile in ("osg", "prp", "native"):
        service.configure({"pilot": {**OSG, "profile": profile}})
        assert reasons(service.json("plan")) == {"pilot_on_its_way": 4}
    service.configure(backend(quota={"pilots": 1})).start()
    wait_for_history(pool, 4)
