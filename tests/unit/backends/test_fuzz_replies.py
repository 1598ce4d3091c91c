"""What pilots and backends say is untrusted: one damaged pilot must not make its backend unreadable."""

import json
import math
from urllib.parse import urlencode

from hypothesis import example, given, settings
from hypothesis import strategies as st

from provisioner.backend import EXIT_RECORD_PREFIX, read_exit_record, read_identity, write_identity
from provisioner.model import Cause, Group, Pilot, Purpose, Shape
from provisioner_kubernetes.quantities import amount
from provisioner_lancium import jobs
from provisioner_slurm import reading

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

PIECES = [
    "1",
    "-",
    "9" * 400,
    "²",
    " ",
    "\n",
    "|",
    ":",
    "/",
    "%",
    "&",
    "[",
    '"',
    "e9",
    ".",
    "started",
    "\ud800",
]
words = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
values = words | st.sampled_from([None, True, -1, 10**400, 1.5, math.nan, math.inf, [], {}, [[]]])
names = st.text(st.characters(codec="utf-8"), max_size=5)
pilots = st.builds(
    Pilot,
    st.just("p"),
    st.builds(Group, st.just("b"), names, st.builds(Shape, *[st.integers(0, 10**9)] * 4)),
    st.sampled_from(Purpose),
    names,
    names,
    st.lists(names, max_size=2).map(tuple),
    created=st.just(1),
)
identities = st.dictionaries(st.sampled_from(["shape", "purpose", "gpu-models", "flavor", "created"]), words)


def is_sound(pilot):
    """Its numbers can be counted and printed."""
    ending = pilot.ending
    times = (pilot.created, pilot.placed or 0, pilot.started or 0, ending.at if ending else 0)
    return all(0 <= size < 2**63 for size in pilot.group.shape) and all(abs(at) < 1e13 for at in times)


@seeded
@given(st.sampled_from([*Cause, "other", 1]), values, values, values, words)
def test_an_exit_record(cause, jobs_run, busy, detail, noise):
    record = json.dumps({"cause": cause, "jobs_run": jobs_run, "busy_seconds": busy, "detail": detail})
    if ending := read_exit_record(f"{noise}\n{EXIT_RECORD_PREFIX}{record}\r\n{noise}", 1):
        assert ending.cause == cause
        assert 0 <= ending.jobs_run <= 10**9 and 0 <= ending.busy_seconds <= 1e10
        assert len(ending.detail) <= 500
    sound = json.dumps({"cause": "idle", "jobs_run": 2, "busy_seconds": 3, "detail": noise[:99]})
    assert read_exit_record(f"{record}\n{EXIT_RECORD_PREFIX}{sound}\n{noise}", 1).jobs_run == 2


@seeded
@given(pilots)
def test_an_identity_comes_back_as_it_was_stored(pilot):
    assert read_identity("p", write_identity(pilot)) == Pilot(**vars(pilot) | {"created": 0})
    assert jobs.pilot_named(jobs.job_name("s", pilot), "s") == pilot
    listing = f"b/p/\nb/p/identity:{urlencode(write_identity(pilot) | {'created': 1})}"
    [(folder, record)] = reading.parse_listing(listing, "/r").items()
    assert reading.pilot_of(folder, record) == pilot


@seeded
@given(identities)
@example({"shape": "9" * 400})
def test_a_damaged_identity_still_gives_a_pilot(stored):
    assert is_sound(read_identity("p", stored))
    name = " ".join(["pilot-provisioner service:s backend:b", *map(":".join, stored.items())])
    assert is_sound(jobs.pilot_named(name, "s"))


@seeded
@given(st.sampled_from(["PENDING", "RUNNING", "FAILED", "CANCELLED", "NEW"]), *[words] * 6)
@example("RUNNING", "9" * 400, "", "", "", "", "")
def test_slurms_listing(state, submitted, started, identity, claim, exit_line, noise):
    job = f"job|7|{state}|{submitted}|{started}|{started}|n1|/r/b/p|{noise}"
    records = reading.parse_listing(f"b/p/\nb/p/identity:{identity}\nb/p/claim:{claim}\n{job}\n{noise}", "/r")
    assert ("b", "p") in records
    for folder, record in records.items():
        assert is_sound(pilot := reading.pilot_of(folder, record))
        assert is_sound(reading.ended(pilot, record, exit_line, noise))


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["completed_at", "submitted_at", "max_run_time", "error_string", "exit_code"]),
        values | st.sampled_from(["2026-01-01T00:00:00Z", "0001-01-01T00:00:00"]),
    ),
    words,
)
@example({"max_run_time": "600"}, "")
def test_lanciums_ended_job(job, output):
    ending = jobs.ending_of(job, output)
    assert math.isfinite(ending.at) and len(ending.detail) <= 500


@seeded
@given(words, st.integers(0, 10**6))
def test_a_kubernetes_amount(text, number):
    assert amount(text).denominator
    assert amount(f"{number}Ki") == amount(f"{number * 1024000}m") == number * 1024
