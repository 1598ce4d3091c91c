"""From idle jobs to pilots that end themselves, under the least-privilege account."""

from collections import Counter

import pytest
from queues import (
    LEAVING,
    NOWHERE,
    backend,
    exit_record,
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

from lab import node
from lab.host import wait_for


@pytest.mark.parametrize("workload", ["pod", "job"])
def test_jobs_complete_in_pilots_of_their_own_size(pool, namespace, service, workload):
    service.configure(backend(workload=workload) | LEAVING).start()
    wait_for_readings(service)
    let_cycles_pass(service, 2)
    assert pilots(namespace) == []

    recorded = "job_machine_attrs = TotalSlotCpus, TotalCpus, TotalMemory, TotalDisk, PilotName"
    pool.submit(jobs(1, recorded, "request_memory = 100"))
    wait_for_history(pool, 1)  # or, if its own pilot were slow, the large one could take it
    pool.submit(jobs(1, recorded, "request_cpus = 7", "request_memory = 1400", "request_disk = 2G"))
    done = sorted(wait_for_history(pool, 2), key=lambda job: job["RequestCpus"])
    slots = [tuple(job[f"MachineAttrTotal{size}0"] for size in ("Cpus", "Memory", "Disk")) for job in done]
    assert slots == [(1, 1024, 2**20), (8, 1536, 2**21)]

    assert service.stop() == 0
    ended = wait_for(lambda: len(found := pilots(namespace, "Succeeded")) == 2 and found, "the pilots to end")
    assert len(pilots(namespace)) == 2
    assert [(exit_record(pod)["cause"], exit_record(pod)["jobs_run"]) for pod in ended] == [("idle", 1)] * 2

    # What they showed is rebuilt from them.
    assert [flavor["proven"] for flavor in service.json("plan")["flavors"]] == [True]
    told = service.command("explain", "--pilot", done[0]["MachineAttrPilotName0"]).stdout
    for part in ("Node     lab", "Cause    idle", "Jobs run 1", "Events:", "PILOT-EXIT"):
        assert part in told


def test_pending_pilots_are_counted_once_across_kill_9_and_withdrawn_newest_first(pool, namespace, service):
    stranger = {"app.kubernetes.io/managed-by": "pilot-provisioner", "app.kubernetes.io/instance": "other"}
    namespace.apply(plain_pod("strangers", labels=stranger, nodeSelector=NOWHERE["node_selector"]))
    service.configure(backend(**NOWHERE, withdraw=False)).start()
    pool.submit(jobs(4))
    wait_for_reasons(service, pilot_on_its_way=4)
    oldest = {name(pod) for pod in settled_pilots(service, namespace, 5)}
    pool.submit(jobs(6))
    wait_for(lambda: len(pilots(namespace)) == 11, "ten pods, and the stranger's")
    for _ in range(2):
        let_cycles_pass(service, 3)
        service.kill()
        service.start()
        wait_for_reasons(service, pilot_on_its_way=10)
    let_cycles_pass(service, 3)
    assert len(pilots(namespace)) == 11

    pool.condor("condor_rm", "2")
    wait_for_reasons(service, pilot_on_its_way=4)
    let_cycles_pass(service, 6)
    assert len(pilots(namespace)) == 11
    service.reload(backend(withdraw=True))
    wait_for(lambda: len(pilots(namespace)) == 5, "the surplus to be withdrawn")
    assert {name(pod) for pod in pilots(namespace)} == oldest

    pool.condor("condor_rm", "1")
    wait_for(lambda: [name(pod) for pod in pilots(namespace)] == ["strangers"], "only the stranger's to stay")


def test_a_quota_holds_across_three_groups_and_is_shared(pool, namespace, service):
    for memory in (1024, 2048, 4096):
        pool.submit(jobs(10, f"request_memory = {memory}"))
    service.configure(backend(**NOWHERE, quota={"pilots": 5}))
    limited = {"pilot_on_its_way": 5, "quota.pilots": 25}
    plan = service.json("plan")
    assert [(row["wanted"], row["reason"]) for row in plan["groups"]] == [(10, "quota.pilots")] * 3
    assert pilots(namespace) == []

    service.start("--dry-run")
    wait_for_reasons(service, **limited)
    let_cycles_pass(service, 2)
    assert service.stop() == 0
    assert pilots(namespace) == []

    service.json("run", "--once")
    assert sorted(Counter(stored(pod, "shape") for pod in pilots(namespace)).values()) == [1, 2, 2]
    service.start()
    wait_for_reasons(service, **limited)
    let_cycles_pass(service, 4)
    assert len(pilots(namespace)) == 5


@pytest.mark.parametrize("workload", ["pod", "job"])
def test_a_resource_quota_is_a_reason_and_no_error(pool, namespace, service, workload):
    def allow(pods):
        # Ephemeral storage is a limit that the plan cannot know of, so the API server refuses.
        hard = {"requests.ephemeral-storage": f"{pods * 1536}Mi"}
        quota = {"kind": "ResourceQuota", "metadata": {"name": "few"}, "spec": {"hard": hard}}
        namespace.apply({"apiVersion": "v1", **quota})

    allow(2)
    wait_for(lambda: namespace.get("ResourceQuota", "few")["status"].get("used"), "the quota to apply")
    pool.submit(jobs(30))
    service.configure(backend(**NOWHERE, workload=workload)).start()
    report = wait_for(lambda: "resource_quota" in reasons(s := service.status()) and s, "the reason")
    assert report["warnings"] == []
    assert len(pilots(namespace)) <= 2
    allow(4)
    wait_for(lambda: len(pilots(namespace)) == 4, "the freed quota to be used")


def test_a_preempted_pilots_job_completes_on_another(pool, namespace, service):
    seat = f"example.org/{namespace.name}"  # the node has one, so the urgent pod must take the pilot's
    namespace.add_resource(seat, 1)
    for level, value in (("backfill", -10), ("urgent", 10)):
        priority = {
            "kind": "PriorityClass",
            "metadata": {"name": f"{namespace.name}-{level}"},
            "value": value,
        }
        namespace.apply({"apiVersion": "scheduling.k8s.io/v1", **priority})
    backfill = backend(priority_class=f"{namespace.name}-backfill", resources={seat: 1})
    service.configure(backfill).start()
    script = pool.schedd.home() / "stubborn.sh"
    # It ignores SIGTERM, and ends only once it has been started again.
    script.write_text(
        "#!/bin/sh\ntrap '' TERM\n"
        "grep -q '^NumShadowStarts = [2-9]' \"$_CONDOR_JOB_AD\" || while :; do sleep 1; done\n"
    )
    pool.submit(f"executable = {script}\ntransfer_executable = true\nqueue")
    [first] = wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to start")

    namespace.apply(plain_pod("urgent", {seat: 1}, priorityClassName=f"{namespace.name}-urgent"))
    wait_for(lambda: pool.jobs("JobStatus == 1"), "the job to return to the queue")
    wait_for(lambda: namespace.get("Pod", "urgent")["status"]["phase"] == "Running", "the urgent pod")
    namespace.delete("Pod", "urgent", grace=0)

    [job] = wait_for_history(pool, 1)
    assert job["NumShadowStarts"] >= 2
    assert first["PilotName"] not in job["LastRemoteHost"]
    assert "pilots_failing" not in service.log()


def plain_pod(pod_name, resources=None, labels=None, **spec):
    security = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "c", "image": node.PAUSE_IMAGE, "securityContext": security}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": pod_name, "labels": labels or {}},
        "spec": {"containers": [container | {"resources": {"limits": resources or {}}}], **spec},
    }
