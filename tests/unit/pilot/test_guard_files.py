"""To which job the pilot's guard assigns a file in a shared directory. The jobs are real processes."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from guard import files, processes
from guard.jobs import Job

MIB = 2**20


class Shell:
    """A job that runs the commands that it is given."""

    def __init__(self, stack, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = stack.enter_context(subprocess.Popen("sh", cwd=folder, text=True, **pipes))
        self.job = Job(0, "slot1_1", folder, os.getuid())
        self.job.processes = [processes.table()[self.process.pid]]

    def run(self, command):
        print(f"{command}; echo done", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"


@pytest.fixture
def shells(tmp_path):
    with ExitStack() as stack:
        yield [Shell(stack, tmp_path) for _ in range(2)]


def scanned(shared, shells):
    """The whole MiB of each job."""
    jobs = [shell.job for shell in shells]
    shared.scan(jobs)
    return [shared.size(job) // MIB for job in jobs]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("head -c 4M /dev/zero >file", "echo small >other", [4, 0]),
        ("mkdir -p a/b; head -c 4M /dev/zero >a/b/file; ln a/b/file link", "true", [4, 0]),
        ("exec 3>file; head -c 4M /dev/zero >&3", "head -c 9M /dev/zero >/dev/null", [4, 0]),
        ("head -c 4M /dev/zero >file", "head -c 9M /dev/zero >/dev/null", [0, 0]),  # either may have
        ("fallocate -l 4M file", "true", [0, 0]),
        ("truncate -s 1G sparse; ln -s /usr link", "true", [0, 0]),
    ],
)
def test_a_file_belongs_to_the_only_job_that_can_have_written_it(tmp_path, shells, first, second, expected):
    shared = files.SharedFiles([tmp_path], "wchar", lambda: None)
    scanned(shared, shells)
    shells[0].run(first)
    shells[1].run(second)
    assert scanned(shared, shells) == expected
    assert scanned(shared, shells) == expected


def test_a_file_of_an_ended_job_passes_to_the_job_that_writes_to_it(tmp_path, shells):
    shared = files.SharedFiles([tmp_path], "wchar", lambda: None)
    shells[0].run("head -c 2M /dev/zero >left; head -c 2M /dev/zero >reused")
    assert scanned(shared, shells[:1]) == [4]
    shells[1].run("head -c 3M /dev/zero >reused")
    assert scanned(shared, shells[1:]) == [3]
    assert shared.total() // MIB == 5


def test_a_wrong_guess_is_corrected_when_the_file_grows_and_a_rename_changes_nothing(tmp_path, shells):
    shared = files.SharedFiles([tmp_path], "wchar", lambda: None)
    scanned(shared, shells)
    shells[0].run("fallocate -l 1M part")
    shells[1].run("head -c 2M /dev/zero >/dev/null")
    assert scanned(shared, shells) == [0, 1]
    shells[0].run("head -c 7M /dev/zero >>part")
    assert scanned(shared, shells) == [8, 0]
    shells[0].run("mv part whole")
    shells[1].run("head -c 9M /dev/zero >/dev/null")
    assert scanned(shared, shells) == [8, 0]


@pytest.mark.parametrize(
    ("allowed", "removed"),
    [(8, set()), (6, {"left"}), (3, {"left", "large"}), (0, {"left", "large", "small"})],
)
def test_only_as_much_is_removed_as_is_needed(tmp_path, shells, allowed, removed):
    shared = files.SharedFiles([tmp_path], "wchar", lambda: None)
    ended, running = shells
    scanned(shared, shells)
    ended.run("head -c 2M /dev/zero >left")
    scanned(shared, shells)
    running.run("head -c 8M /dev/zero >own")
    scanned(shared, shells)
    running.run("fallocate -l 4M large; fallocate -l 1M small; touch lock; mkdir folder")
    scanned(shared, shells)
    before = set(tmp_path.iterdir())
    shared.make_room(allowed * MIB, keep=[running.job])
    assert {path.name for path in before - set(tmp_path.iterdir())} == removed
