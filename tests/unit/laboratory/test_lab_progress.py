"""The demo's verdict can fail, in each of the ways that it should."""

import json

import pytest

from lab.cases import Case
from lab.progress import Progress


def job(status=4, **more):
    return {"ClusterId": 1, "ProcId": 0, "JobStatus": status, "ExitCode": 0, **more}


def pod(cause="idle", phase="Succeeded", deleted=False, node="lab"):
    record = json.dumps({"cause": cause, "jobs_run": 1, "busy_seconds": 10}) if cause else ""
    status = {"phase": phase, "containerStatuses": [{"state": {"terminated": {"message": record}}}]}
    return {"metadata": {"name": "p"}, "spec": {"nodeName": node}, "status": status, "deleted": deleted}


@pytest.fixture
def progress(tmp_path):
    source = tmp_path / "sum"
    source.mkdir()
    (source / "expected.toml").write_text('files = { "sum.out" = "42" }')
    case = Case(source, tmp_path / "home")

    def make(jobs, pods, output="42"):
        if output is not None:
            (case.folder / "sum.out").write_text(output)
        return Progress({1: case}, jobs, pods, {}, 0)

    return make


def test_success_allows_pilots_withdrawn_before_they_had_a_node(progress):
    state = progress([job(2), job()], [pod(deleted=True), pod(None, "Pending", deleted=True, node=None)])
    assert state.finished()
    assert state.problems() == []
    assert state.line() == "jobs: 1 completed | pilots: 1 ended"
    assert "1 more were withdrawn" in state.summary()


@pytest.mark.parametrize(
    ("jobs", "pods"), [([], [pod()]), ([job(1)], [pod()]), ([job()], []), ([job()], [pod(None, "Running")])]
)
def test_not_finished_while_a_job_or_a_pilot_remains(progress, jobs, pods):
    assert not progress(jobs, pods).finished()


@pytest.mark.parametrize(
    ("bad_job", "bad_pod", "words"),
    [
        (job(ExitCode=3), pod(), "exit code 3"),
        (job(5, HoldReason="too much memory"), pod(), "too much memory"),
        (job(), pod("sigterm"), "sigterm"),
        (job(), pod("no_collector", "Failed"), "no_collector"),
        (job(), pod(None, "Running", deleted=True), "no exit record"),
    ],
)
def test_each_failure_is_named(progress, bad_job, bad_pod, words):
    [problem] = progress([bad_job], [bad_pod]).problems()
    assert words in problem


@pytest.mark.parametrize(("output", "words"), [(None, "is missing"), ("41", "has '41' and should have '42'")])
def test_output_is_checked_once_the_jobs_have_completed(progress, output, words):
    assert progress([job(2)], [pod()], output).problems() == []
    assert progress([job()], [pod()], output).problems() == [f"sum gave a wrong result: sum.out {words}"]
