"""Reading `condor_history` output."""

import json

import pytest

from provisioner.model import Shape
from provisioner.simulation import history
from provisioner.simulation.history import BadHistory, read_history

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
    assert found.skipped == {"never ran": 1, "needed no slot": 1, "has a request that is no number": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no job that ran"),
        (" ID     OWNER          SUBMITTED\n 1.0   bob", "line 1 is not of the form"),
        (JSON[:150], "job 1 is not valid JSON"),
        (JSON[:-1], "cut short after job 5"),
        ("[1]", "item 1 is not a job"),
        ('{"a":' * 100_000, "not valid JSON"),
        ("RemoteWallClockTime = 5", "the job at line 1: it has no QDate"),
        ("QDate = 1\nRemoteWallClockTime = -5", "is -5, which is no time"),
        ('[{"QDate": "yesterday"}]', 'job 1: qdate is "yesterday"'),
        ("QDate = 1\nQDate = 2", "line 2: a second QDate"),
        ("QDate = 1\nRemoteWallClockTime = 5\nRequestCpus = 1 +", "RequestCpus is not a ClassAd expression"),
        ("QDate = 1\nRemoteWallClockTime = 5\n\n" + LONG, "more than a year"),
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
