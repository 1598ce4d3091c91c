"""What `check` and `explain` say when something cannot be read."""

import asyncio
import json
from dataclasses import replace

import pytest

from cycles import HOSTILE, ended, jobs, schedd
from provisioner.cli.explaining import job_blocks
from provisioner.cli.terminal import print_blocks
from provisioner.config.loading import validate
from provisioner.model import Cause
from provisioner.pool.schedd import Job, NotMaterialized
from provisioner.reporting.explain import NotFound, explain_job, parse_job
from provisioner.reporting.explanations import JobExplanation
from provisioner.reporting.report import from_json, to_json
from provisioner.service.check import check_offline, check_online


def not_found(cycle, job, answers):
    with pytest.raises(NotFound) as raised:
        explain_job(cycle, parse_job(job), answers, ["test1"])
    return str(raised.value)


def test_a_job_may_have_finished_only_if_a_schedd_has_said_that_it_lacks_it(script):
    cycle = script.next(schedds=[schedd("ap1"), schedd("ap10"), schedd("ap2", "it is down")])
    assert not_found(cycle, "5.0", {"ap1": None, "ap10": None}) == (
        "job 5.0 is not in the queue of ap1, ap10; it may never have existed, or may have finished"
        " (see condor_history); it may be on ap2, which was not read; it may be on test1, which was not read"
    )
    assert not_found(cycle, "ap1#5.0", {"ap1": None}).endswith("finished (see condor_history)")
    assert "looked up: it may be on ap2, which was not" in not_found(cycle, "ap2#5.0", {"ap2": OSError()})
    assert "looked up: the collector lists no schedd ap3;" in not_found(cycle, "ap3#5.0", {})
    assert "looked up: no collector answered" in not_found(replace(cycle, sources=()), "5.0", {})


@pytest.mark.parametrize(("token", "problem"), [(None, "cannot be read"), ("hunter2", "is not a token")])
def test_check_tests_the_pilots_token_even_of_a_backend_that_is_down(tmp_path, token, problem):
    if token:
        (tmp_path / "token").write_text(token)
    table = {"type": "slurm", "state_dir": "/pilots", "token_file": "token", "command_prefix": ["false"]}
    pool = {"collectors": ["127.0.0.1:1"], "timeout": "1s"}
    document = {"pool": pool, "pilot": {"image": "i"}, "backends": {"s": table}}
    findings = asyncio.run(check_online(validate(document, tmp_path / "provisioner.toml")))
    problems = {finding.subject: finding.problem for finding in findings}
    assert problem in problems["backend s: the pilots' token"]
    assert "exit code 1" in problems["backend s: Slurm"]


@pytest.mark.parametrize("status", [1, 2])
def test_explain_says_how_a_jobs_last_pilot_ended(script, capsys, status):
    pilots = [ended("p1", script.now), ended("p10", script.now, Cause.FAILED, "out of memory: OOMKilled")]
    cycle = script.next([jobs(1)], pilots)
    job = Job(status, 5, "", jobs(1) if status == 1 else None, "slot1_1@p10@node")
    print_blocks(job_blocks(explain_job(cycle, parse_job("1.0"), {"ap1": job})))
    text = capsys.readouterr().out
    assert "Its last pilot, p10, ended as failed: out of memory: OOMKilled" in text
    assert ("until its lease is over" in text) is (status == 2)


def explained(capsys, cycle, job, answers):
    """The JSON, and what the command prints of it."""
    document = json.loads(json.dumps(to_json(explain_job(cycle, parse_job(job), answers))))
    print_blocks(job_blocks(from_json(JobExplanation, document)))
    return document, capsys.readouterr().out


@pytest.mark.parametrize("status", [1, 2, 5])
def test_explain_names_a_jobs_failed_starts_and_their_cause(script, capsys, status):
    cycle, job = script.next([jobs(1)]), Job(status, 5, "", jobs(1) if status == 1 else None)
    document, text = explained(capsys, cycle, "1.0", {"ap1": job})
    assert (document["failed_starts"], document["last_failure"]) == (0, None)
    assert "without finishing" not in text
    document, text = explained(
        capsys, cycle, "1.0", {"ap1": replace(job, failed_starts=2, last_failure=HOSTILE)}
    )
    assert (document["failed_starts"], document["last_failure"]) == (2, HOSTILE)
    assert "It was started 2 time(s) without finishing. The last cause: <img" in text
    assert all(line.isprintable() for line in text.split("\n"))
    _, text = explained(capsys, cycle, "1.0", {"ap1": replace(job, failed_starts=1)})
    assert "1 time(s) without finishing. The job's log may say why." in text


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (NotMaterialized(10, 1000, max_idle=10), "It makes more as those start or finish (max_idle = 10)."),
        (NotMaterialized(10, 1000, max_materialize=5), "start or finish (max_materialize = 5)."),
        (NotMaterialized(10, 1000, "held by alice", max_idle=10), "factory is paused: held by alice"),
    ],
)
def test_explain_says_that_a_job_is_not_materialized_yet(script, capsys, factory, words):
    document, text = explained(capsys, script.next(), "12.500", {"ap1": factory, "ap2": None})
    assert (document["job"], document["waiting"]) == ("ap1#12.500", [])
    assert "is not materialized. The schedd has made 10 of its cluster's 1000 jobs so far." in text
    assert words in text


def test_a_job_beyond_its_clusters_last_will_never_be_made(script):
    cycle, factory = script.next(), NotMaterialized(10, 500)
    assert not_found(cycle, "ap1#12.500", {"ap1": factory}) == (
        "job 12.500 is not in the queue of ap1; ap1 will never make it, since that cluster has only 500 jobs"
    )
    answers = {"ap1": factory, "ap2": Job(2, 5, "", None)}
    assert explain_job(cycle, parse_job("12.500"), answers).job == "ap2#12.500"
    assert "name one: ap1#12.499, ap2#12.499" in not_found(cycle, "12.499", answers)


def test_check_says_whether_each_flavors_jobs_can_get_the_token(tmp_path):
    flavors = {"open": {}, "safe": {"pilot": {"separate_users": True}}}
    document = {
        "pool": {"collectors": ["127.0.0.1:9"]},
        "pilot": {"image": "image"},
        "backends": {"k": {"type": "kubernetes", "flavors": flavors}},
    }
    _, shared, separate = check_offline(validate(document, tmp_path / "provisioner.toml"))
    assert shared.subject.startswith("flavor k/open: jobs share one account, and can get the pilots' token")
    assert separate.subject.startswith("flavor k/safe: each job has its own account, and cannot get")
    assert not (shared.problem or separate.problem)
