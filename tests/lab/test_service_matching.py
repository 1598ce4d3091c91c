"""No pilot that cannot get work, and no job starved."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from queues import (
    LEAVING,
    NOWHERE,
    backend,
    jobs,
    let_cycles_pass,
    name,
    pilots,
    reasons,
    settled_pilots,
    stored,
    wait_for_history,
    wait_for_readings,
    wait_for_reasons,
)

from lab.host import wait_for
from lab.service import backend_settings

T4 = {"name": "Tesla T4", "capability": 7.5, "memory": "15000Mi"}
A100 = {"name": "NVIDIA A100", "capability": 8.0, "memory": "40Gi"}


def test_jobs_for_another_architecture_get_no_pod(pool, namespace, service):
    pool.submit(jobs(100, 'requirements = TARGET.Arch == "aarch64"'))
    service.configure(backend(**NOWHERE)).start()
    report = wait_for_reasons(service, no_match=100)
    assert report["unserved"][0]["detail"] == 'TARGET.Arch == "aarch64" is false on every flavor'
    let_cycles_pass(service, 3)
    assert pilots(namespace) == []
    told = service.command("explain", "ap1@lab#1.42").stdout
    assert 'TARGET.Arch == "aarch64" is false' in told
    assert "Its owner can" in told

    pool.submit(jobs(1))
    wait_for_reasons(service, no_match=100, pilot_on_its_way=1)
    settled_pilots(service, namespace, 1)


def test_a_trial_settles_an_attribute_that_nobody_declared(pool, namespace, service):
    # The pilot advertises one attribute that the settings do not show.
    hidden = {"HasWidget": "true", "STARTD_ATTRS": "$(STARTD_ATTRS) HasWidget"}
    service.configure(LEAVING).configure(
        {"pilot": {"htcondor_config": hidden}, "scaling": {"trial_pilots": 1}}
    )
    pool.submit(jobs(4, "requirements = TARGET.HasWidget", "request_cpus = 2", seconds=600))
    pool.submit(jobs(20, "requirements = TARGET.HasGadget"))
    plan = service.json("plan")
    assert [(row["granted"], row["reason"]) for row in plan["groups"]] == [(1, "trial")] * 2

    service.start()
    report = wait_for_reasons(service, no_match=20)
    assert "real pilots show that TARGET.HasGadget is undefined" in report["unserved"][0]["detail"]
    assert len(pool.jobs("JobStatus == 2")) == 4
    wait_for(lambda: pilots(namespace, "Succeeded"), "the trial that found no work to leave")
    let_cycles_pass(service, 3)
    started = [(stored(pod, "shape")[0], stored(pod, "purpose")) for pod in pilots(namespace)]
    assert [each for each in started if each[0] == "1"] == [("1", "trial")]
    assert started.count(("2", "trial")) == 1
    assert started.count(("2", "demand")) >= 3


@pytest.mark.parametrize("last", ["MachineAttrMachine0", 'splitSlotName(LastRemoteHost ?: "@")[1]'])
def test_a_job_that_avoids_its_last_machine_gets_a_second_pilot(pool, namespace, service, last):
    again = ("on_exit_remove = NumJobStarts >= 2", "job_machine_attrs = Machine")
    history = "job_machine_attrs_history_length = 3"
    pool.submit(jobs(1, *again, history, f"requirements = Machine =!= {last}", seconds=0))
    service.start()
    [job] = wait_for_history(pool, 1)
    machines = {job[name] for name in job if name.startswith("MachineAttrMachine")} - {None}
    assert (job["NumJobStarts"], len(machines)) == (2, 2)
    assert [stored(pod, "purpose") for pod in pilots(namespace)] == ["demand"] * 2


def test_real_pilots_agree_with_the_verdicts(pool, namespace, service):
    """The jobs that get no pilot would fit on the one CPU pilot, whose START must refuse them."""
    gpu = {"name": "GeForce GT 330", "capability": 1.2, "runtime": 6.0}
    simulated = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
    namespace.add_resource("nvidia.com/gpu")
    service.configure(backend(flavors={"cpu": {}, "gpu": {"gpu": gpu, "pilot": simulated}}))
    late = f"deferral_time = {int(time.time()) + 49 * 3600}"
    refused = [
        pool.submit(jobs(1, *lines))
        for lines in (
            ["allowed_job_duration = 216000"],
            ['+JobFlavour = "nextweek"'],
            [late, "deferral_prep_time = 200000"],
            ["should_transfer_files = no", 'requirements = TARGET.FileSystemDomain =!= ""'],
        )
    ]
    pool.submit(jobs(1, "request_gpus = 1", "requirements = TARGET.CUDACapability >= 1.2"))
    exact = ("request_memory = 1100", "requirements = TARGET.Memory <= 1100")
    pool.submit(jobs(1, *exact, "+MaxRuntime = 3600", '+JobFlavour = "nextweek"'))
    service.start()
    wait_for_history(pool, 2)
    started = {(stored(pod, "shape"), stored(pod, "purpose")) for pod in pilots(namespace)}
    assert started == {("1-1100-1024-0", "demand"), ("1-1024-1024-1", "demand")}

    # Like a MIG slice, HTCondor's simulated GPU does not tell its CUDA version, whatever the settings say.
    refused.append(pool.submit(jobs(1, "request_gpus = 1", "gpus_minimum_runtime = 5.0")))
    report = wait_for_reasons(service, too_long=3, no_match=2)
    assert any("real pilots show that MaxSupportedVersion" in row["detail"] for row in report["unserved"])

    # The negotiator takes a user's jobs in order, so it has passed over the others once this one has run.
    wait_for(lambda: pool.slots("PartitionableSlot && Memory == 1100"), "the pilot to be free")
    pool.submit(jobs(1))
    wait_for_history(pool, 3)
    assert sorted((job["ClusterId"], job.get("NumJobMatches", 0)) for job in pool.jobs()) == [
        (cluster, 0) for cluster in refused
    ]


def test_a_pilot_with_a_file_system_domain_runs_a_job_that_transfers_no_files(pool, namespace, service):
    domain = '+FileSystemDomain = "example.org"'
    pool.submit(jobs(1, "should_transfer_files = no", domain, "initialdir = /tmp", seconds=0))
    service.configure({"pilot": {"htcondor_config": {"FILESYSTEM_DOMAIN": "example.org"}}}).start()
    wait_for_history(pool, 1)
    assert [stored(pod, "purpose") for pod in pilots(namespace)] == ["demand"]


def test_live_pilots_are_supply_only_for_jobs_that_fit_them(pool, namespace, service):
    """The slot ads are made up, for pods on a node with no kubelet."""
    namespace.add_node("big", capacity={"cpu": "500", "memory": "2Ti", "nvidia.com/gpu": "8"})
    flavors = {"cpu": {}, "gpu": {"gpu": T4}}
    service.configure(
        backend(
            tolerations=[namespace.toleration],
            node_selector={"kubernetes.io/hostname": f"{namespace.name}-big"},
            flavors=flavors,
        )
    )
    pool.submit(jobs(20, "request_cpus = 8", "request_memory = 16G"))
    pool.submit(jobs(1, "request_cpus = 8", "request_memory = 16G", "request_gpus = 1"))
    service.json("run", "--once")
    pool.condor("condor_rm", "-all")
    now = int(time.time())
    slot = {
        **{"PilotService": "default", "PartitionableSlot": True, "NumDynamicSlots": 1, "JobStarts": 1},
        **{"Arch": "X86_64", "OpSys": "LINUX", "HasFileTransfer": True, "State": "Unclaimed"},
        **{"Cpus": 4, "Memory": 3072, "Disk": 2**20, "GPUs": 0},
        **{"GLIDEIN_ToRetire": now + 3600, "GLIDEIN_ToDie": now + 7200},
    }
    pool.stop("negotiator")
    pool.advertise(
        *({"Name": f"slot1@{name(pod)}", "PilotName": name(pod), **slot} for pod in pilots(namespace))
    )

    def plan_for(*submitted):
        cluster = pool.submit(jobs(*submitted))
        report = service.json("plan")
        pool.condor("condor_rm", str(cluster))
        assert report["pilots"]["busy"] == 21
        return sum(row["wanted"] for row in report["groups"]), reasons(report).get("pilot_ready", 0)

    assert plan_for(30, "request_memory = 5632") == (30, 0)
    assert plan_for(50, "request_memory = 1500") == (10, 40)
    assert plan_for(2, "request_memory = 1500", "request_gpus = 1") == (2, 0)
    assert plan_for(3, "request_memory = 1500", "allowed_execute_duration = 10800") == (3, 0)
    assert plan_for(3, "request_memory = 1500", "allowed_execute_duration = 3600") == (0, 3)


def test_gpu_jobs_go_to_the_smallest_gpu_that_serves(pool, namespace, service):
    for minimum, count in ((8.0, 1), (7.0, 2), (9.0, 4)):
        pool.submit(jobs(count, "request_gpus = 1", f"gpus_minimum_capability = {minimum}"))
    assert len({job["RequireGPUs"] for job in pool.jobs()}) == 1
    service.configure(backend(**NOWHERE, flavors={"a100": {"gpu": A100}, "t4": {"gpu": T4}}))
    report = service.json("plan")
    assert {row["flavor"]: row["granted"] for row in report["groups"]} == {"a100": 1, "t4": 2}
    [unserved] = report["unserved"]
    assert unserved["idle_jobs"] == 4
    assert "Capability >= GPUsMinCapability, with GPUsMinCapability = 9" in unserved["detail"]

    # In one flavor of both models, the pod of the job that needs the larger GPU may run only there.
    service.configure(backend(flavors={"a100": None, "t4": None, "both": {"gpu": [T4, A100]}}))
    service.json("run", "--once")
    required = [
        str(pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"])
        for pod in pilots(namespace)
    ]
    assert sorted(("Tesla-T4" in text, "NVIDIA-A100" in text) for text in required) == [
        (False, True),
        (True, True),
        (True, True),
    ]
    assert sum(row["wanted"] for row in service.json("plan")["groups"]) == 0


def test_jobs_are_packed_into_fixed_shapes(pool, namespace, service):
    block = {"shapes": [{"cpus": 4, "memory": "1Gi", "disk": "1Gi"}]}
    pool.submit(jobs(2, "request_memory = 128", seconds=600))
    pool.submit(jobs(1, "request_memory = 512", "request_cpus = 2", seconds=600))
    service.configure(backend(flavors={"block": block})).start()
    wait_for(lambda: len(pool.jobs("JobStatus == 2")) == 3, "three jobs to run")
    assert [stored(pod, "shape") for pod in pilots(namespace)] == ["4-1024-1024-0"]


def test_demand_spills_over_when_a_backend_is_full_slow_or_paused(pool, namespace, service):
    def by_backend():
        found = [stored(pod, "backend") for pod in pilots(namespace)]
        return found.count("lab"), found.count("second")

    second = backend_settings(namespace) | NOWHERE | {"preference": 1}
    service.configure({"backends": {"lab": NOWHERE | {"quota": {"pilots": 2}}, "second": second}}).start()
    wait_for_readings(service)  # demand spills over from an unread backend too
    pool.submit(jobs(5))
    wait_for(lambda: by_backend() == (2, 3), "what the quota turns away to spill over")
    service.reload({"scaling": {"spill_after": "2s"}})
    wait_for(lambda: by_backend() == (2, 5), "the jobs of slow pilots to spill over")
    wait_for_reasons(service, pilot_queued=5)
    let_cycles_pass(service, 6)
    assert by_backend() == (2, 5)
    service.reload(backend(paused=True))
    wait_for(lambda: by_backend() == (0, 5), "the paused backend to drain")


def test_spares_wait_beyond_the_idle_limit_and_are_replaced_within_the_quota(pool, namespace, service):
    far_off = f"{datetime.now(UTC) + timedelta(hours=12):%H:%M}"  # spares leave when their day ends
    flavors = {"class": {"spares": {"count": 2, "start": far_off, "end": far_off}}}
    service.configure(
        backend(flavors=flavors, quota={"pilots": 3}) | {"pilot": {"idle_timeout": "3s"}}
    ).start()
    wait_for(lambda: service.status()["pilots"]["idle"] == 2, "two idle spares")
    spares = {name(pod) for pod in pilots(namespace)}
    wait_for(lambda: len(pilots(namespace, "Running")) >= 2, "their pods to show that they run")
    let_cycles_pass(service, 8)
    assert {name(pod) for pod in pilots(namespace, "Running")} == spares

    pool.submit(jobs(2, "job_machine_attrs = PilotName", seconds=600))
    started = "JobStatus == 2 && MachineAttrPilotName0 isnt undefined"
    running = wait_for(lambda: len(found := pool.jobs(started)) == 2 and found, "the jobs to run")
    assert {job["MachineAttrPilotName0"] for job in running} & spares

    def at_the_quota():
        report = service.status()
        return (report["groups"][0]["reason"], sum(report["pilots"].values())) == ("quota.pilots", 3)

    wait_for(at_the_quota, "spares to be replaced as far as the quota allows")
    settled_pilots(service, namespace, 3)
