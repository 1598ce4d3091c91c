"""The Slurm backend against real Slurm and real rootless Apptainer."""

import re
import shutil
import stat
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from lab import host, recipe, registry
from lab.slurm import Slurm
from provisioner.backend import (
    BackendError,
    Cause,
    Changed,
    Group,
    Launch,
    MadeFor,
    NoCapacity,
    OtherImage,
    Pilot,
    Program,
    Refusal,
    Rejected,
    Shape,
    State,
)
from provisioner.testing import BackendContract, Site, make_backend, wait_for
from renaming import RenamedBackend

TOKEN = "pool.t0ken.s3cret"
SCRIPT = """
trap 'echo "{\\"cause\\": \\"sigterm\\", \\"jobs_run\\": 1, \\"busy_seconds\\": 1}"; exit' TERM
touch running
until [ -e end ]; do sleep 0.05; [ ! -s "$PILOT_DRAIN_FILE" ] || cat "$PILOT_DRAIN_FILE" >drain; done
. ./end
"""


class SlurmSite(Site):
    token, can_be_priced = TOKEN, True

    def __init__(self, slurm):
        self.slurm, self.token_file = slurm, slurm.folder / "pool.token"
        self.token_file.write_text(TOKEN)
        self.folders = slurm.home / "pilots/contract/site"

    def settings(self):
        return {**self.slurm.backend_settings(self.token_file), "partition": "waiting"}

    def backend(self, **changes):
        return make_backend({**self.settings(), **changes})

    def program(self):
        return Program(str(recipe.BASE.path()), {}, "/etc/token", "/srv", 600, 30, None, ("sh", "-c", SCRIPT))

    def launch(self, name="p1", flavor="default", shape=(1, 256, 256), **changes):
        return Launch(Pilot(name, Group("site", flavor, Shape(*shape))), replace(self.program(), **changes))

    def pilots(self):
        jobs = self.slurm.run("squeue", "-h", "-o", "%j").split()
        return jobs + [f.name for f in self.slurm.home.glob("pilots/*/*/*") if f.name not in jobs]

    def field(self, name, letter):
        return self.slurm.run("squeue", "-h", "-t", "all", "-n", name, "-o", f"%{letter}").strip()

    def release(self, name):
        update = ("scontrol", "update", f"job={self.field(name, 'i')}", "partition=batch")
        host.wait_for(lambda: self.slurm.run(*update) == "", "Slurm, which may say to try again")

    def start(self, name):
        self.release(name)
        running = wait_for(lambda: list(self.slurm.home.glob("pilot.*/scratch/running")), "the container")
        self.scratch = running[0].parent

    def finish(self, name, last_line, exit_code, first=""):
        (self.scratch / "draft").write_text(f"{first}\necho '{last_line}'; exit {exit_code}")
        (self.scratch / "draft").rename(self.scratch / "end")

    def images(self, name):
        script = self.slurm.run("scontrol", "write", "batch_script", self.field(name, "i"), "-")
        return re.findall(rf"(?<= docker://)\S+|{re.escape(self.program().image)}(?= )", script)

    def drain_file(self, name):
        seen = self.scratch / "drain"
        return seen.read_text() if seen.exists() else ""

    @contextmanager
    def refusing(self):
        self.slurm.run("scontrol", "update", "partition=waiting", "state=drain", user="root")
        yield NoCapacity

    @contextmanager
    def hanging(self):
        yield {"command_prefix": ["sh", "-c", "sleep 600; true"]}

    def shim(self, command, script):
        """A prefix with which a Slurm command runs this script instead."""
        shim = self.slurm.folder / "shims" / command / command
        shim.parent.mkdir(parents=True, exist_ok=True)
        shim.write_text(f"#!/bin/sh\n{script}\n")
        shim.chmod(0o755)
        return [*self.slurm.prefix(), "env", f"PATH={shim.parent}:/usr/bin"]


@pytest.fixture
def site(sandbox):
    return SlurmSite(Slurm(sandbox.folder / "slurm").start())


def ended(backend, name="p1"):
    return wait_for(
        lambda: next((p for p in backend.observe().pilots if p.name == name and p.ending), None), name
    )


class TestContract(BackendContract, RenamedBackend):
    pass


def test_slurm_grants_what_the_flavor_says(site):
    flavors = {
        "gpu": {"partition": "gpu", "gpu": "gpu:a100", "sbatch_options": ["--hold", "--comment=it's $HOME"]},
        "node": {"exclusive": True, "time_limit": "2d", "shapes": [{"cpus": 64, "memory": "250Gi"}]},
        "long": {"partition": "short"},
    }
    backend = site.backend(flavors=flavors, account="osg")
    backend.launch(site.launch("g", "gpu", (4, 4096, 1, 2)))
    backend.launch(site.launch("n", "node", (64, 256000, 1)))
    assert [site.field("g", x) for x in "PaCmblk"] == [
        "gpu",
        "osg",
        "4",
        "4352M",
        "gres/gpu:a100:2",
        "12:00",
        "it's $HOME",
    ]
    assert [site.field("n", x) for x in "Pmhl"] == ["waiting", "0", "NO", "2-00:00:00"]
    with pytest.raises(Rejected, match="time limit is invalid"):
        backend.launch(site.launch("l", "long"))
    launches = [site.launch("c", "long"), site.launch("c", "node", image="/no/pilot.sif")]
    problems = [finding.subject for finding in backend.check(launches) if finding.problem]
    assert problems == ["flavor long", "flavor node: image"]
    assert sorted(site.pilots()) == ["g", "n"]


def test_the_container_gets_its_text_token_and_gpus_and_nothing_else(site):
    text = "a, b=c 'd' \"e\" $(touch f) `g` \\h\n#SBATCH --array=1-9\n}\u00e9"
    # As ssh does, this prefix prints a banner and hands its words to a shell.
    ssh = [
        *site.slurm.prefix(),
        "env",
        "SQUEUE_PARTITION=gpu",
        "OURS=1",
        "sh",
        "-c",
        'printf Welcome; eval "$*"',
        "-",
    ]
    backend = site.backend(
        command_prefix=ssh, flavors={"gpu": {"gpu": "gpu"}}, setup="export APPTAINER_BIND=/var"
    )
    launch = site.launch(flavor="gpu", shape=(1, 256, 256, 2), env={"TEXT": text})
    backend.launch(launch)
    assert [pilot.state for pilot in backend.observe().pilots] == [State.QUEUED]
    assert stat.S_IMODE((site.folders / "p1/token").stat().st_mode) == 0o600
    assert stat.S_IMODE(site.folders.stat().st_mode) == 0o700
    site.start("p1")
    for listing in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            assert TOKEN.encode() not in listing.read_bytes() + listing.with_name("environ").read_bytes()
    assert TOKEN not in site.slurm.run("scontrol", "write", "batch_script", site.field("p1", "i"), "-")
    show = f"""printf %s "$TEXT"; cat /etc/token
        echo $(id -u) $CUDA_VISIBLE_DEVICES ${{OURS-clean}}
        [ -e {site.folders} ] || echo hidden"""
    site.finish("p1", "last line", 3, first=show)
    pilot = ended(backend)
    assert (pilot.ending.detail, pilot.node) == ("exit code 3: last line", "lab")
    assert f"{text}{TOKEN}\n2002 0,1 clean\nhidden\n" in backend.report(pilot).log
    assert not (site.folders / "p1/token").exists()
    assert not site.scratch.parent.exists()


def test_a_pilot_in_another_image_gets_its_text_and_its_failures_have_the_right_cause(site):
    def launch(name, image, install="echo installed >/.tree/file"):
        inside = OtherImage(image, "/.tree", ("sh", "-c", install), files={"/etc/file": "file"})
        made = site.launch(name, "gpu", (1, 256, 256, 1), env={"TEXT": text}, inside=inside, command=("env",))
        backend.launch(replace(made, pilot=replace(made.pilot, made_for=MadeFor(image))))

    text = "a, b=c 'd' \"e\" $(touch f) `g` \\h\n$HOME\u00e9"
    login = f"export APPTAINER_DOCKER_USERNAME={registry.USER} APPTAINER_DOCKER_PASSWORD={registry.PASSWORD}"
    options = {"setup": f"{site.settings()['setup']}\n{login}", "apptainer_options": ["--unsquash"]}
    backend = site.backend(partition="batch", flavors={"gpu": {"gpu": "gpu"}}, **options)
    launch("good", registry.image("no-shell"))
    launch("private", registry.image("no-shell", private=True))
    launch("broken", registry.image("no-shell"), "echo no HTCondor here; exit 1")
    good, private, broken = (ended(backend, name) for name in ("good", "private", "broken"))
    assert f"\nTEXT={text}\n" in backend.report(good).log
    assert "\nCUDA_VISIBLE_DEVICES=0\n" in backend.report(good).log
    assert "authentication required" in private.ending.detail  # that password would go to any registry
    assert broken.ending.detail == "exit code 1: no HTCondor here"
    assert (private.pilot_image_failed, broken.pilot_image_failed) == (False, True)


def test_endings_outlast_slurms_memory_of_the_job(site):
    backend = site.backend()
    for name in ("p1", "cancelled"):
        backend.launch(site.launch(name))
    site.start("p1")
    site.slurm.run("scancel", "--batch", "--signal=TERM", "--name=p1")  # as before the time limit
    site.slurm.run("scancel", "--name=cancelled")
    assert ended(backend, "cancelled").ending.cause is Cause.WITHDRAWN
    before = ended(backend)
    assert (before.ending.cause, before.ending.jobs_run) == (Cause.SIGTERM, 1)
    forgetful = site.backend(command_prefix=site.shim("squeue", "true"))
    assert ended(forgetful) == before
    assert ended(forgetful, "cancelled").ending.cause is Cause.VANISHED


@pytest.mark.parametrize("taken", [True, False])
def test_an_unanswered_sbatch_leaves_no_orphan_and_no_duplicate(site, taken):
    submit = '/usr/bin/sbatch "$@" >/dev/null' if taken else ""
    prefix = site.shim("sbatch", f"{submit}\necho 'Socket timed out on send/recv operation' >&2; exit 1")
    for name in ("retried", "left"):
        with pytest.raises(BackendError, match="timed out") as error:
            site.backend(command_prefix=prefix).launch(site.launch(name))
        assert not isinstance(error.value, Refusal)
    backend = site.backend()
    backend.launch(site.launch("retried"))
    site.slurm.run("mkdir", f"{site.folders}/.trash-cut-short")
    backend.maintain()
    expected = ["left", "retried"] if taken else ["retried"]
    assert sorted(site.pilots()) == sorted(pilot.name for pilot in backend.observe().pilots) == expected


def test_withdrawal_and_start_cannot_both_win(site):
    backend = site.backend()
    backend.launch(site.launch("p1"))
    [stale] = backend.observe().pilots
    # The job starts just after squeue has called it pending.
    answer = f"{site.field('p1', 'i')} PENDING {site.folders}/p1"
    site.start("p1")
    with pytest.raises(Changed):
        site.backend(command_prefix=site.shim("squeue", f"echo {answer}")).remove(stale)
    assert (site.field("p1", "T"), (site.folders / "p1/token").exists()) == ("RUNNING", True)

    # The withdrawal is first, but dies before it cancels. The job then runs no container.
    backend.launch(site.launch("p2", command=("echo", "ran")))
    with pytest.raises(BackendError):
        site.backend(command_prefix=site.shim("scancel", "exit 1")).remove(
            replace(stale, name="p2", handle=None)
        )
    site.release("p2")
    assert ended(backend, "p2").ending.cause is Cause.WITHDRAWN
    assert "ran" not in (site.folders / "p2/output").read_text()

    # sbatch was so late that the folder is gone. Slurm makes it again, for the job's output.
    backend.launch(site.launch("p3"))
    shutil.rmtree(site.folders / "p3")
    site.release("p3")
    assert ended(backend, "p3").ending.cause is Cause.WITHDRAWN


def test_a_new_pilot_deletes_the_working_directory_of_a_killed_one_and_no_other(site):
    backend = site.backend(partition="batch")

    def working_directories():
        return {path.parents[1] for path in site.slurm.home.glob("pilot.*/scratch/running")}

    backend.launch(site.launch("killed"))
    [killed] = wait_for(working_directories, "the first container")
    site.slurm.kill_jobs()
    ended(backend, "killed")
    assert killed.exists()
    backend.launch(site.launch("running"))
    [running] = wait_for(lambda: working_directories() - {killed}, "the second container")
    assert not killed.exists()
    backend.launch(site.launch("short", command=("true",)))
    ended(backend, "short")
    assert working_directories() == {running}


def test_an_eviction_before_the_container_starts_is_no_failure(site):
    backend = site.backend(partition="batch", setup="touch ../waiting; while :; do sleep 0.1; done")
    backend.launch(site.launch())
    wait_for((site.folders / "waiting").exists, "the set-up")
    backend.evict(*backend.observe().pilots)
    assert ended(backend).ending.cause is Cause.SIGTERM


class LenientSlurm(Slurm):
    """As Slurm is by default: it takes a job that its partition will never run.

    Its prolog fails once the file `broken` exists, and it holds a job that exits with 42.
    """

    def _configure(self):
        super()._configure()
        settings = self.folder / "slurm.conf"
        prolog = self.folder / "prolog"
        prolog.write_text(f"#!/bin/sh\n[ ! -e {self.folder}/broken ]\n")
        prolog.chmod(0o755)
        more = f"Prolog={prolog}\nRequeueExitHold=42\n"
        settings.write_text(settings.read_text().replace("EnforcePartLimits=ALL\n", more))


def test_a_job_that_slurm_takes_but_will_never_run_is_stuck(sandbox):
    site = SlurmSite(LenientSlurm(sandbox.folder / "slurm").start())
    backend = site.backend(partition="short")
    backend.launch(site.launch())
    [pilot] = wait_for(
        lambda: [p for p in backend.observe().pilots if "PartitionTimeLimit" in p.detail], "Slurm's reason"
    )
    assert (pilot.stuck, pilot.started) == (True, None)
    assert [each.subject for each in backend.check([site.launch("c")]) if each.problem] == ["flavor default"]
    longest = site.launch("c", deadline=3 * 86400 - 90)
    for launch, fits in ((longest, True), (site.launch("c", deadline=3 * 86400), False)):
        assert any(each.problem for each in site.backend(partition=None).check([launch])) is not fits
    backend.remove(pilot)
    assert site.pilots() == []


def test_held_jobs_are_cleared_and_a_failed_prolog_is_a_failure_of_its_node(sandbox):
    site = SlurmSite(LenientSlurm(sandbox.folder / "slurm").start())

    def scontrol(*words):
        site.slurm.run("scontrol", *words, user="root")

    scontrol("create", "partition=closed", "nodes=all")
    flavors = {
        "held": {},
        "unrun": {"setup": "rm claim; exit 42"},  # as if it was held before it ran
        "barred": {"partition": "closed", "sbatch_options": ["--hold"]},
        "requeued": {"setup": "exit 42"},
        "unlucky": {"partition": "batch"},
    }
    backend = site.backend(flavors=flavors)
    for name in ("held", "unrun", "barred", "requeued"):
        backend.launch(site.launch(name, name))
    for name in ("unrun", "requeued"):  # as a site's job_submit plug-in can
        scontrol("update", f"job={site.field(name, 'i')}", "requeue=1")
        site.release(name)
    scontrol("hold", site.field("held", "i"))
    barred = site.field("barred", "i")  # squeue will hide it
    scontrol("update", "partition=closed", "allowgroups=root")
    scontrol("release", barred)

    def stuck():
        found = {pilot.name: pilot for pilot in backend.observe().pilots if pilot.stuck}
        return len(found) == 3 and "permitted to use" in found["barred"].detail and found

    pilots = wait_for(stuck, "Slurm's reasons")
    assert site.field("unrun", "T") == "SPECIAL_EXIT"
    requeued = ended(backend, "requeued")
    assert (requeued.ending.detail, site.field("requeued", "T")) == ("exit code 42", "SPECIAL_EXIT")
    for pilot in (*pilots.values(), requeued):
        backend.remove(pilot)
    assert site.pilots() == []

    (site.slurm.folder / "broken").touch()
    backend.launch(site.launch("unlucky", "unlucky"))
    unlucky = ended(backend, "unlucky")
    assert (unlucky.ending.cause, unlucky.node, unlucky.started) == (Cause.FAILED, "lab", None)
    assert "prolog" in unlucky.ending.detail
