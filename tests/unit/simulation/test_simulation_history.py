"""Reading `condor_history` output, and the Standard Workload Format."""

import json

import pytest

from provisioner.model import Shape
from provisioner.simulation import history
from provisioner.simulation.history import read_history
from provisioner.simulation.traces.records import BadHistory

DEFAULT_MEMORY = "ifthenelse(MemoryUsage =!= undefined,MemoryUsage,(ImageSize + 1023) / 1024)"
ADS = [
    {
        "Owner": '"bob"',
        "Args": '"a = \\"b\\"; ] é"',
        "QDate": 1700000060,
        "CommittedTime": 100,
        "RemoteWallClockTime": 900.0,
        "RequestCpus": 4,
        "RequestMemory": DEFAULT_MEMORY,
        "MemoryUsage": "((ResidentSetSize + 1023) / 1024)",
        "ResidentSetSize": 2_500_000,
        "RequestDisk": "DiskUsage",
        "DiskUsage": 5_000_000,
        "RequestGPUs": 1,
    },
    {"QDate": 1700000030, "RemoteWallClockTime": 0.0},
    {"QDate": 1700000020, "RemoteWallClockTime": 50.0, "JobUniverse": 7},
    {"QDate": 1700000010, "RemoteWallClockTime": 50.0, "RequestMemory": '"lots"'},
    {"QDate": 1700000000, "RemoteWallClockTime": 30.0, "RequestCpus": "TARGET.Cpus", "CpusProvisioned": 8},
]
LONG = "".join("".join(f"{name} = {value}\n" for name, value in ad.items()) + "\n" for ad in ADS)


def json_value(value):
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith('"') else f"/Expr({value})/"


OBJECTS = [{name: json_value(value) for name, value in ad.items()} for ad in ADS]
JSON = json.dumps(OBJECTS, indent=2).replace("/", "\\/")
FORMS = {
    "long": LONG.encode(),
    "json": JSON.encode(),
    "jsonl": "\n".join(map(json.dumps, OBJECTS)).encode(),
    "two exports": (json.dumps(OBJECTS[:2]) + json.dumps(OBJECTS[2:])).encode(),
    "the schedd's file": LONG.replace("\n\n", "\n*** Offset = 0 ClusterId = 1\n").encode(),
    "windows": LONG.replace("\n", " \r\n").encode("utf-8-sig"),
    "powershell": JSON.replace("\n", "\r\n").encode("utf-16"),
    "carriage returns": LONG.replace("\n", "\r").encode(),
    "numbers as text": json.dumps([{k: str(v) for k, v in ad.items()} for ad in OBJECTS]).encode(),
    "latin-1": LONG.lower().encode("latin-1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_jobs(tmp_path, form):
    (tmp_path / "history").write_bytes(FORMS[form])
    found = read_history(tmp_path / "history")
    assert [(job.submitted, job.seconds, job.kind.need) for job in found.jobs] == [
        (0, 30, Shape(8, 128, 1024, 0)),
        (60, 100, Shape(4, 2560, 5120, 1)),
    ]
    assert found.start == 1700000000
    assert found.skipped.counts == {
        "never ran": 1,
        "needed no slot": 1,
        "has a request that is negative or no number": 1,
    }


def test_jobs_of_one_second_are_in_the_order_of_their_ids_and_never_of_their_run_times(tmp_path):
    def run_times(ads):
        (tmp_path / "history").write_text(json.dumps([{"QDate": 1700000000} | ad for ad in ads]))
        return [job.seconds for job in read_history(tmp_path / "history").jobs]

    ids = [(10, 0, 5), (9, 10, 7), (9, 2, 30), (9, 0, 20)]
    assert run_times([{"ClusterId": c, "ProcId": p, "CommittedTime": t} for c, p, t in ids]) == [20, 30, 7, 5]
    without_ids = [{"CommittedTime": seconds} for seconds in range(1, 41)]
    found = run_times(without_ids)
    assert found == run_times(without_ids[::-1])
    assert 0.7 < sum(found[:20]) / sum(found[20:]) < 1.4


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"RemoteWallClockTime": -4}, "has a RemoteWallClockTime that is negative, too large or no number"),
        ({"RemoteWallClockTime": 1700000000}, "ran for more than a year"),
        ({"QDate": "yesterday"}, "has a QDate that is negative, too large or no number"),
        ({"QDate": 0}, "has no QDate"),
        ({"QDate": 5}, "was submitted more than a year from most others"),
        ({"QDate": 9e9}, "was submitted more than a year from most others"),
        ({"RequestCpus": -4}, "has a request that is negative or no number"),
        ({"RequestCpus": "/Expr(1 +)/"}, "has a RequestCpus that is no ClassAd expression"),
        (
            {"RemoteWallClockTime": 0, "JobCurrentStartDate": 9, "CompletionDate": 8},
            "ended before it started",
        ),
    ],
)
def test_a_job_that_makes_no_sense_is_left_out_and_counted(tmp_path, change, why):
    good = {"QDate": 1700000000, "RemoteWallClockTime": 600, "RequestCpus": 1, "RequestMemory": 1024}
    (tmp_path / "history").write_text(json.dumps([good, good | change, good, good | change, good]))
    found = read_history(tmp_path / "history")
    assert [(job.submitted, job.seconds) for job in found.jobs] == [(0, 600)] * 3
    assert found.skipped.lines() == [f"jobs left out, as each {why}: 2 (first: job 2)"]


def swf_line(submitted=0, seconds=60, given=1, used_kib=-1, cpus=-1, kib=-1, status=1, user=7):
    return (
        f"1 {submitted} 5 {seconds} {given} -1 {used_kib} {cpus} 3600 {kib} {status} {user} 1 -1 1 -1 -1 -1\n"
    )


SWF = (
    "; Computer: Café\n; UnixStartTime: 1200000000\n;\n"
    + swf_line(100, 30, given=8, used_kib=1024, cpus=4, kib=1_200_000)
    + swf_line(160, 7.5, given=2, used_kib=300_000, status=0, user=9)
    + swf_line(170, status=5)
)
SWF_FORMS = {
    "plain": SWF.encode(),
    "windows": SWF.replace("\n", " \r\n").encode("utf-8-sig"),
    "columns": ("\n  " + SWF.replace(" ", "\t ").replace("\n", "\n\n  ")).encode("latin-1"),
    "comments": ("# a part\n" + SWF.replace("-1\n", "-1 ; a note\n")).encode(),
}


@pytest.mark.parametrize("form", SWF_FORMS)
def test_the_standard_workload_format(tmp_path, form):
    (tmp_path / "trace").write_bytes(SWF_FORMS[form])
    found = read_history(tmp_path / "trace")
    assert [(job.submitted, job.seconds, job.kind.need, job.kind.submitter) for job in found.jobs] == [
        (0, 30, Shape(4, 4736, 1024, 0), "user-7"),  # what it asked for, and memory is for each processor
        (60, 7.5, Shape(2, 640, 1024, 0), "user-9"),  # what it used
        (70, 60, Shape(1, 128, 1024, 0), "user-7"),
    ]
    assert (found.start, found.skipped.lines()) == (1200000100, [])


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (swf_line(seconds=0), "never ran"),
        (swf_line(seconds=-1), "has no run time"),
        (swf_line(submitted=-1), "has no submission time"),
        (swf_line(given=-1), "has no number of processors"),
        (swf_line(status=2), "is a part of another job"),
        *(
            (swf_line(seconds=text), "is not a line of 18 numbers")
            for text in ("", "1 0", "1,5", "nan", "1e99")
        ),
    ],
)
def test_a_line_that_makes_no_sense_is_left_out_and_counted(tmp_path, line, why):
    (tmp_path / "trace").write_text(swf_line() + line + swf_line(submitted=10))
    found = read_history(tmp_path / "trace")
    assert [job.submitted for job in found.jobs] == [0, 10]
    assert found.skipped.lines() == [f"jobs left out, as each {why}: 1 (first: line 2)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no job that ran"),
        (" ID     OWNER          SUBMITTED\n 1.0   bob", "line 1 is not of the form"),
        (JSON[:150], "job 1 is not valid JSON"),
        (JSON[:-1], "cut short after job 5"),
        ("[1]", "item 1 is not a job"),
        ('{"a":' * 100_000, "not valid JSON"),
        ("RemoteWallClockTime = 5", r"each has no QDate: 1 \(first: line 1\); save the output"),
        ("; Version: 2.2\n1,0,5,60", r"not a line of 18 numbers: 1 \(first: line 2\); the Standard"),
        ("QDate = 1\nQDate = 2", "line 2: a second QDate"),
        ("".join(swf_line(submitted=day * 86400) for day in (0, 200, 400)), "spans more than a year"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_as_such(tmp_path, text, message):
    (tmp_path / "history").write_text(text)
    with pytest.raises(BadHistory, match=message):
        read_history(tmp_path / "history")


@pytest.mark.parametrize(
    ("limit", "message"), [("LARGEST_FILE", "larger than"), ("MOST_JOBS", "more than 1 ")]
)
def test_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(history, limit, 1)
    (tmp_path / "history").write_text(LONG)
    with pytest.raises(BadHistory, match=message):
        read_history(tmp_path / "history")
