"""What a job finds on a pilot, and the ways in which its owner can look at it."""

import shutil

import pytest
from pilot_launcher import SMALL, Launcher, job

from lab import images
from lab.host import wait_for

TOOLS = "python git wget curl condor_chirp tar gzip bzip2 xz zstd zip unzip rsync file bc jq gawk ssh"


@pytest.fixture
def pilots(pool, namespace):
    return Launcher(pool, namespace)


def output(pilots, script, **commands):
    home = pilots.pool.schedd.home()
    pilots.completed(
        cluster := pilots.pool.submit(
            job(script, output="$(Cluster).out", error="$(Cluster).err", **commands)
        )
    )
    assert (home / f"{cluster}.err").read_text() == ""
    return (home / f"{cluster}.out").read_text().splitlines()


@pytest.mark.parametrize("uid", [10000, 54321], ids=["its own uid", "a uid with no name"])
def test_environment(pilots, uid):
    env = {"HTTPS_PROXY": "http://127.0.0.1:1", "no_proxy": "a,b", "X509_USER_PROXY": "/pilots/own"}
    pilots.launch("plain", backend={"env": env}, change=lambda _: {"user": uid})
    ad = pilots.slot("plain")
    assert (ad["Name"], ad["Machine"]) == ("slot1@plain", "plain")

    script = f"""
        [ "$HOME" = "$_CONDOR_SCRATCH_DIR" ] && echo $USER $LOGNAME `whoami`; locale charmap;
        echo $HTTPS_PROXY $no_proxy $X509_USER_PROXY;
        for tool in {TOOLS}; do command -v $tool >/dev/null || echo no $tool; done;
        head -c 100M /dev/zero >/dev/shm/buffer && python -c "import sys; print(sys.executable)"
    """
    found = output(pilots, " ".join(script.split()), request_memory=256)
    assert found == ["pilot pilot pilot", "UTF-8", "http://127.0.0.1:1 a,b", "/usr/local/bin/python"]
    own = '"HOME=/h USER=u PATH=/bin LANG=de_DE.UTF-8 no_proxy=c"'
    script = (
        "echo $HOME $USER $PATH $no_proxy; locale charmap; LC_ALL=en_US.UTF-8 locale charmap currency_symbol"
    )
    assert output(pilots, script, environment=own) == ["/h u /bin c", "UTF-8", "UTF-8", "$"]


def test_jobs_find_a_gpu_driver_that_is_mounted_as_on_gke(pilots, namespace, sandbox):
    """The driver is a stand-in: another library under its name."""
    driver = sandbox.folder / "nvidia"
    for folder in ("bin", "lib64"):
        (driver / folder).mkdir(parents=True)
    root = images.PILOT.rootfs()
    shutil.copy(next(root.glob("usr/lib/*/libzstd.so.1")), driver / "lib64/libstandin.so.1")
    shutil.copy(root / "usr/bin/true", driver / "bin/nvidia-smi")
    namespace.enforce("privileged")  # for the host path
    namespace.add_resource()
    backend = {
        "volumes": [{"mount_path": "/usr/local/nvidia", "host_path": str(driver)}],
        "flavors": {"gpu": {"gpu": "nvidia.com/gpu"}},
    }
    simulated = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,2"}}
    pilots.launch("gke", SMALL._replace(gpus=2), backend=backend, pilot=simulated)

    loads = 'python -c "import ctypes, sys; ctypes.CDLL(sys.argv[1])" libstandin.so.1'
    shows = "echo $LD_LIBRARY_PATH $CUDA_VISIBLE_DEVICES"
    script = f"nvidia-smi && {loads} && LD_LIBRARY_PATH=/own {loads} && {shows}"
    path, devices = output(pilots, script, request_gpus=2)[0].split()
    assert path == "/usr/local/nvidia/lib64"
    assert [len(device.removeprefix("GPU-")) for device in devices.split(",")] == [36, 36]  # whole UUIDs


@pytest.mark.parametrize("mode", ["one user", "as on a batch node", "separate users"])
def test_owners_can_log_in_to_their_jobs_and_read_their_output(pilots, pool, namespace, mode):
    if mode == "separate users":
        namespace.enforce("baseline")
    batch = {"change": lambda _: {"user": 54321}, "backend": {"pod_patch": {"spec": {"hostname": "node7"}}}}
    pilots.launch(
        "open",
        SMALL._replace(cpus=2),
        pilot={"separate_users": mode == "separate users"},
        **(batch if mode == "as on a batch node" else {}),
    )
    cluster = pool.submit(job("echo so far; until [ -e done ]; do sleep 1; done", output="out"))
    pilots.running(cluster)

    def as_user(*command, user="alice", **options):
        home = pool.schedd.home(user)
        return pool.schedd.condor(
            "timeout", "150", "env", f"--chdir={home}", f"HOME={home}", *command, user=user, **options
        )

    login = ("condor_ssh_to_job", "-auto-retry", f"{cluster}.0")
    where, home, sandbox = as_user(*login, "echo $PWD $HOME $_CONDOR_SCRATCH_DIR").split()
    assert where == home == sandbox
    assert "hello" not in as_user(*login, "echo hello", user="bob", check=False)
    wait_for(lambda: as_user("condor_tail", f"{cluster}.0") == "so far\n", "the job's output")
    (pool.schedd.home() / "empty").touch()
    # HTCondor 23.9's default for this has an option that sftp refuses.
    options = "-oUser=%u -oIdentityFile=%i -oUserKnownHostsFile=%k -oProxyCommand=%x"
    sftp = f'_CONDOR_SSH_TO_JOB_sftp_CMD="sftp {options} condor-job.%h"'
    as_user(sftp, "condor_ssh_to_job", "-ssh", "sftp", f"{cluster}.0", input="put empty done\n")
    pilots.completed(cluster)

    shell = as_user("condor_submit", "-interactive", input="echo $((6 * 7)) `python -V`; exit\n")
    assert "42 Python 3" in shell
