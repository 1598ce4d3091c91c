"""job.sh on this machine, with no HTCondor."""

import os
import subprocess
import time
from urllib.parse import unquote, urlsplit

import pytest

from provisioner.sessions.request import SCRIPT


class Job:
    def __init__(self, folder):
        self.scratch, self.home, self.programs = (folder / name for name in ("scratch", "home", "bin"))
        for each in (self.scratch, self.home, self.programs):
            each.mkdir()
        self.out = self.scratch / "out/files"
        path = f"{self.programs}:/usr/bin:/bin"
        self.env = {"_CONDOR_SCRATCH_DIR": str(self.scratch), "HOME": str(self.home), "PATH": path}

    def run(self, kind, seconds=1000, slot="", server="exec sleep 1000", only_private="0"):
        (self.scratch / ".machine.ad").write_text(slot)
        (self.programs / "jupyter-lab").write_text(f"#!/bin/sh\n{server}\n")
        (self.programs / "jupyter-lab").chmod(0o755)
        command = [SCRIPT, "run", kind, "files", str(seconds), "1000", "1000", only_private]
        self.process = subprocess.Popen(command, env=self.env, cwd=self.scratch)
        while self.process.poll() is None and not (self.scratch / ".session").exists():
            time.sleep(0.01)
        return self

    def call(self, *command, stdin=""):
        return subprocess.check_output([SCRIPT, *command], env=self.env, input=stdin, text=True)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.process.terminate()
    job.process.wait()


def test_it_ends_at_its_limit_and_leaves_only_what_can_be_transferred(job):
    (job.programs / "find").symlink_to("/bin/false")  # many images have none
    job.run("jupyter")
    sockets = (job.scratch / ".session").resolve()
    assert sockets.stat().st_mode & 0o777 == 0o700
    (job.out / "a b").write_text("kept")
    (job.out / "good").symlink_to("a b")
    (job.out / "broken").symlink_to("nowhere")
    os.mkfifo(job.out / "pipe")
    (job.out / ".venv/..a").mkdir(parents=True)
    (job.out / ".venv/..a/lib64").symlink_to(job.home)
    (job.home / "outside").symlink_to("nowhere")
    (job.out / ".venv").chmod(0o500)
    job.call("limit", "0")
    assert job.process.wait() == 10
    assert {path.name for path in job.out.iterdir()} == {"a b", "good", ".venv", "session-not-copied.txt"}
    assert (job.out / ".venv").stat().st_mode & 0o700 == 0o700
    assert not any((job.out / ".venv/..a").iterdir())
    assert len((job.out / "session-not-copied.txt").read_text().splitlines()) == 3
    assert (job.home / "outside").is_symlink()
    assert not sockets.exists()


@pytest.mark.parametrize(("slot", "in_home"), [('PilotUser = "alice@lab"\n', True), ("", False)])
def test_only_a_pilot_made_for_the_user_has_the_home(job, slot, in_home):
    (job.scratch / "files").mkdir()
    (job.scratch / "files/earlier").touch()
    job.run("jupyter", slot=slot)
    assert job.call("enter").split()[2:4] == [str(int(in_home))] * 2
    job.call("script", stdin="touch new")
    job.call("stop")
    assert job.process.wait() == 0
    assert (job.home / "new").exists() == in_home
    assert sorted(path.name for path in job.scratch.glob("out/*/*")) == (
        [] if in_home else ["earlier", "new"]
    )


def test_a_server_that_fails_leaves_its_log(job):
    assert job.run("jupyter", server="echo no luck; exit 3").process.wait() == 12
    assert (job.out / "session-error.log").read_text() == "no luck\n"


def test_a_missing_server_has_its_own_exit_code(job):
    job.run("hub").call("enter", stdin="set -- no-such-server\n")
    assert job.process.wait() == 127


def test_a_hubs_server_runs_in_the_users_directory_and_finds_the_hubs_socket(job):
    """Jupyter's terminals start in the server's directory."""
    job.run("hub", server='echo "$JUPYTERHUB_API_URL" "$JUPYTERHUB_ACTIVITY_URL" >urls')
    sockets = (job.scratch / ".session").resolve()
    start = "export JUPYTERHUB_API_URL=http+unix://hub/api JUPYTERHUB_ACTIVITY_URL=http+unix://hub/api/a"
    job.call("enter", stdin=f"{start}; set -- jupyter-lab\n")
    assert job.process.wait() == 0
    urls = map(urlsplit, (job.out / "urls").read_text().split())
    found = [(unquote(url.hostname), url.path) for url in urls]
    assert found == [(f"{sockets}/hub", "/api"), (f"{sockets}/hub", "/api/a")]


def test_a_job_that_must_be_private_does_not_start_under_a_shared_account(job):
    assert job.run("hub", only_private="1").process.wait() == 13


@pytest.mark.parametrize("has_files", [False, True])
def test_a_hubs_folder_is_not_left_empty_in_the_home(job, has_files):
    (job.home / "files" / ("earlier" * has_files)).mkdir(parents=True)
    job.run("hub", seconds=0, slot='PilotUser = "alice@lab"\n', only_private="1")
    assert job.process.wait() == 10
    assert (job.home / "files").exists() == has_files


def test_a_hubs_job_that_was_never_used_sends_back_no_old_files(job):
    (job.scratch / "files").mkdir()
    (job.scratch / "files/earlier").touch()
    assert job.run("hub", seconds=0).process.wait() == 10
    assert not job.out.exists()
