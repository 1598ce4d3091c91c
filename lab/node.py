"""The lab's one machine: a Debian tree in its own namespaces, which runs Kubernetes."""

import ctypes
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from lab import cgroups, host, recipe
from lab.host import CACHE, RUN, LabError, wait_for

NAME = "lab"
ADDRESS = "10.88.0.1"
API_SERVER = f"https://{ADDRESS}"
API_SERVICE_ADDRESS = "10.96.0.1"
TOKEN_WEBHOOK_PORT = 9443
"""The API server posts a TokenReview to this loopback port for each token that it doesn't know."""
PAUSE_IMAGE = "localhost/pause:lab"
KUBECONFIG = RUN / "kubeconfig"
CA_FILE = RUN / "certs" / "apiserver.crt"
ADMIN_TOKEN_FILE = RUN / "admin.token"
PATH = "/usr/sbin:/usr/bin"


def pid() -> int | None:
    """The host's number for the lab's process 1, if the lab is running."""
    try:
        number = int((RUN / "pid").read_text())
        ours = f"CACHE={CACHE}".encode() in Path(f"/proc/{number}/environ").read_bytes().split(b"\0")
    except (OSError, ValueError):
        return None
    return number if ours else None  # after a reboot, the number may be a stranger's


def _running_pid() -> int:
    if number := pid():
        return number
    raise LabError("the lab is not running: start it with `python -m lab up`")


def enter(user: str = "root") -> list[str]:
    """A command prefix that runs a program on the node. It ends with the lab at the latest."""
    spaces = ["--mount", "--net", "--pid", "--uts", "--ipc"]
    uid = 0 if user == "root" else recipe.USERS[user]
    return ["nsenter", f"--target={_running_pid()}", *spaces, f"--setuid={uid}", f"--setgid={uid}"]


def run(*command: str | Path, user: str = "root", env: dict[str, str] | None = None, **options: Any) -> str:
    """Run a program on the node, where the cache folder has the same path as on the host."""
    return host.run(*enter(user), *command, env={"PATH": PATH, **(env or {})}, **options)


def join_network() -> None:
    """Move this thread, and all that it starts from now on, into the lab's network."""
    # os.setns needs Python 3.12.
    libc = ctypes.CDLL(None, use_errno=True)
    if not in_network():
        way_back = os.open("/proc/self/ns/net", os.O_RDONLY)
        os.environ[host.HOST_NETWORK] = f"/proc/{os.getpid()}/fd/{way_back}"
        with Path(f"/proc/{_running_pid()}/ns/net").open() as network:
            if libc.setns(network.fileno(), 0):
                raise LabError(f"cannot join the lab's network: {os.strerror(ctypes.get_errno())}")


def in_network() -> bool:
    number = pid()
    return bool(number) and Path("/proc/thread-self/ns/net").samefile(f"/proc/{number}/ns/net")


def kubeconfig(token: str, namespace: str = "default", server: str = API_SERVER) -> str:
    cluster = {"server": server, "certificate-authority": str(CA_FILE)}
    context = {"cluster": NAME, "user": NAME, "namespace": namespace}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": NAME, "cluster": cluster}],
        "users": [{"name": NAME, "user": {"token": token}}],
        "contexts": [{"name": NAME, "context": context}],
        "current-context": NAME,
    }
    return json.dumps(document, indent=2)


def boot() -> None:
    """Start the namespaces and the first daemons. The rest wait for `KUBECONFIG` to appear."""
    root, kubernetes = recipe.NODE.path(), recipe.KUBERNETES.path()
    groups = cgroups.choose(*(Path("/proc/self", f).read_text() for f in ("cgroup", "mounts")))
    shutil.rmtree(RUN, ignore_errors=True)
    (RUN / "logs").mkdir(parents=True)
    _write_configuration()
    (RUN / "cgroups").write_text("".join(f"{folder}\n" for folder in groups))
    for folder in groups:
        cgroups.create(folder)
    v2 = (groups[0] / "cgroup.controllers").exists()
    joins = "".join(f"echo $$ >{shlex.quote(str(g / 'cgroup.procs'))}; " for g in groups)
    unshare = "unshare --mount --net --pid --cgroup --uts --ipc --fork --kill-child"
    script = shutil.copy(Path(__file__).with_name("boot.sh"), RUN)  # bash reads it as it goes
    with (RUN / "logs" / "boot.log").open("w") as log:
        process = subprocess.Popen(
            ["sh", "-ec", f'{joins}exec {unshare} bash "$0"', script],
            env={
                "PATH": f"{PATH}:/sbin:/bin",
                "ROOT": str(root),
                "CACHE": str(CACHE),
                "KUBERNETES": str(kubernetes),
                "CGROUPS": "v2" if v2 else "v1",
                "ADDRESS": ADDRESS,
                "API_SERVICE_ADDRESS": API_SERVICE_ADDRESS,
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )

    def reach(file: Path) -> None:
        wait_for(lambda: file.exists() or process.poll() is not None, f"the node to write {file}")
        if process.returncode is not None:
            raise LabError(f"the node did not start:\n{host.tail(RUN / 'logs' / 'boot.log')}")

    if v2:
        reach(RUN / "entered")
        wait_for(lambda: cgroups.vacate(groups[0]), "the lab's top cgroup to be empty")
    reach(CA_FILE)


def halt() -> None:
    """End every process in the lab, and with them its mounts and network; remove its cgroups."""
    listing = RUN / "cgroups"
    groups = [Path(line) for line in listing.read_text().splitlines()] if listing.exists() else []

    def gone() -> bool:
        if number := pid():  # asked each time: a boot that was cut short may only now have one
            os.kill(number, signal.SIGKILL)
            return False
        return all(cgroups.remove(folder) for folder in groups)

    wait_for(gone, "the lab's processes to end")
    for bulky in ("containerd", "kubelet"):
        shutil.rmtree(RUN / bulky, ignore_errors=True)
    listing.unlink(missing_ok=True)


def _write_configuration() -> None:
    token = secrets.token_hex(16)
    host.write_secret(ADMIN_TOKEN_FILE, token)
    host.write_secret(RUN / "tokens.csv", f"{token},admin,1,system:masters\n")
    webhook = json.loads(kubeconfig(""))
    webhook["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{TOKEN_WEBHOOK_PORT}/"}
    addresses = {"subnet": "10.88.0.0/16", "gateway": ADDRESS, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "lab0", "isGateway": True}
    network = {
        "cniVersion": "0.4.0",
        "name": NAME,
        "plugins": [{**bridge, "ipam": {"type": "host-local", **addresses}}],
    }
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "maxPods": 250,
        "podLogsDir": str(RUN / "logs" / "pods"),
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "featureGates": {"KubeletInUserNamespace": True},  # a refused rlimit is then harmless
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    (RUN / "cni").mkdir()
    for name, document in {
        "webhook.json": webhook,
        "cni/lab.conflist": network,
        "kubelet.json": kubelet,
    }.items():
        (RUN / name).write_text(json.dumps(document, indent=2))
    (RUN / "containerd.toml").write_text(f"""\
version = 2
root = "{RUN}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true  # works without CAP_SYS_RESOURCE
disable_hugetlb_controller = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{RUN}/cni"
""")
