"""A pilot ends itself, with no service running, and says why."""

import os
import re
import shutil
import subprocess

import pytest
from pilot_launcher import SMALL, Launcher, job

from lab import images, node, programs
from lab.host import wait_for
from provisioner.backend import read_exit_record
from provisioner.model import Cause


@pytest.fixture
def pilots(pool, namespace):
    return Launcher(pool, namespace)


def only(name):
    return {"requirements": f'PilotName == "{name}"'}


def test_idle_limit_and_lifetime(pilots, pool):
    short = pool.submit(job("sleep 2", queue=2, **only("worked")))
    pilots.launch("worked", idle=20, wait=120)
    pilots.launch("spare", idle=1, wait=10**6, pilot={"lifetime": "15s"})
    pilots.launch("unused", idle=20)

    record, code = pilots.ending("unused")
    assert (record.cause, record.jobs_run, code) == (Cause.IDLE, 0, 0)
    record, code = pilots.ending("spare")
    assert (record.cause, code) == (Cause.LIFETIME, 0)
    pilots.completed(short)
    record, code = pilots.ending("worked")
    assert (record.cause, record.jobs_run, code) == (Cause.IDLE, 2, 0)
    assert record.busy_seconds >= 4
    wait_for(lambda: not pool.slots(), "the pilots to take their ads with them")


def test_retirement(pilots, pool):
    # It ends five seconds after the pilot's lifetime, whenever it starts.
    outlast = "until [ `date +%s` -gt `expr $$(GLIDEIN_ToRetire) + 5` ]; do sleep 1; done"
    finishes = pool.submit(job(outlast, queue=2, **only("patient")))
    too_long = pool.submit(job("sleep 1000", **only("strict")))
    pilots.launch("patient", pilot={"lifetime": "45s", "retirement": "10m"})
    pilots.launch("strict", pilot={"lifetime": "45s", "retirement": "3s"})

    assert pilots.completed(finishes)["NumJobStarts"] == 1
    record, code = pilots.ending("patient")
    assert (record.cause, record.jobs_run, code) == (Cause.LIFETIME, 1, 0)
    record, code = pilots.ending("strict")
    assert (record.cause, record.jobs_run, code) == (Cause.LIFETIME, 1, 0)
    assert record.busy_seconds > 0
    wait_for(lambda: len(pool.jobs("JobStatus == 1")) == 2, f"{finishes}.1 and {too_long}.0 to be idle")


@pytest.mark.parametrize("whom", ["the entry point", "every process"])
def test_sigterm_returns_a_job_that_ignores_it(pilots, pool, namespace, whom):
    stubborn = pool.submit(job('trap "" TERM; touch /pilot/ready; while :; do sleep 1; done'))
    pilots.launch("told", pilot={"connect_timeout": "30s"})  # with which it asks its startd every second
    pilots.running(stubborn)
    wait_for(lambda: namespace.kubectl("exec", "told", "--", "ls", "/pilot/ready"), "the job to ignore it")
    # After the signal it has only a second to ask again.
    counted = ("exec", "told", "--", "sh", "-c", "grep -E '^(true|false) 1 ' /pilot/*/log/slots")
    wait_for(lambda: namespace.kubectl(*counted), "the pilot to count the job")
    if whom == "every process":  # of the pod, as Slurm does it
        namespace.kubectl("exec", "told", "--", "bash", "-c", "kill -TERM 1 -1", check=False)
    else:  # a passed deadline stops a pod as a deletion does, but leaves it to be read
        namespace.patch("Pod", "told", {"spec": {"activeDeadlineSeconds": 1}})

    record, code = pilots.ending("told")
    assert (record.cause, record.jobs_run, code) == (Cause.SIGTERM, 1, 0)
    wait_for(lambda: pool.jobs("JobStatus == 1"), "the job to be back in the queue")


@pytest.mark.htcondor(COLLECTOR_REQUIREMENTS='PilotName =!= "unlisted"')
def test_failures_are_told_apart(pilots, pool, namespace):
    namespace.set_token(pool.token("stranger", "READ"), "no-scope")
    namespace.set_token("not.a.token", "garbage")
    namespace.set_token(" \r\n", "empty")
    gpu = {"flavors": {"gpu": {"gpu": "nvidia.com/gpu"}}}
    namespace.add_resource()
    closed = {"collectors": [f"{node.ADDRESS}:9"], "connect_timeout": "3s"}
    cases = {
        "closed": ({"pilot": closed}, Cause.NO_COLLECTOR, "no answer from the collector"),
        "no-scope": ({"backend": {"token_secret": "no-scope"}}, Cause.NO_COLLECTOR, "refused the token"),
        "garbage": ({"backend": {"token_secret": "garbage"}}, Cause.NO_COLLECTOR, "refused the token"),
        "no-broker": (
            {"pilot": {"ccb": closed["collectors"]}, "idle": 10},
            Cause.NO_COLLECTOR,
            "no CCB broker",
        ),
        "unlisted": ({"idle": 10}, Cause.NO_COLLECTOR, "does not list this pilot"),
        "empty": ({"backend": {"token_secret": "empty"}}, Cause.FAILED, "is missing, empty"),
        "no-gpu": ({"backend": gpu, "shape": SMALL._replace(gpus=1)}, Cause.FAILED, "found 0 of 1 GPUs"),
        "no-apptainer": (
            {"pilot": {"containers": "required"}, "change": lambda _: {"containers": False}},
            Cause.FAILED,
            "Apptainer does not work",
        ),
        "bad-setting": ({"pilot": {"htcondor_config": {"SUSPEND": "(("}}}, Cause.FAILED, "startd exited"),
    }
    for name, (options, _, _) in cases.items():
        pilots.launch(name, **options)
    for name, (_, cause, detail) in cases.items():
        record, code = pilots.ending(name)
        assert (record.cause, code) == (cause, 1), name
        assert detail in record.detail
    assert "--- StartLog" in namespace.logs("bad-setting")


def test_the_cause_of_a_startds_death_is_named(pilots, namespace):
    pilots.launch("bad-setting", pilot={"htcondor_config": {"SUSPEND": "(("}})
    pilots.launch("no-log", pilot={"htcondor_config": {"STARTD_LOG": "/no/such/directory/StartLog"}})
    signals = {"killed": "KILL", "crashed": "SEGV"}
    for name in signals:
        pilots.launch(name)
    for name, signal in signals.items():
        pilots.slot(name)
        startd = "$(grep -lx condor_startd /proc/[0-9]*/comm | cut -d/ -f3)"
        namespace.kubectl("exec", name, "--", "bash", "-c", f"kill -{signal} {startd}", check=False)

    for name, detail in {
        "killed": r"the startd was killed by SIGKILL \(.*memory.*\): it logged no fatal error",
        "crashed": r"the startd was killed by SIGSEGV: it logged no fatal error",
        "bad-setting": r"the startd exited with code 4: .* ERROR '.*SUSPEND.*",
        "no-log": r"the startd exited with code \d+: .*/no/such/directory/StartLog.*",
    }.items():
        record, code = pilots.ending(name)
        assert (record.cause, code) == (Cause.FAILED, 1), name
        assert re.fullmatch(detail, record.detail), record.detail


def test_a_lost_collector_ends_idle_pilots_only(pilots, pool, namespace):
    busy = pool.submit(job("until [ -e /pilot/go ]; do sleep 1; done", **only("busy")))
    for name in ("busy", "idle"):
        pilots.launch(name, pilot={"connect_timeout": "16s"})
    pilots.slot("idle")
    pilots.running(busy)
    wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to start")
    pool.stop("collector")

    record, code = pilots.ending("idle")
    assert (record.cause, code) == (Cause.NO_COLLECTOR, 1)
    namespace.kubectl("exec", "busy", "--", "touch", "/pilot/go")
    assert pilots.completed(busy)["NumJobStarts"] == 1
    record, _ = pilots.ending("busy")
    assert (record.cause, record.jobs_run) == (Cause.NO_COLLECTOR, 1)


def test_two_pilots_share_a_host_under_rootless_apptainer(pilots, pool, sandbox):
    """As on a batch node: a read-only image, any uid, and only a working directory with the token in it."""
    uid, work = 65534, sandbox.folder / "work"
    work.mkdir()
    shutil.copyfile(pool.pilot_token_file, work / "pool.token")
    os.chown(work, uid, uid)
    clusters, processes = [], []
    try:
        for name in ("left", "right"):
            clusters.append(pool.submit(job("true", **only(name))))
            told = pilots.prepare(name, idle=1, wait=120, pilot={"connect_timeout": "20s"})[1].program
            env = {**told.env, told.token_path_env: "pool.token", "HOME": str(work), "PATH": os.defpath}
            apptainer = [*programs.command("apptainer"), "exec", "--userns", "--pwd", work, "--bind", work]
            line = [*apptainer, images.PILOT.rootfs(), *told.command]
            user = {"user": uid, "group": uid, "extra_groups": []}
            processes.append(subprocess.Popen(line, env=env, cwd=work, stdout=subprocess.PIPE, **user))
        for process in processes:
            output = process.communicate(timeout=180)[0].decode()
            record = read_exit_record(output, 0)
            assert record and (record.cause, record.jobs_run, process.returncode) == (Cause.IDLE, 1, 0), (
                output
            )
    finally:
        for process in processes:
            process.terminate()
    for cluster in clusters:
        pilots.completed(cluster)
    assert not list(work.glob("pilot.*"))
