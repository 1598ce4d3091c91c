"""What enters a session's submit file, and how a session's ad is read."""

import classad2
import htcondor2
import pytest

from provisioner.sessions.errors import SessionError
from provisioner.sessions.request import MARGIN, Request
from provisioner.sessions.session import Session, duration_text, parse_id


def commands(**values):
    return htcondor2.Submit(Request.of(values).submit_file("shell"))


def test_a_request_states_its_kind_its_size_and_its_time():
    found = commands(cpus=2, memory="3Gi", gpus=1, time="1h30m", image="python:3")
    assert found["MY.PilotSession"] == '"shell"'
    assert (found["request_cpus"], found["request_memory"], found["request_gpus"]) == ("2", "3072MB", "1")
    assert found["allowed_execute_duration"] == str(5400 + MARGIN)
    assert found["container_image"] == "docker://docker.io/library/python:3"


@pytest.mark.parametrize(
    "values",
    [
        *(
            {"image": text}
            for text in ("a\nexecutable = /bin/x", "$ENV(HOME)", "a b", 'a"', "", "$(Cluster)")
        ),
        *({"memory": text} for text in ("4", "1Gi\nqueue", "0", "99999999P")),
        *({"time": text} for text in ("4", "0", "1h; ls")),
        *({"cpus": value} for value in (0, "1\nqueue", True)),
        {"gpus": -1},
        {"idle_timeout": "1s"},
        {"requirements": "true"},
    ],
)
def test_a_wrong_value_is_refused_by_name(values):
    with pytest.raises(SessionError, match=f"^{next(iter(values))}: "):
        Request.of(values)


@pytest.mark.parametrize(
    ("ad", "removed"),
    [
        ("JobStatus = 1; NumJobStarts = 0; QDate = time() - 500", False),
        ("JobStatus = 1; NumJobStarts = 0; QDate = time() - 700", True),
        ("JobStatus = 1; NumJobStarts = 0; QDate = time() - 9000; PilotSessionSeen = time() - 100", False),
        ("JobStatus = 1; NumJobStarts = 1; QDate = time()", True),
        ("JobStatus = 2; NumJobStarts = 1; QDate = 0", False),
        ("JobStatus = 5; NumJobStarts = 0; QDate = time()", True),
    ],
)
def test_the_schedd_removes_a_job_that_is_held_evicted_or_unattended(ad, removed):
    assert classad2.ClassAd(f"[{ad}; Remove = {commands()['periodic_remove']}]").eval("Remove") is removed


@pytest.mark.parametrize(
    ("ad", "words", "normally"),
    [
        ({"JobStatus": 4, "ExitCode": 0}, "has ended.", True),
        ({"JobStatus": 4, "ExitCode": 10}, "its time is over", True),
        ({"JobStatus": 4, "ExitCode": 127, "PilotSession": "jupyter"}, "JupyterLab is not installed", False),
        ({"JobStatus": 4, "ExitCode": 127, "PilotSession": "hub"}, "single-user server is not", False),
        ({"JobStatus": 4, "ExitCode": 127, "PilotSession": "shell"}, "exit code 127. An image needs", False),
        ({"JobStatus": 4, "ExitCode": 13}, "`separate_users`", False),
        ({"JobStatus": 4, "ExitCode": 12}, "session-error.log", False),
        ({"JobStatus": 4, "ExitCode": []}, "was killed", False),
        ({"JobStatus": 5, "HoldReason": "too much memory"}, "held its job: too much memory.", False),
        ({"JobStatus": 3, "LastHoldReason": "disk", "NumJobStarts": 1}, "held its job: disk.", False),
        ({"JobStatus": 1, "NumJobStarts": 1}, "taken back", False),
        ({"JobStatus": 3, "NumJobStarts": 1, "RemoveReason": "via condor_rm (by user a)"}, "removed.", True),
        ({"JobStatus": 3, "RemoveReason": "The job attribute PeriodicRemove expression"}, "nobody", True),
        ({"JobStatus": 3, "NumJobStarts": 1, "RemoveReason": "The system macro X"}, "system macro X", False),
    ],
)
def test_each_ending_has_its_words(ad, words, normally):
    session = Session(ad)
    assert words in str(session.ending)
    assert (session.state, session.ending.normally, session.time_left(0)) == ("ended", normally, 0)


def test_the_time_left_and_the_room_for_more():
    ad = {
        "JobStatus": 2,
        "NumJobStarts": 1,
        "JobCurrentStartDate": 1000,
        "AllowedExecuteDuration": 600 + MARGIN,
    }
    assert Session(ad).time_left(1100) == 500
    assert Session(ad | {"PilotSession": "ondemand"}).time_left(1100) == 500 + MARGIN  # as its card shows
    assert Session(ad | {"JobStatus": 1, "NumJobStarts": 0}).time_left(9000) == 600
    assert Session(ad | {"MachineAttrGLIDEIN_ToDie0": 2000 + MARGIN}).most_extension == 400
    assert Session(ad | {"MachineAttrGLIDEIN_ToDie0": 1500}).most_extension == 0
    assert Session(ad).most_extension > 10**9
    assert list(map(duration_text, (5, 90, 3599, 5400))) == ["5s", "2m", "1h", "1h30m"]


@pytest.mark.parametrize("text", ["-all", "1.1", "1 2", "alice", "", "\N{ARABIC-INDIC DIGIT ONE}"])
def test_only_a_number_names_a_session(text):
    assert parse_id("12") == parse_id(" 12.0") == 12
    with pytest.raises(SessionError, match="not a session's number"):
        parse_id(text)
