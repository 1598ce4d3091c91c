"""Backing off, probing and recovering."""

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
    stored,
    wait_for_history,
    wait_for_readings,
    wait_for_reasons,
)

from lab import images, node
from lab.cluster import request
from lab.host import wait_for
from lab.service import backend_settings

QUICK = {"scaling": {"first_burst": 3, "first_pause": "3s", "max_pause": "6s", "keep_failures": 100}}


def purposes(namespace, backend_name="lab"):
    return [stored(pod, "purpose") for pod in pilots(namespace) if stored(pod, "backend") == backend_name]


def bad_image(service, namespace, pool):
    missing = f"localhost/{namespace.name}:1"
    service.configure(backend(pilot={"image": missing}, start_timeout="10s", image_pull_policy="Never"))
    return missing, lambda: node.run("ctr", "-n", "k8s.io", "images", "tag", images.PILOT.load(), missing)


def bad_token(service, namespace, pool):
    good = pool.pilot_token_file.read_text().strip()
    namespace.set_token(good[:-8] + "AAAAAAAA")
    return "refused the token", lambda: namespace.set_token(good)


def exits_with(code):
    def arrange(service, namespace, pool):
        def script(text):
            metadata = {"name": "entry"}
            namespace.apply(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"run": text}}
            )

        script(f"exit {code}")
        patch = {"spec": {"containers": [{"name": "htcondor", "command": ["sh", "/entry/run"]}]}}
        service.configure(backend(volumes=[{"mount_path": "/entry", "config_map": "entry"}], pod_patch=patch))
        return f"code {code}", lambda: script("exec /usr/bin/tini -s -- /usr/local/lib/pilot/run")

    return arrange


@pytest.mark.parametrize(
    "fault", [bad_image, bad_token, exits_with(0), exits_with(1)], ids=["image", "token", "exit 0", "exit 1"]
)
def test_failing_pilots_fall_to_probes_move_their_demand_and_recover(pool, namespace, service, fault):
    # The second backend takes one pilot, which never starts: only the repaired first can run the jobs.
    second = backend_settings(namespace) | NOWHERE | {"preference": 1, "quota": {"pilots": 1}}
    service.configure(QUICK | {"backends": {"second": second}})
    named, repair = fault(service, namespace, pool)
    wait_for_readings(service.start())  # or demand could move because the first is unread
    pool.submit(jobs(4))

    def paused():
        report = service.status()
        return "pilots_failing" in reasons(report) and named in report["groups"][0]["detail"]

    wait_for(paused, f"a pause that names {named!r}")
    wait_for(lambda: purposes(namespace, "second") == ["demand"], "demand to move to the second backend")
    wait_for(lambda: "probe" in purposes(namespace), "a probe")
    assert purposes(namespace).count("demand") <= 5

    repair()
    wait_for_history(pool, 4)


def test_a_restart_rebuilds_a_pause_and_only_the_latest_failures_are_kept(pool, namespace, service):
    exits_with(1)(service, namespace, pool)
    service.configure(
        {"scaling": {"first_burst": 5, "first_pause": "1h", "max_pause": "1h", "keep_failures": 3}}
    )
    pool.submit(jobs(50))
    service.start()
    wait_for_reasons(service, pilots_failing=50)
    wait_for(lambda: len(pilots(namespace)) == len(pilots(namespace, "Failed")) == 3, "three to be kept")
    kept = {name(pod) for pod in pilots(namespace)}
    service.kill()
    service.start()
    wait_for_reasons(service, pilots_failing=50)
    let_cycles_pass(service, 3)
    assert {name(pod) for pod in pilots(namespace)} == kept
    assert "Cause    failed" in service.command("explain", "--pilot", min(kept)).stdout

    # New settings make new pilots, which do not wait for the pause to end.
    service.reload(backend(**NOWHERE))
    wait_for_reasons(service, pilot_on_its_way=5, first_burst=45)


@pytest.mark.htcondor(ZERO_LIMIT=0)
def test_jobs_that_never_start_get_rare_probes_and_others_of_their_size_are_served(pool, namespace, service):
    service.configure(LEAVING | {"scaling": {"first_burst": 2, "first_pause": "1h", "keep_failures": 100}})
    pool.submit(jobs(30, 'concurrency_limits_expr = strcat("ze", "ro")'))  # the service does not read this
    service.start()
    wait_for_reasons(service, pilots_unclaimed=30)
    assert "concurrency limit" in service.command("explain", "1.0").stdout

    pool.submit(jobs(1))
    wait_for_history(pool, 1)
    service.reload({"scaling": {"first_pause": "20s"}})  # only now, or that job could take the probe
    wait_for(lambda: "probe" in purposes(namespace), "a probe")
    let_cycles_pass(service, 3)
    assert purposes(namespace).count("probe") == 1
    assert purposes(namespace).count("demand") <= 3


def test_a_storm_of_preemptions_trips_nothing(pool, namespace, service):
    service.configure({"scaling": {"first_pause": "1h", "max_pause": "1h"}})
    # A job whose pilot is evicted just as it starts counts as running until its lease is over.
    pool.submit(jobs(2, "job_lease_duration = 20", seconds=600))
    service.start()
    evicted = set()

    def newcomers():
        return {name(pod) for pod in pilots(namespace, "Running")} - evicted

    while len(evicted) < 6:
        running = wait_for(newcomers, "new pilots")
        for pod in running:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
            request("POST", namespace.path("Pod", f"{pod}/eviction"), json=eviction)
        evicted |= running
    wait_for(lambda: service.status()["pilots"]["busy"] == 2, "the jobs to run again")
    assert "pilots_failing" not in service.log()
    assert set(purposes(namespace)) == {"demand"}


@pytest.mark.htcondor(NEGOTIATOR_INTERVAL=600)
def test_with_a_slow_negotiator_pilots_stay_for_their_first_match_and_are_not_blamed(
    pool, namespace, service
):
    service.configure({"pilot": {"idle_timeout": "3s"}}).start()
    assert wait_for(lambda: service.status()["negotiation_period_s"], "the period") == 600
    pool.freeze("negotiator")  # or each submission would start a cycle
    pool.submit(jobs(1))
    first = wait_for(lambda: pilots(namespace, "Succeeded"), "a pilot to leave before any cycle")[0]
    assert exit_record(first)["jobs_run"] == 0
    assert "under two negotiation cycles" in service.status()["warnings"][0]

    service.reload({"pilot": {"idle_timeout": "auto"}})

    def patient_pilot():
        return [
            pod
            for pod in pilots(namespace, "Running")
            if stored(pod, "revision") != stored(first, "revision")
        ]

    [pod] = wait_for(patient_pilot, "a pilot with the automatic limit")
    env = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert env["PILOT_IDLE_TIMEOUT"] == "1800"
    wait_for_reasons(service, pilot_ready=1)
    pool.resume("negotiator")
    wait_for(lambda: pool.condor("condor_reschedule") and pool.history(), "the job to run")
    assert "pilots_unclaimed" not in service.log()
    assert set(purposes(namespace)) == {"demand"}


def test_a_class_whose_first_job_lasts_scales_up_fast(pool, namespace, service):
    service.configure({"scaling": {"first_burst": 1}})
    pool.submit(jobs(100, seconds=600))
    service.start("--dry-run")  # so that it shows its grant, and starts no more than the one pilot below
    wait_for_reasons(service, pilot_on_its_way=1, first_burst=99)
    service.json("run", "--once")
    wait_for_reasons(service, pilot_on_its_way=1 + 4 + 30, ramp=99 - 35)
    assert len(pilots(namespace)) == 1
