"""A job's failed starts, from attributes that the lab's HTCondor is too old to write."""

import classad2
import pytest

from provisioner.pool import job_lookup, queue_reading
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.pool.schedd import JobQuery

EXCEPTION = 'LastShadowException = "no starter"'


@pytest.mark.parametrize(
    ("attributes", "starts", "why"),
    [
        ("JobStatus = 1", 0, ""),
        ("JobStatus = 2; NumShadowStarts = 1", 0, ""),
        (f"JobStatus = 1; NumShadowStarts = 3; NumJobCompletions = 3; {EXCEPTION}", 0, ""),
        (f'JobStatus = 1; NumShadowStarts = 2; VacateReason = "preempted"; {EXCEPTION}', 2, "preempted"),
        (
            f'JobStatus = 2; NumShadowStarts = 2; VacateReason = "Shadow Exception"; {EXCEPTION}',
            1,
            "no starter",
        ),
    ],
)
def test_failed_starts(monkeypatch, attributes, starts, why):
    monkeypatch.setattr(job_lookup, "query", lambda *_: [classad2.ClassAd(f"[{attributes}]")])
    monkeypatch.setattr(queue_reading, "query", lambda *_: [])
    job = job_lookup.find_job(Schedd("ap", "", "[]", None), JobQuery(), Policy(), 1, 0)
    assert (job.failed_starts, job.last_failure) == (starts, why)
