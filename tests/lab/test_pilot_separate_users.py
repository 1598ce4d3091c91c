"""With `separate_users`, a job reaches neither the pilots' token, nor other jobs, nor the pilot."""

import pytest
from pilot_launcher import SMALL, Launcher, job

from lab.host import wait_for
from provisioner.model import Cause, Shape

SEPARATE = {"separate_users": True}
FORBIDDEN = {
    "read the mounted token": "cat /etc/pilot/token",
    "read the pilot's copy": "cat ../../tokens/pool",
    "read the signing key": "cat ../../keys/POOL",
    "read the logs": "cat ../../log/StartLog",
    "change the settings": "echo >>../../config",
    "move the pilot's directory": "mv /pilot/pilot.* /pilot/moved",
    "tell the startd about usage": "test -w ../../guard.pipe",
    "forge the exit record": "echo >>/dev/termination-log",
    "signal the startd": "kill -0 $STARTD",
    "signal the guard": "kill -0 $GUARD",
    "list a neighbour's sandbox": "ls $SANDBOX",
    "write there": "touch $SANDBOX/hello",
    "read its environment": "cat /proc/$NEIGHBOUR/environ",
    "signal it": "kill -0 $NEIGHBOUR",
    "change its file in /tmp": "echo >>/tmp/alice",
    "delete that": "rm -f /tmp/alice",
    "delete its file in /dev/shm": "rm -f /dev/shm/alice",
}
FINDS = """
STARTD=`pgrep -x condor_startd` GUARD=`pgrep -f ' -m guard'` NEIGHBOUR=`pgrep -fx 'sleep 1000'`
SANDBOX=`cat /tmp/alice`
[ "$STARTD" ] && [ "$GUARD" ] && [ "$NEIGHBOUR" ] && [ -d "$SANDBOX" ] || exit 1
"""


@pytest.fixture
def pilots(pool, namespace):
    namespace.enforce("baseline")
    return Launcher(pool, namespace)


def test_jobs_are_kept_apart(pilots, pool, namespace):
    pilots.launch("apart", Shape(8, 2048, 1024), pilot=SEPARATE)
    assert pilots.disagreements("apart") == {}
    neighbour = pool.submit(
        job("ipcmk -M 1000; touch /dev/shm/alice; echo $PWD >/tmp/alice; exec sleep 1000")
    )
    wait_for(lambda: namespace.kubectl("exec", "apart", "--", "pgrep", "-fx", "sleep 1000"), "alice's job")

    home = pool.schedd.home("bob")
    tries = "".join(
        f'({command}) >/dev/null 2>&1 && echo "can {what}"\n' for what, command in FORBIDDEN.items()
    )
    (home / "try.sh").write_text(f"{FINDS}{tries}echo $USER `whoami`\n")
    pilots.completed(pool.submit(job("sh try.sh", transfer_input_files="try.sh", output="tried"), user="bob"))
    assert (home / "tried").read_text() == "slot1_2 slot1_2\n"

    link = "ln -sf /etc/pilot/token"
    transfers = [
        job("true", transfer_output_files="/etc/pilot/token"),
        job("true", transfer_output_files="../../tokens/pool"),
        job(f"{link} named", transfer_output_files="named"),
        job(f"{link} unnamed"),
        job(f"{link} _condor_stdout", output="replaced"),
        job("ln -s ../../tokens folder", transfer_output_files="folder/pool"),
    ]
    clusters = [pool.submit(text, user="bob") for text in transfers]
    for cluster in clusters:
        wait_for(lambda: pool.jobs(f"ClusterId == {cluster} && HoldReasonCode == 12"), "a failed transfer")  # noqa: B023
    peeked = pool.submit(
        job(f"{link} _condor_stdout; touch /tmp/linked; sleep 999", output="peeked"), user="bob"
    )
    wait_for(lambda: namespace.kubectl("exec", "apart", "--", "ls", "/tmp/linked"), "the link")
    seen = pool.schedd.condor("condor_tail", f"{peeked}.0", user="bob", check=False)
    seen += "".join(file.read_text() for file in home.rglob("*") if file.is_file())
    assert pool.pilot_token_file.read_text().strip().split(".")[-1] not in seen

    # The next job in alice's slot has her job's uid, and must find nothing of it.
    pool.condor("condor_rm", "-all")
    wait_for(lambda: pilots.slot("apart")["NumDynamicSlots"] == 0, "the claims to end")
    leftovers = "whoami; find /tmp /dev/shm -mindepth 1; ipcs -m | grep slot; pgrep -u $USER -x sleep; true"
    pilots.completed(pool.submit(job(leftovers, output="left"), user="bob"))
    assert (home / "left").read_text() == "slot1_1\n"
    assert pool.history(f"ClusterId == {neighbour}")[0]["NumJobStarts"] == 1


def test_overruns_are_charged_to_the_account_that_caused_them(pilots, pool, namespace):
    pilots.launch("exact", Shape(3, 1024, 256), pilot=SEPARATE)
    forks = "import os, time; a = bytes([1]) * 150 * 2**20; os.fork(); os.fork(); time.sleep(1000)"
    neighbour = pool.submit(job(f'python -c "{forks}"', request_memory=256))
    pilots.running(neighbour)
    over = {
        pool.submit(job("mkdir -m 700 /tmp/d; fallocate -l 3G /tmp/d/big; sleep 1000"), user="bob"): 104,
        pool.submit(job("exec tail /dev/zero"), user="bob"): 102,
    }
    wait_for(lambda: len(pool.jobs("JobStatus == 5")) >= 2, "two holds")
    assert {ad["ClusterId"]: ad["HoldReasonSubCode"] for ad in pool.jobs("JobStatus == 5")} == over

    namespace.patch("Pod", "exact", {"spec": {"activeDeadlineSeconds": 1}})
    record, code = pilots.ending("exact")
    assert (record.cause, record.jobs_run, code) == (Cause.SIGTERM, 3, 0)
    [ad] = wait_for(lambda: pool.jobs("JobStatus == 1"), "the neighbour to be back in the queue")
    assert (ad["ClusterId"], ad["NumJobStarts"]) == (neighbour, 1)


def test_a_pilot_that_cannot_keep_jobs_apart_runs_none(pilots):
    as_root = {
        "pod_patch": {"spec": {"containers": [{"name": "htcondor", "securityContext": {"runAsUser": 0}}]}}
    }
    readable = {"pod_patch": {"spec": {"volumes": [{"name": "token", "secret": {"defaultMode": 0o444}}]}}}
    pilots.launch("no-root", SMALL, pilot=SEPARATE, change=lambda _: {"user": 10000, "separate_users": False})
    pilots.launch("readable", SMALL, pilot=SEPARATE, backend=readable)
    pilots.launch("unasked", SMALL, backend=as_root, change=lambda _: {"user": None})
    for name, detail in {
        "no-root": "needs the pilot to start as root",
        "readable": "jobs could read the token",
        "unasked": "runs as root only with separate_users",
    }.items():
        record, _ = pilots.ending(name)
        assert record.cause is Cause.FAILED
        assert detail in record.detail
