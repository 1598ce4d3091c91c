"""A real Slurm cluster of one machine, on the lab's node. It ends with the sandbox that holds it."""

import secrets
import shutil
import subprocess
from pathlib import Path
from typing import Any

from lab import host, node, recipe
from lab.daemons import new_port
from lab.host import LabError, wait_for

USER = "bob"
"""The ordinary account that submits."""
DAEMONS = {"slurmctld": "slurmctld -D -i", "slurmd": "slurmd -D"}


def sealed(folder: Path) -> list[str]:
    """A command prefix for the node. All that the command starts ends when the folder's sandbox does."""
    mark = f"CONDOR_CONFIG={folder}/none"  # see daemons.end_processes
    spaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*node.enter(), "env", "-i", f"PATH={node.PATH}", mark, *spaces]


class Slurm:
    """Its machine claims 64 cores, 256 GiB and four made-up `gpu:a100`.

    Partitions: `batch` (the default, 3 days), `gpu` (3 days), `short` (10 minutes), `waiting`, which takes
    jobs and starts none, and `urgent`, whose jobs preempt.
    It keeps no accounts, and confines no job with cgroups.
    """

    def __init__(self, folder: Path, more: str = "") -> None:
        """`more` is added to slurm.conf."""
        self.folder, self._more = folder, more
        self.home = folder / USER

    def start(self) -> "Slurm":
        for made in (self.folder / "state", self.home):
            made.mkdir(parents=True)
        shutil.chown(self.home, recipe.USERS[USER], recipe.USERS[USER])
        host.write_secret(self.folder / "munge.key", secrets.token_hex(32))
        self._configure()
        script = f"""
            mkdir -p /var/spool/slurmd && mount -t tmpfs tmpfs /var/spool/slurmd
            cd {self.folder}
            export SLURM_CONF=$PWD/slurm.conf
            munged --force --key-file=$PWD/munge.key --socket=$PWD/munge --pid-file=$PWD/munge.pid \
                --seed-file=$PWD/munge.seed --log-file=$PWD/munge.log
            {DAEMONS["slurmctld"]} &
            {DAEMONS["slurmd"]} &
            exec tini -- sh -c 'sh; sleep infinity'"""
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*sealed(self.folder), "sh", "-ec", script], stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        try:
            wait_for(lambda: (self.folder / "munge.pid").exists(), "munged", 60)
            wait_for(
                lambda: self.run("sinfo", "-h", "-p", "batch", "-o", "%T").strip() == "idle", "Slurm", 60
            )
        except LabError as error:
            raise LabError(f"{error}\n{host.tail(self.folder / 'log')}") from None
        return self

    def prefix(self, user: str = USER) -> list[str]:
        """A command prefix that reaches Slurm's commands, like ssh to a login node."""
        variables = [f"PATH={node.PATH}", f"SLURM_CONF={self.folder}/slurm.conf"]
        return [*node.enter(user), "env", "-i", f"--chdir={self.home}", *variables]

    def run(self, *command: str, user: str = USER, **options: Any) -> str:
        return host.run(*self.prefix(user), *command, **options)

    def signal(self, daemon: str, name: str) -> None:
        """Send a signal, such as "STOP", to "slurmctld" or "slurmd"."""
        self._beside_daemons(f"kill -{name} $(cat {daemon}.pid)")

    def stop(self, daemon: str, name: str = "KILL") -> None:
        self._beside_daemons(
            f"pid=$(cat {daemon}.pid); kill -{name} $pid; while [ -e /proc/$pid/exe ]; do sleep 0.1; done"
        )

    def start_again(self, daemon: str) -> None:
        self._beside_daemons(f"rm -f {daemon}.pid; {DAEMONS[daemon]} &")
        wait_for((self.folder / f"{daemon}.pid").read_text, f"{daemon} to start", 60)

    def kill_jobs(self, *, with_slurmstepd: bool = False) -> None:
        """SIGKILL for all processes of the running jobs. They are stopped first, so that none can react."""
        self._beside_daemons(f"""
            exec 2>/dev/null
            pids=$(scontrol listpids | awk '$1 + 0 > 1 {{ print $1 }}')
            parents=$(for pid in $pids; do awk '/^PPid/ && $2 > 1 {{ print $2 }}' /proc/$pid/status; done)
            pids=$(for pid in $parents $pids; do
                {"" if with_slurmstepd else "grep -q slurmstepd /proc/$pid/comm ||"} echo $pid; done)
            kill -STOP $pids; kill -KILL $pids""")

    def _beside_daemons(self, script: str) -> None:
        """Run it in the cluster's own process namespace, where the pid files are valid."""
        done = self.folder / "done"
        assert self._process.stdin
        self._process.stdin.write(f"({script}\n) </dev/null; touch {done}\n".encode())
        self._process.stdin.flush()
        wait_for(done.exists, f"`{script}`", 60)
        done.unlink()

    def backend_settings(self, token_file: Path) -> dict[str, Any]:
        return {
            "type": "slurm",
            "command_prefix": self.prefix(),
            "state_dir": str(self.home / "pilots"),
            "scratch_dir": str(self.home),
            "token_file": str(token_file),
            "apptainer": str(recipe.APPTAINER.path() / "bin/apptainer"),
            # For mksquashfs, and for a home that ends with the sandbox.
            "setup": f"export PATH=$PATH:{recipe.APPTAINER.path()}/bin HOME={self.home}",
        }

    def _configure(self) -> None:
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (self.folder / "gres.conf").write_text(
            "".join(f"Name=gpu Type=a100 File=/dev/{name}\n" for name in ("null", "zero", "full", "random"))
        )
        (self.folder / "slurm.conf").write_text(f"""\
ClusterName=lab
SlurmctldHost={node.NAME}({node.ADDRESS})
SlurmctldPort={new_port()}
SlurmdPort={new_port()}
SlurmUser=root
AuthInfo=socket={self.folder}/munge
StateSaveLocation={self.folder}/state
SlurmctldPidFile={self.folder}/slurmctld.pid
SlurmdPidFile={self.folder}/slurmd.pid
SlurmdSpoolDir=/var/spool/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PropagateResourceLimits=NONE
EnforcePartLimits=ALL
MailProg=/bin/true
MpiDefault=none
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PreemptParameters=send_user_signal
GresTypes=gpu
NodeName={node.NAME} NodeAddr={node.ADDRESS} CPUs=64 RealMemory=262144 Gres=gpu:a100:4
PartitionName=DEFAULT Nodes=ALL MaxTime=3-0 GraceTime=60
PartitionName=urgent PriorityTier=2
PartitionName=batch Default=YES
PartitionName=gpu
PartitionName=short MaxTime=10
PartitionName=waiting State=DOWN
{self._more}
""")
