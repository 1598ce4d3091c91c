"""Jobs that use more memory or disk than they asked for. These also run on cgroup v2: see docs/lab.md."""

import re
from pathlib import Path

import pytest
from pilot_launcher import Launcher, job

from lab.host import CHECKOUT, wait_for
from provisioner.model import Cause, Shape

MEMORY, DISK = 102, 104
REMEDIES = {MEMORY: "raise request_memory", DISK: "raise request_disk"}
NEIGHBOUR = "echo mine >/tmp/kept; until [ -e /pilot/go ]; do sleep 1; done; grep mine /tmp/kept"


@pytest.fixture
def pilots(pool, namespace):
    return Launcher(pool, namespace)


def python(code):
    return f'python -c "{code}"'


def allocate(megabytes, seconds):
    return python(f"import time; a = bytes([1]) * {megabytes} * 2**20; time.sleep({seconds})")


def held(pool, cluster, subcode):
    def settled():
        return pool.jobs(f"ClusterId == {cluster} && JobStatus == 5") or pool.history(
            f"ClusterId == {cluster}"
        )

    [ad] = wait_for(settled, f"job {cluster} to be held")
    assert (ad["JobStatus"], ad.get("HoldReasonSubCode")) == (5, subcode), ad["Arguments"]
    assert REMEDIES[subcode] in ad["HoldReason"]
    return ad


def documented(language, word):
    """The one block of docs/submitting.md or docs/pilot.md that has this word."""
    text = "".join(Path(CHECKOUT, "docs", page).read_text() for page in ("submitting.md", "pilot.md"))
    [block] = [block for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) if word in block]
    return block


def test_jobs_over_their_request_are_held_although_the_pilot_has_room(pilots, pool):
    own_cron_job = {
        "STARTD_CRON_JOBLIST": "OWN",
        "STARTD_CRON_OWN_EXECUTABLE": "/bin/true",
        "STARTD_CRON_OWN_MODE": "OneShot",
    }
    pilots.launch("roomy", Shape(9, 4608, 4608), pilot={"htcondor_config": own_cron_job})
    nameless = "import os, time; os.posix_fallocate(os.memfd_create(str()), 0, 200 * 2**20)"
    over = {
        pool.submit(job(allocate(300, 1000))): MEMORY,
        pool.submit(job("exec 3>/dev/shm/big; head -c 200M /dev/zero >&3; sleep 1000")): MEMORY,
        pool.submit(job("head -c 50M /dev/zero >big; sleep 1000")): DISK,
        pool.submit(job("exec 3>/var/tmp/big; head -c 50M /dev/zero >&3; sleep 1000")): DISK,
        pool.submit(job(python(f"{nameless}; time.sleep(1000)"))): MEMORY,
        # It outlives its parent, and so is no longer below the starter.
        pool.submit(job(f"(setsid {allocate(300, 1000)} &); sleep 1000")): MEMORY,
    }
    forks = "import os, time; a = bytes([1]) * 150 * 2**20; os.fork(); os.fork(); time.sleep(20)"
    within = [
        pool.submit(job(python(forks), request_memory=256)),  # four processes share one copy
        pool.submit(job("head -c 50M /dev/zero >big; sleep 20; rm big", request_disk="DiskUsage")),
        pool.submit(re.sub(r"request_memory.*", "", job(allocate(200, 20)))),  # as older schedds do
    ]
    for cluster, subcode in over.items():
        assert " and had " in held(pool, cluster, subcode)["HoldReason"]
    for cluster in within:
        pilots.completed(cluster)


@pytest.mark.parametrize(
    ("subcode", "scripts"),
    [
        (
            MEMORY,
            [
                "exec tail /dev/zero",
                "cat /dev/zero >/dev/shm/big",
                # One system call, which a SIGSTOP does not interrupt.
                python("import mmap; mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"),
            ],
        ),
        (
            DISK,
            [
                "head -c 3G /dev/zero >/tmp/big; sleep 1000",
                "head -c 3G /dev/zero >big; sleep 1000",
                "fallocate -l 3G big; sleep 1000",
            ],
        ),
    ],
    ids=["memory", "disk"],
)
def test_a_job_that_would_end_the_pilot_is_held_and_its_neighbour_goes_on(
    pilots, pool, namespace, subcode, scripts
):
    pilots.launch("shared", Shape(2, 512, 256))
    neighbour = pool.submit(job(NEIGHBOUR))
    wait_for(lambda: namespace.kubectl("exec", "shared", "--", "cat", "/tmp/kept"), "the neighbour to start")
    for script in scripts:
        held(pool, pool.submit(job(script)), subcode)

    left = ("exec", "shared", "--", "find", "/tmp", "/var/tmp", "/dev/shm", "-mindepth", "1")
    wait_for(lambda: namespace.kubectl(*left) == "/tmp/kept\n", "the held jobs' files to be removed")
    namespace.kubectl("exec", "shared", "--", "touch", "/pilot/go")
    assert pilots.completed(neighbour)["NumJobStarts"] == 1
    wait_for(lambda: not namespace.kubectl(*left), "the last job's files to be removed")


def test_a_job_that_forks_all_the_time_is_not_overestimated(pilots, pool):
    (pool.schedd.home() / "forks.py").write_text(
        "import multiprocessing, subprocess, time\n"
        "data = bytes([1]) * 400 * 2**20\n"
        "for _ in range(150):\n"
        "    with multiprocessing.get_context('fork').Pool(2) as workers:\n"
        "        workers.map(time.sleep, [0.05, 0.05])\n"
        "    subprocess.run('true')\n"
    )
    pilots.launch("tight", Shape(1, 448, 256))
    cluster = pool.submit(job("python forks.py", transfer_input_files="forks.py", request_memory=448))
    wait_for(lambda: pool.history() or pool.jobs("JobStatus == 5"), "the job to end")
    assert not pool.jobs("JobStatus == 5")
    pilots.completed(cluster)


def test_an_overrun_that_the_guard_misses_is_reported_as_what_it_is(pilots, pool, namespace):
    pilots.launch("late", Shape(2, 256, 256))
    pilots.running(neighbour := pool.submit(job("until [ -e /pilot/end ]; do sleep 0.5; done")))
    grows = "touch /tmp/up; until [ -e /pilot/go ]; do sleep 1; done; exec tail /dev/zero"
    cluster = pool.submit(job(grows, **{"+HookKeyword": '"OTHER"'}))

    def shell(command, **options):
        return namespace.kubectl("exec", "late", "--", "sh", "-c", command, **options)

    wait_for(lambda: shell("ls /tmp/up"), "the job to start")
    kills_everything = shell("cat /sys/fs/cgroup/memory.oom.group", check=False).strip() == "1"
    shell("pkill -STOP -f ' -m guar[d]' && touch /pilot/go", check=not kills_everything)
    if kills_everything:  # cgroup v2
        ending = pilots.observed_ending("late")
        assert (ending.cause, ending.overrun) == (Cause.FAILED, "memory")
    else:
        wait_for(lambda: shell("pgrep -f 'job-hook kille[d]'"), "the kernel to kill the job")
        shell("pkill -CONT -f ' -m guar[d]'")
        assert "the kernel killed the job" in held(pool, cluster, MEMORY)["HoldReason"]
        shell("touch /pilot/end")
        assert pilots.completed(neighbour)["NumJobStarts"] == 1


def test_a_pod_that_is_evicted_for_its_own_disk_use_has_failed(pilots, pool, namespace):
    pilots.launch("full", Shape(1, 256, 16), backend={"disk_headroom": "16Mi"})
    pilots.slot("full")
    namespace.kubectl(
        "exec", "full", "--", "sh", "-c", "pkill -STOP -f ' -m guar[d]'; fallocate -l 64M /tmp/big"
    )
    ending = pilots.observed_ending("full")
    assert (ending.cause, ending.overrun) == (Cause.FAILED, "disk")
    assert "disk_headroom" in ending.detail


@pytest.mark.htcondor(PERIODIC_EXPR_INTERVAL=2)
def test_recipes_that_retry_with_more(pilots, pool):
    with pool.schedd.config_file.open("a") as config:
        config.write(documented("ini", "JOB_TRANSFORM"))
    pool.schedd.restart("schedd")
    pilots.launch("retries", Shape(3, 2048, 1024))

    def with_recipe(script, recipe):
        return job(script).replace("\nqueue", f"\n{recipe}\nqueue")

    doubling = documented("ini", "NumHolds").replace("2048", "200").replace("4000000", "30000")
    usual = """
        request_memory = ifThenElse(isUndefined(MemoryUsage), 200, max({MemoryUsage * 3 / 2, 200}))
        periodic_release = JobStatus == 5 && HoldReasonCode == 34 && NumJobStarts < 3
    """
    clusters = [
        pool.submit(with_recipe(allocate(300, 20), doubling)),
        pool.submit(with_recipe("head -c 40M /dev/zero >big; sleep 20; rm big", doubling)),
        pool.submit(with_recipe(allocate(300, 20), usual)),
    ]
    for cluster in clusters:
        assert pilots.completed(cluster)["NumHolds"] == 1
