"""Follows docs/install.md in a clean Debian tree, until jobs run. That page says what is replaced."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from lab import host, images, node, recipe
from lab.cluster import Namespace
from lab.host import CHECKOUT, LabError, say, wait_for
from lab.machine import Machine, booted
from lab.pool import Pool
from lab.sandbox import Sandbox

SUITES = {"wheel": recipe.OLDER_SUITE, "git": recipe.DEFAULT_SUITE}
IMAGE = "registry.example.org/pilot:1"
GIT_URL = "git+https://git.example.org/pilot-provisioner.git"


@dataclass(frozen=True)
class Page:
    """Its code blocks, in their order."""

    python: str
    package: str
    install: str
    image: str
    tokens: str
    allow: str
    namespace: str
    kubeconfig: str
    settings: str
    start: str
    submit: str
    watch: str
    credentials: str
    instance: str

    @classmethod
    def read(cls) -> Self:
        text = (CHECKOUT / "docs/install.md").read_text()
        blocks = re.findall(r"^```\w*\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        if len(blocks) != len(fields(cls)):
            raise LabError(f"docs/install.md has {len(blocks)} code blocks; name each in {__file__}")
        return cls(*blocks)


def line(block: str, word: str) -> str:
    [found] = [each for each in block.splitlines() if word in each]
    return found


class Walk:
    def __init__(self, sandbox: Sandbox, machine: Machine) -> None:
        self.sandbox, self.machine, self.page = sandbox, machine, Page.read()
        self.names = {GIT_URL: "git+file:///mnt/given/pilot-provisioner.git"}
        machine.path("/run/shell").write_text("export DEBIAN_FRONTEND=noninteractive\n")

    def type(self, block: str, *, downloads: bool = False) -> None:
        """Each block gets the variables and the umask that the one before has left, as in one shell."""
        for example, ours in self.names.items():
            block = re.sub(rf"{re.escape(example)}\b", ours, block)
        print(block, flush=True)
        # `set -e` alone would go on after a failure in `a && b`.
        script = f". /run/shell; cd; set -a\n{block}\n[ $? = 0 ]; {{ export -p; umask -p; }} >/run/shell"
        network = host.host_network() if downloads else []
        shell = [*network, *self.machine.enter(), "bash", "-euo", "pipefail", "-c", script]
        if code := subprocess.run(shell, stdin=subprocess.DEVNULL, check=False).returncode:
            raise LabError(f"that block exited with {code}. The journal:\n{self.machine.journal()}")

    def lend(self) -> None:
        """What the reader has already: a way to the package registries, and an administrator's kubectl."""
        self.machine.path("/etc/resolv.conf").write_text(Path("/etc/resolv.conf").read_text())
        for mount in images._pip_mounts(self.sandbox.folder):
            _, here, there, _ = re.split("[=:]", mount)
            self.machine.path(there).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(here, self.machine.path(there))
        self.machine.run("mkdir /root/.kube; ln -s /mnt/kubernetes/bin/kubectl /usr/local/bin/")
        flat = host.run("kubectl", f"--kubeconfig={node.KUBECONFIG}", "config", "view", "--flatten")
        self.machine.path("/root/.kube/config").write_text(flat)

    def install(self, origin: str) -> None:
        # The reader would answer apt's question.
        self.machine.path("/etc/apt/apt.conf.d/yes").write_text('APT::Get::Assume-Yes "true";\n')
        self.type(line(self.page.python, "# Debian"), downloads=True)
        if origin == "wheel":
            self.machine.run("cp /mnt/given/*.whl /root/")
        self.type(line(self.page.package, f"# a {origin}"))
        self.type(self.page.install, downloads=True)

    def build_image(self) -> None:
        context = self.sandbox.folder / "context"
        there = self.machine.run(f". /run/shell; echo {line(self.page.image, 'podman build').split()[-1]}")
        shutil.copytree(self.machine.path(there.strip()), context)
        self.names[IMAGE] = images.Image("pilot", context / "Containerfile", context).load()

    def add_pool(self, collector: str, namespace: str) -> Pool:
        """Steps 3 and 4, in a pool that does not yet let pilots advertise."""
        pool = self.sandbox.pool({"ALLOW_ADVERTISE_MASTER": "", "ALLOW_ADVERTISE_STARTD": ""})
        print(self.page.tokens, self.page.allow, sep="\n", flush=True)
        (made := pool.folder / "made").mkdir()
        pool.condor("env", f"--chdir={made}", "bash", "-euc", self.page.tokens)
        for file in made.iterdir():
            shutil.copy(file, self.machine.path("/root"))
        pool.reconfigure(dict(each.split(" = ") for each in self.page.allow.splitlines()))
        space = Namespace(f"{self.sandbox.name}-{len(self.sandbox.namespaces)}", self.sandbox.folder)
        self.sandbox.namespaces.append(space)
        self.names[collector] = pool.address
        self.names |= dict.fromkeys(("namespace pilots", f"namespace {namespace}"), f"namespace {space.name}")
        self.type(self.page.namespace)
        self.type(self.page.kubeconfig)
        return pool

    def run_a_job(self, pool: Pool, user: str) -> None:
        print(self.page.submit, flush=True)
        pool.schedd.condor(
            "env", f"--chdir={pool.schedd.home(user)}", "sh", "-c", self.page.submit, user=user
        )
        wait_for(lambda: pool.jobs("JobStatus == 2") or pool.history(), "the job to start", 600)
        self.type(self.page.watch.replace(" --watch", ""))
        [job] = wait_for(pool.history, "the job to end", 600)
        if job.get("ExitCode") != 0:
            raise LabError(f"the job failed: {job}")

        def is_reported() -> bool:
            rows = json.loads(self.machine.run(". /run/shell; provisioner report --json"))["rows"]
            return {row["user"] for row in rows if not row["idle"]} == {f"{user}@lab"}

        wait_for(is_reported, "`report` to show this job, and no other")

    def follow(self, origin: str) -> None:
        self.lend()
        self.install(origin)
        self.build_image()
        pool = self.add_pool("cm.example.org", "pilots")
        self.type(self.page.settings)
        self.type(self.page.start)
        self.run_a_job(pool, "alice")
        self.type("systemctl reload pilot-provisioner")
        self.type(self.page.credentials)
        self.type("systemctl reload pilot-provisioner; provisioner check")
        pool = self.add_pool("cm2.example.org", "pilots2")
        self.type(self.page.instance)
        self.run_a_job(pool, "bob")
        self.type("systemctl reload pilot-provisioner@two")


def check(origin: str, suite: str) -> None:
    tree, sandbox = recipe.Debian("systemd", ("systemd",), suite=suite).path(), Sandbox()
    try:
        given = sandbox.folder / "given"
        if origin == "wheel":
            host.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", given, CHECKOUT)
        else:
            host.run(
                "git", "-c", "safe.directory=*", "clone", "--bare", CHECKOUT, given / "pilot-provisioner.git"
            )
        shared = {"/mnt/given": given, "/mnt/kubernetes": recipe.KUBERNETES.path()}
        with host.lock("install-check"), booted(sandbox.folder / "machine", tree, shared) as machine:
            Walk(sandbox, machine).follow(origin)
    except LabError:
        print(sandbox.report())
        raise
    finally:
        sandbox.close()
    say(f"docs/install.md works from {origin} on Debian {suite}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=SUITES, help="git takes the last commit, and wheel the files as they are"
    )
    parser.add_argument("--suite", help="the Debian release; default: bookworm for wheel, trixie for git")
    arguments = parser.parse_args()
    try:
        for origin in [arguments.only] if arguments.only else SUITES:
            check(origin, arguments.suite or SUITES[origin])
    except LabError as error:
        sys.exit(f"lab: {error}")


if __name__ == "__main__":
    main()
